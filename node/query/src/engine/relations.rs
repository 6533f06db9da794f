//! Finds out what each name in a statement stands for: a table, a view, or a table of `pg_catalog`.

use std::collections::HashSet;

use arrow::array::RecordBatch;
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, ErrorCode, Result, fold_case};
use eddyline_storage::Meter;
use eddyline_table::Snapshot;
use futures::future::try_join_all;

use crate::TableAccess;
use crate::analyzer::OpenView;
use crate::sql::{Schema, Sql, SystemName};

/// Bounds the text that one statement can make the engine parse.
const MAX_VIEWS: usize = 64;

/// All that a statement reads, also through views.
#[derive(Default)]
pub struct Relations {
    pub snapshots: Vec<Snapshot>,
    pub views: Vec<OpenView>,
    pub system_tables: Vec<(SystemName, RecordBatch)>,
}

enum Found {
    Table(Box<Snapshot>),
    View(Box<OpenView>),
    System(SystemName, RecordBatch),
}

impl Relations {
    pub async fn of(sql: &Sql, access: &dyn TableAccess, meter: &Meter) -> Result<Self> {
        let (mut relations, mut seen) = (Self::default(), HashSet::new());
        let (mut names, mut system_names) = (sql.tables.clone(), sql.system_tables.clone());
        while !names.is_empty() {
            names.retain(|name| seen.insert(fold_case(name)));
            let round = std::mem::take(&mut names);
            for found in try_join_all(round.iter().map(|name| find(name, access, meter))).await? {
                match found {
                    Found::Table(snapshot) => relations.snapshots.push(*snapshot),
                    Found::System(name, rows) => relations.system_tables.push((name, rows)),
                    Found::View(view) => {
                        names.extend_from_slice(&view.sql.tables);
                        system_names.extend_from_slice(&view.sql.system_tables);
                        relations.views.push(*view);
                    }
                }
            }
            if relations.views.len() > MAX_VIEWS {
                return Err(Error::invalid_query(format!("the query reads over {MAX_VIEWS} views")));
            }
        }
        for name in system_names {
            if relations.system_tables.iter().all(|(known, _)| *known != name) {
                let rows = access.system_table(name.0, &name.1).await?;
                relations.system_tables.push((name, rows));
            }
        }
        Ok(relations)
    }
}

/// Tables are looked up first, so that a query of tables alone pays for nothing else.
async fn find(name: &str, access: &dyn TableAccess, meter: &Meter) -> Result<Found> {
    let error = match access.snapshot(name, meter).await {
        Err(error) if matches!(error.code, ErrorCode::TableNotFound | ErrorCode::Forbidden) => error,
        outcome => return outcome.map(|snapshot| Found::Table(snapshot.into())),
    };
    if error.code == ErrorCode::TableNotFound
        && let Some(view) = access.view(name).await?
    {
        let sql = Sql::parse(&QueryRequest::from(view.definition.query.as_str()).into())?;
        return Ok(Found::View(OpenView { view, sql }.into()));
    }
    match access.system_table(Schema::PgCatalog, &fold_case(name)).await {
        Err(other) if other.code == ErrorCode::TableNotFound => Err(error),
        outcome => outcome.map(|rows| Found::System((Schema::PgCatalog, fold_case(name)), rows)),
    }
}
