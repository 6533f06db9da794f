//! Presents a table to DataFusion: [`Provider`] in logical plans, and [`ScanExec`] in physical plans.

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::compute::SortOptions;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::Statistics;
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::error::Result;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan, TableType};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, StatisticsArgs};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;

use super::scan::filter::Filter;
use super::scan::merge_on_read::Strategy;
use super::scan::per_group::PerGroupTopK;
use super::scan::plain::{Matches, Parts, Wanted};
use super::scan::threshold::Threshold;
use super::scan::{Scan, TopN, plain};
use super::table::OpenTable;
use super::table::part::ScanPartition;
use super::top_k::keys::SortKeys;
use super::{leaf_properties, top_k};
use crate::expr::is_row_wise;

/// Fewer rows than this are not worth another thread.
const ROWS_PER_PARTITION: u64 = 50_000;

#[derive(Debug, Clone)]
pub struct Provider {
    pub table: Arc<OpenTable>,
    /// A Top-N that the optimizer has pushed into the scan.
    pub top_n: Option<TopN>,
    /// Whether the schema also has the hidden columns: those that files store but queries do not see, and the row id.
    pub has_hidden_columns: bool,
}

impl Provider {
    pub fn new(table: &Arc<OpenTable>) -> Self {
        Self { table: table.clone(), top_n: None, has_hidden_columns: false }
    }

    /// The provider behind `scan`, or `None` if it scans a system table or a table function.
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
        let is_single_partition =
            self.top_n.as_ref().is_some_and(|top_n| !top_n.is_distributed && top_n.groups.is_empty())
                || self.table.share.is_some();
        let most_partitions = if is_single_partition { 1 } else { session.config().target_partitions() };
        // A large table gets at least two partitions, because a single-partition scan is never distributed.
        let worth =
            (self.table.rows().div_ceil(ROWS_PER_PARTITION) as usize).max(if self.table.is_large { 2 } else { 1 });
        let request = Request {
            provider: self.clone(),
            columns,
            filters: filters.to_vec(),
            limit,
            partitions: worth.min(most_partitions),
        };
        Ok(Arc::new(ScanExec::new(request, session, ScanPartition::ONLY)?))
    }
}

/// Everything needed to build a scan, here or on another server.
#[derive(Debug, Clone)]
pub struct Request {
    pub provider: Provider,
    pub columns: Vec<usize>,
    pub filters: Vec<Expr>,
    pub limit: Option<usize>,
    pub partitions: usize,
}

#[derive(Debug)]
pub struct ScanExec {
    pub request: Request,
    /// Which row groups and log blocks this operator reads: those of one task if the scan is distributed, and otherwise
    /// all of them. `execute` divides them among the partitions.
    task: ScanPartition,
    scan: Arc<Scan>,
    top_n: Option<Arc<SortKeys>>,
    properties: Arc<PlanProperties>,
}

impl ScanExec {
    pub fn new(request: Request, session: &dyn Session, task: ScanPartition) -> Result<Self> {
        let Request { provider: Provider { table, mut top_n, .. }, columns, filters, limit, partitions } =
            request.clone();
        let (schema, filter) = (Arc::new(table.schema.project(&columns)?), Filter::new(&table, session, &filters)?);
        let per_group = top_n.take_if(|top_n| !top_n.groups.is_empty());
        let per_group = per_group.map(|top_n| PerGroupTopK::new(&table, session, &top_n)).transpose()?;
        let top_n =
            top_n.map(|top_n| SortKeys::new(&table, session, &top_n, !filters.is_empty()).map(Arc::new)).transpose()?;
        let (strategy, properties) = (Strategy::choose(&table, &filter), leaf_properties(schema.clone(), partitions));
        let scan = Arc::new(Scan {
            table,
            columns,
            schema,
            filter,
            limit,
            per_group,
            threshold: OnceLock::new(),
            strategy,
            replaced: OnceCell::new(),
        });
        Ok(Self { request, task, scan, top_n, properties })
    }

    /// Makes this scan skip rows that cannot be among the first `wanted` rows of a sort above it. The sort's first key
    /// is the scan's output column at `position`.
    ///
    /// The caller must pass the key values that arrive at the sort to [`Threshold::raise`] on the returned threshold.
    /// Returns `None` if this scan cannot use such a dynamic filter.
    pub fn follow(&self, position: usize, options: SortOptions, wanted: usize) -> Option<Arc<Threshold>> {
        let Scan { table, columns, limit: None, per_group: None, threshold, .. } = &*self.scan else { return None };
        if self.top_n.is_some() || !table.settings.use_top_k_dynamic_filtering {
            return None;
        }
        let new = Arc::new(Threshold::new(table, columns[position], options, wanted)?);
        threshold.set(new.clone()).ok()?;
        table.annotations.add(
            "use_top_k_dynamic_filtering",
            "through_join",
            table.column_names([columns[position]])[0],
        );
        Some(new)
    }

    pub fn table(&self) -> &OpenTable {
        &self.scan.table
    }

    /// Whether [`Self::matches`] may be used in place of `execute`. It may not for a top-K scan.
    pub fn is_plain(&self) -> bool {
        self.top_n.is_none()
    }

    /// The parts of a plain scan, for all its partitions together.
    pub fn parts(&self) -> Parts {
        plain::parts_of(self.scan.clone(), self.task, true)
    }

    /// A fixed share of [`Self::parts`].
    pub fn parts_of(&self, partition: usize) -> Parts {
        // Every partition prunes the same files and row groups, so only one counts the skipped rows.
        plain::dealt(plain::parts_of(self.scan.clone(), self.task, partition == 0), partition, self.request.partitions)
    }

    /// Runs one partition of a plain scan on `parts`, and leaves the columns encoded.
    pub fn matches(&self, parts: Parts, context: &TaskContext, wanted: Wanted) -> BoxStream<'static, Result<Matches>> {
        let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
        stream::once(plain::read(self.scan.clone(), parts, self.request.partitions, memory, wanted))
            .try_flatten()
            .boxed()
    }

    /// Whether enough rows remain after pruning to make distributing the scan worthwhile.
    pub async fn is_large(&self) -> Result<bool> {
        let Scan { table, filter, .. } = &*self.scan;
        if !table.is_large {
            return Ok(false);
        }
        let parts: Vec<_> = plain::parts(self.scan.clone(), false).await?.try_collect().await?;
        let mut rows = parts.iter().map(|part| part.rows() as f64).sum::<f64>();
        // Estimate from a sample: find the fraction of the first part's rows that the indexes do not rule out, and
        // assume that it holds for every part.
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
        self.scan.per_group.iter().try_for_each(|per_group| write!(formatter, ", {per_group}"))?;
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
        let schema = self.schema();
        let batches = match self.top_n.clone() {
            Some(keys) => {
                let memory = MemoryConsumer::new(self.name()).register(context.memory_pool());
                let partition = self.task.split(partition, self.request.partitions);
                stream::once(top_k::scan(self.scan.clone(), keys, partition, memory)).try_flatten().boxed()
            }
            None => self
                .matches(self.parts_of(partition), &context, Wanted::Rows)
                .map(move |matches| matches?.into_batch(schema.clone()))
                .boxed(),
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }

    fn statistics_from_inputs(&self, _: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        let limit = self.top_n.as_ref().map(|keys| keys.wanted).or(self.scan.limit);
        let rows = (self.scan.table.rows() as usize).min(limit.unwrap_or(usize::MAX));
        // DataFusion answers `count(*)` from an exact row count without scanning, so claim one only if this scan
        // returns every row of the table.
        let is_exact = self.scan.table.has_exact_rows()
            && self.scan.filter.is_empty()
            && self.scan.per_group.is_none()
            && limit.is_none()
            && args.partition().is_none();
        let num_rows = if is_exact { Precision::Exact(rows) } else { Precision::Inexact(rows) };
        Ok(Arc::new(Statistics { num_rows, ..Statistics::new_unknown(&self.scan.schema) }))
    }
}
