//! Reading a table: the provider that DataFusion sees, and the operator behind it.

mod condition_cache;
mod conditions;
mod fetch;
mod fetcher;
mod filter;
mod finders;
mod leaders;
mod lookup;
mod newest;
mod part;
mod plain;
mod prune;
mod search;
mod table;
mod threshold;
mod winners;

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use async_trait::async_trait;
pub use condition_cache::ConditionCache;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, SortExpr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_expr::{EquivalenceProperties, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, Partitioning, PlanProperties, StatisticsArgs,
};
use eddyline_storage::versions::RowsBySource;
pub use fetcher::Origin;
use filter::Filter;
use futures::{StreamExt, TryStreamExt, stream};
use leaders::Ranking;
pub use lookup::{Fetch, Lookup, LookupExec, LookupPlanner};
use newest::Strategy;
pub use part::{RowId, Slot};
pub use table::{Layer, OpenTable, Readers, Share};
pub use threshold::Threshold;
use tokio::sync::OnceCell;
use winners::Keys;

/// Fewer rows than this are not worth another thread.
const ROWS_PER_PARTITION: u64 = 50_000;

/// Asks a scan for the first `skip + limit` rows in the order of `keys`.
#[derive(Debug, Clone)]
pub struct TopN {
    pub keys: Vec<SortExpr>,
    /// If there are any, the first rows of each group are wanted, and the scan may return others among them.
    pub groups: Vec<Expr>,
    pub skip: usize,
    pub limit: usize,
    /// The first `skip` are left out.
    pub drops_skipped: bool,
    /// The columns that the keys and the filter do not need are read last.
    pub is_lazy: bool,
    /// The rows that tie with the last one are wanted too.
    pub with_ties: bool,
    /// Several readers each find the winners of their share.
    pub is_spread: bool,
}

impl TopN {
    pub fn new(keys: Vec<SortExpr>, skip: usize, limit: usize) -> Self {
        Self {
            keys,
            groups: Vec::new(),
            skip,
            limit,
            drops_skipped: true,
            is_lazy: true,
            with_ties: false,
            is_spread: false,
        }
    }

    /// Rewrites the keys and the groups.
    pub fn map(self, rewrite: impl Fn(Expr) -> Result<Expr>) -> Result<Self> {
        let keys = self.keys.into_iter().map(|key| Ok(SortExpr { expr: rewrite(key.expr)?, ..key }));
        let groups = self.groups.into_iter().map(&rewrite);
        Ok(Self { keys: keys.collect::<Result<_>>()?, groups: groups.collect::<Result<_>>()?, ..self })
    }
}

/// Whether the expression depends on nothing but the row, so that a scan may evaluate it when it likes.
pub fn is_row_wise(expr: &Expr) -> bool {
    !expr.is_volatile()
}

#[derive(Debug, Clone)]
pub struct Provider {
    pub table: Arc<OpenTable>,
    pub top_n: Option<TopN>,
    /// The table's columns are followed by those that only files have, and by the row's id.
    pub has_hidden_columns: bool,
}

impl Provider {
    pub fn new(table: &Arc<OpenTable>) -> Self {
        Self { table: table.clone(), top_n: None, has_hidden_columns: false }
    }

    /// `None` for a system table or a table function.
    pub fn of(scan: &TableScan) -> Option<Self> {
        source_as_provider(&scan.source).ok()?.downcast_ref::<Self>().cloned()
    }

    /// The positions in the table of the columns that the scan returns.
    pub fn columns_of(scan: &TableScan) -> Vec<usize> {
        scan.projection.clone().unwrap_or_else(|| (0..scan.projected_schema.fields().len()).collect())
    }

    pub fn returns_ids(&self, scan: &TableScan) -> bool {
        Self::columns_of(scan).contains(&self.table.row_id_column())
    }

    pub fn with_hidden_columns(table: &Arc<OpenTable>) -> Self {
        Self { has_hidden_columns: true, ..Self::new(table) }
    }
}

#[async_trait]
impl TableProvider for Provider {
    fn schema(&self) -> SchemaRef {
        if self.has_hidden_columns { &self.table.schema } else { &self.table.visible_schema }.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(&self, filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
        use TableProviderFilterPushDown::{Exact, Unsupported};
        Ok(filters.iter().map(|filter| if is_row_wise(filter) { Exact } else { Unsupported }).collect())
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let columns = projection.cloned().unwrap_or_else(|| (0..self.schema().fields().len()).collect());
        let is_alone = self.top_n.as_ref().is_some_and(|top_n| !top_n.is_spread && top_n.groups.is_empty())
            || self.table.share.is_some();
        let most_partitions = if is_alone { 1 } else { session.config().target_partitions() };
        // Only a scan of several partitions is spread over servers.
        let worth =
            (self.table.rows().div_ceil(ROWS_PER_PARTITION) as usize).max(if self.table.is_large { 2 } else { 1 });
        let request = Request {
            provider: self.clone(),
            columns,
            filters: filters.to_vec(),
            limit,
            partitions: worth.min(most_partitions),
        };
        Ok(Arc::new(ScanExec::new(request, session, Slot::ONLY)?))
    }
}

/// All that it takes to make the same scan on another server.
#[derive(Debug, Clone)]
pub struct Request {
    pub provider: Provider,
    pub columns: Vec<usize>,
    pub filters: Vec<Expr>,
    pub limit: Option<usize>,
    pub partitions: usize,
}

pub fn leaf_properties(schema: SchemaRef, partitions: usize) -> Arc<PlanProperties> {
    let partitioning = Partitioning::UnknownPartitioning(partitions);
    Arc::new(PlanProperties::new(
        EquivalenceProperties::new(schema),
        partitioning,
        EmissionType::Incremental,
        Boundedness::Bounded,
    ))
}

/// What to read from a table.
#[derive(Debug)]
struct Scan {
    table: Arc<OpenTable>,
    /// Positions in the table. `schema` has their fields.
    columns: Vec<usize>,
    schema: SchemaRef,
    filter: Filter,
    /// No more rows than this are needed.
    limit: Option<usize>,
    ranking: Option<Ranking>,
    threshold: OnceLock<Arc<Threshold>>,
    /// How the unsettled versions of a primary key are dealt with, and the rows that this hides.
    strategy: Strategy,
    replaced: OnceCell<Arc<RowsBySource>>,
}

#[derive(Debug)]
pub struct ScanExec {
    pub request: Request,
    slot: Slot,
    scan: Arc<Scan>,
    top_n: Option<Arc<Keys>>,
    properties: Arc<PlanProperties>,
}

impl ScanExec {
    pub fn new(request: Request, session: &dyn Session, slot: Slot) -> Result<Self> {
        let Request { provider: Provider { table, mut top_n, .. }, columns, filters, limit, partitions } =
            request.clone();
        let (schema, filter) = (Arc::new(table.schema.project(&columns)?), Filter::new(&table, session, &filters)?);
        let ranking = top_n.take_if(|top_n| !top_n.groups.is_empty());
        let ranking = ranking.map(|top_n| Ranking::new(&table, session, &top_n)).transpose()?;
        let top_n =
            top_n.map(|top_n| Keys::new(&table, session, &top_n, !filters.is_empty()).map(Arc::new)).transpose()?;
        let (strategy, properties) = (Strategy::choose(&table, &filter), leaf_properties(schema.clone(), partitions));
        let (threshold, replaced) = Default::default();
        let scan = Arc::new(Scan { table, columns, schema, filter, limit, ranking, threshold, strategy, replaced });
        Ok(Self { request, slot, scan, top_n, properties })
    }

    /// Makes the scan leave out the rows whose value at `position` cannot be among the `wanted` best that the caller
    /// sees. `None` if it will not.
    pub fn follow(&self, position: usize, options: SortOptions, wanted: usize) -> Option<Arc<Threshold>> {
        let Scan { table, columns, limit: None, ranking: None, threshold, .. } = &*self.scan else { return None };
        if self.top_n.is_some() || !table.settings.use_top_k_dynamic_filtering {
            return None;
        }
        let new = Arc::new(Threshold::new(table, columns[position], options, wanted)?);
        threshold.set(new.clone()).ok()?;
        table.notes.add("use_top_k_dynamic_filtering", "through_join", table.column_names([columns[position]])[0]);
        Some(new)
    }

    /// The same scan, but it returns the text at `positions` as views. `None` if it will not.
    pub fn with_views(&self, positions: &[usize]) -> Option<Self> {
        let fields =
            self.scan.schema.fields().iter().enumerate().map(|(position, field)| match positions.contains(&position) {
                true => Arc::new(Field::clone(field).with_data_type(DataType::Utf8View)),
                false => field.clone(),
            });
        let properties = leaf_properties(Arc::new(Schema::new(Fields::from_iter(fields))), self.request.partitions);
        let (request, scan) = (self.request.clone(), self.scan.clone());
        self.top_n.is_none().then_some(Self { request, slot: self.slot, scan, top_n: None, properties })
    }

    /// Whether so many rows are left to read that other servers should help.
    pub async fn is_large(&self) -> Result<bool> {
        let Scan { table, filter, .. } = &*self.scan;
        if !table.is_large {
            return Ok(false);
        }
        let parts: Vec<_> = plain::parts(self.scan.clone(), false).await?.try_collect().await?;
        let mut rows = parts.iter().map(|part| part.rows() as f64).sum::<f64>();
        // How much an index leaves is judged by one part.
        if let Some(sample) = parts.first().filter(|_| filter.uses_an_index()) {
            rows *= filter.candidates(table, sample).await?.count() as f64 / sample.rows() as f64;
        }
        Ok(rows >= table.settings.min_rows_for_distributed_query as f64)
    }
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: Vec<_> = self.scan.schema.fields().iter().map(|field| field.name().as_str()).collect();
        write!(
            formatter,
            "{}: table={}, columns=[{}]{}",
            self.name(),
            self.scan.table.name(),
            columns.join(", "),
            self.scan.filter
        )?;
        self.scan.ranking.iter().try_for_each(|ranking| write!(formatter, ", {ranking}"))?;
        self.top_n.iter().try_for_each(|keys| write!(formatter, ", {keys}"))
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        if self.top_n.is_some() { "TopNScan" } else { "Scan" }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn with_new_children(self: Arc<Self>, _: Vec<Arc<dyn ExecutionPlan>>) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let scan = self.scan.clone();
        let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
        let (slot, partitions) = (self.slot, self.request.partitions);
        let batches = match self.top_n.clone() {
            Some(keys) => {
                stream::once(fetch::top_n(scan, keys, slot.share(partition, partitions), memory)).try_flatten().boxed()
            }
            None => stream::once(plain::read(scan, self.schema(), slot, partition, partitions, memory))
                .try_flatten()
                .boxed(),
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let limit = self.top_n.as_ref().map(|keys| keys.wanted).or(self.scan.limit);
        let rows = (self.scan.table.rows() as usize).min(limit.unwrap_or(usize::MAX));
        // An exact count answers `count(*)` without a scan.
        let is_exact = self.scan.table.has_exact_rows()
            && self.scan.filter.is_empty()
            && self.scan.ranking.is_none()
            && limit.is_none()
            && args.partition().is_none();
        let num_rows = if is_exact { Precision::Exact(rows) } else { Precision::Inexact(rows) };
        Ok(Arc::new(Statistics { num_rows, ..Statistics::new_unknown(&self.scan.schema) }))
    }
}
