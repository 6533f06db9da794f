//! Plans bulk reads. A *read* is a query of one table at a fixed snapshot. Each of its *parts* runs that query on one
//! range of the stored rows, and returns them in storage order.

use std::sync::Arc;
use std::time::Instant;

use datafusion::common::plan_err;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use eddyline_api::wire::{QueryRequest, ReadRequest};
use eddyline_api::{Error, Result};
use eddyline_catalog::Read;
use eddyline_storage::ros::GRANULE_ROWS;
use eddyline_table::{Seen, Snapshot};

use super::prepared::{Prepared, Work};
use super::relations::Relations;
use super::{Attempt, Engine, Query};
use crate::exec::table::Share;
use crate::expr::is_row_wise;
use crate::sql::{Sql, check_is_one_condition};

const MAX_PARTS: u64 = 10_000;

const NOT_REPEATABLE: &str =
    "a read must give the same rows each time, so its filter takes no subquery and no volatile function";

impl Engine {
    /// Builds the bulk read that `request` describes, on `snapshot`. Its SQL is not analyzed until a part is prepared.
    pub fn define_read(request: &ReadRequest, snapshot: &Snapshot, opened_at: u64) -> Result<Read> {
        let table = &snapshot.state.table;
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
            most => snapshot.rows().div_ceil(GRANULE_ROWS as u64).clamp(1, most.min(MAX_PARTS)),
        };
        Ok(snapshot.to_read(
            format!("SELECT {columns} FROM {} WHERE (\n{filter}\n)", quoted(&table.name)),
            parts,
            opened_at,
        ))
    }

    /// Plans one part of `read`, skipping the part's first `offset` rows. `snapshot` must be the one that `read` was
    /// defined on.
    pub async fn prepare_part(
        &self,
        read: &Read,
        snapshot: Snapshot,
        part: u64,
        offset: u64,
        attempt: &Attempt,
    ) -> Result<Prepared> {
        if part >= read.parts {
            return Err(Error::invalid_request(format!("the read has parts 0 to {}, not {part}", read.parts - 1)));
        }
        self.prepare_share(read, snapshot, Share { part, parts: read.parts, seen: None }, offset, attempt).await
    }

    /// Plans `read` for the rows of `snapshot` that are not among `seen`.
    pub async fn prepare_new_rows(
        &self,
        read: &Read,
        snapshot: Snapshot,
        seen: Arc<Seen>,
        attempt: &Attempt,
    ) -> Result<Prepared> {
        self.prepare_share(read, snapshot, Share { part: 0, parts: 1, seen: Some(seen) }, 0, attempt).await
    }

    async fn prepare_share(
        &self,
        read: &Read,
        snapshot: Snapshot,
        share: Share,
        offset: u64,
        attempt: &Attempt,
    ) -> Result<Prepared> {
        let request =
            QueryRequest::from(format!("{} OFFSET {}", read.sql, offset.min(i64::MAX as u64)).as_str()).into();
        let sql = Sql::parse(&request)?;
        if sql.tables.len() + sql.system_tables.len() > 1 {
            return Err(Error::invalid_query(NOT_REPEATABLE));
        }
        let mut query = Query {
            request: &request,
            sql: &sql,
            attempt,
            started: Instant::now(),
            relations: Relations { snapshots: vec![snapshot], ..Relations::default() },
            target: None,
            now: read.opened_at.cast_signed() * 1_000,
            share: Some(share),
            may_distribute: &|| false,
        };
        let (execution, _) = self.open(&mut query).await?;
        Ok(Prepared {
            work: Work::Query(self.plan(&query, &execution.tables, &execution.memory, None).await?),
            execution,
        })
    }
}

/// Fails if `plan` has a volatile function or a subquery. (A subquery appears in `plan` as a join.) Either could make a
/// part of a bulk read return different rows each time, and a client could then not resume the part at an offset.
pub fn check_repeatable(plan: &LogicalPlan) -> datafusion::error::Result<()> {
    let check = |node: &LogicalPlan| match node.inputs().len() < 2 && node.expressions().iter().all(is_row_wise) {
        true => Ok(TreeNodeRecursion::Continue),
        false => plan_err!("{NOT_REPEATABLE}"),
    };
    plan.apply(check).map(drop)
}
