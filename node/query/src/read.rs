//! Bulk reads. A read is a query of one table; a part is that query on a share of the stored rows, in their order.

use std::sync::Arc;
use std::time::Instant;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use eddyline_api::wire::{QueryRequest, ReadRequest};
use eddyline_api::{Error, Result, Settings};
use eddyline_catalog::Read;
use eddyline_ingest::View;
use eddyline_storage::Meter;
use eddyline_storage::ros::GRANULE_ROWS;

use crate::engine::Query;
use crate::scan::{Share, is_row_wise};
use crate::sql::{Sql, check_is_one_condition};
use crate::{Engine, Execution};

const MAX_PARTS: u64 = 10_000;

impl Engine {
    /// What `request` asks of the rows of `view`. The query is not checked until a part is started.
    pub fn define_read(request: &ReadRequest, view: &View, opened_at: u64) -> Result<Read> {
        let table = &view.snapshot.table;
        let quoted = |name: &String| format!("\"{}\"", name.replace('"', "\"\""));
        let known = |name: &String| match table.definition.spec.position(name) {
            Some(_) => Ok(quoted(name)),
            None => Err(Error::invalid_request(format!("the table has no column {name:?}"))),
        };
        let columns = match request.columns.as_deref() {
            Some([]) => return Err(Error::invalid_request("columns must name a column; leave it out for all")),
            Some(names) => names.iter().map(known).collect::<Result<Vec<_>>>()?.join(", "),
            None => "*".to_owned(),
        };
        let filter = request.filter.as_deref().unwrap_or("true");
        check_is_one_condition(filter).map_err(|error| error.within("filter"))?;
        let parts = match request.max_parts.unwrap_or(1) {
            0 => return Err(Error::invalid_request("maxParts must be 1 or more")),
            most => view.rows().div_ceil(GRANULE_ROWS as u64).clamp(1, most.min(MAX_PARTS)),
        };
        Ok(view.to_read(
            format!("SELECT {columns} FROM {} WHERE (\n{filter}\n)", quoted(&table.name)),
            parts,
            opened_at,
        ))
    }

    /// The rows of a part, without the first `offset`. `view` is that of the read.
    pub async fn start_part(
        &self,
        read: &Read,
        view: View,
        part: u64,
        offset: u64,
        cluster: &Settings,
        meter: Arc<Meter>,
    ) -> Result<Execution> {
        if part >= read.parts {
            return Err(Error::invalid_request(format!("the read has parts 0 to {}, not {part}", read.parts - 1)));
        }
        let request = QueryRequest::from(format!("{} OFFSET {}", read.sql, offset.min(i64::MAX as u64)).as_str());
        self.run(Query {
            sql: &Sql::parse(&request)?,
            cluster,
            started: Instant::now(),
            meter,
            views: vec![view],
            system_tables: Vec::new(),
            now: read.opened_at.cast_signed() * 1_000,
            share: Some(Share { part, parts: read.parts }),
            may_spread: &|| false,
        })
        .await
    }
}

pub fn check_repeatable(plan: &LogicalPlan) -> datafusion::error::Result<()> {
    let check = |step: &LogicalPlan| match step.inputs().len() < 2 && step.expressions().iter().all(is_row_wise) {
        true => Ok(TreeNodeRecursion::Continue),
        false => plan_err!(
            "a read must give the same rows each time, so its filter takes no subquery and no volatile function"
        ),
    };
    plan.apply(check).map(drop)
}
