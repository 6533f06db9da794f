//! Answers SHOW and DESCRIBE.

use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_formats::postgres::PgType;

use super::{Engine, Query};
use crate::analyzer::registry::{self, Entry};
use crate::execution::Execution;
use crate::sql::Show;
use crate::sql::ddl::{create_table_text, create_view_text};
use crate::{TableAccess, explain};

fn texts<T: AsRef<str>>(values: impl IntoIterator<Item = Option<T>>) -> ArrayRef {
    Arc::new(StringArray::from_iter(values))
}

impl Engine {
    pub(super) async fn show(
        &self,
        show: &Show,
        query: &Query<'_>,
        access: &dyn TableAccess,
        execution: Execution,
    ) -> Result<Execution> {
        let (session, cluster) = (&query.request.session, &query.attempt.cluster);
        match show {
            Show::Tables => execution.with_lines("name", access.names().await?),
            Show::Create(name) => {
                let text = match access.spec(name).await {
                    Err(error) if error.code == ErrorCode::TableNotFound => {
                        create_view_text(&access.view(name).await?.ok_or(error)?)
                    }
                    spec => create_table_text(name, &spec?),
                };
                execution.with_lines("statement", vec![text])
            }
            Show::Setting(Some(name)) => {
                let (name, value) = session.get(name, cluster)?;
                execution.with_lines(&name, vec![value])
            }
            Show::Setting(None) => {
                let (names, values): (Vec<_>, Vec<_>) =
                    session.all(cluster).into_iter().map(|(name, value)| (Some(name), Some(value))).unzip();
                execution.with_arrays([("name", texts(names)), ("setting", texts(values))])
            }
            Show::Functions => {
                let entries = registry::entries(&self.shared.sessions.template);
                let column = |value: fn(&Entry) -> Option<&str>| texts(entries.iter().map(value));
                execution.with_arrays([
                    ("name", column(|entry| Some(&entry.name))),
                    ("kind", column(|entry| Some(entry.kind))),
                    ("topic", column(|entry| Some(entry.topic))),
                    ("aliases", texts(entries.iter().map(|entry| Some(entry.aliases.join(", "))))),
                    ("example", column(|entry| entry.example)),
                    ("description", column(|entry| entry.description)),
                ])
            }
        }
    }
}

pub fn describe(query: &Query<'_>, execution: Execution) -> Result<Execution> {
    let relations = &query.relations;
    let columns = if let Some(open) = relations.views.first() {
        explain::describe(open.view.definition.columns.iter().map(|column| {
            let ty = PgType::of_oid(column.type_oid).map(|ty| PgType { modifier: column.type_modifier, ..ty });
            (&column.name, ty.map(|ty| ty.to_string()).unwrap_or_default(), true)
        }))
    } else if let Some(table) = execution.tables.first() {
        explain::columns(&table.layout)
    } else {
        let (_, rows) = relations.system_tables.first().ok_or_else(|| Error::internal("DESCRIBE has no table"))?;
        explain::fields(rows.schema_ref())
    };
    execution.with_arrays(columns)
}
