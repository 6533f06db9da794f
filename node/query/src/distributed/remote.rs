//! Serializes a scan for another server, which reopens the table from the snapshot sent with it.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::not_impl_err;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::{Expr, SortExpr};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricBuilder, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use datafusion_proto::bytes::Serializeable;
use datafusion_proto::physical_plan::{PhysicalExtensionCodec, PhysicalProtoConverterExtension};
use eddyline_api::Error;
use eddyline_catalog::{Read, TableId};
use eddyline_storage::Meter;
use eddyline_table::Snapshot;
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::Shared;
use crate::exec::fence::FenceExec;
use crate::exec::leaf_properties;
use crate::exec::provider::{Provider, Request, ScanExec};
use crate::exec::scan::TopN;
use crate::exec::table::part::ScanPartition;
use crate::exec::table::{OpenTable, Readers};
use crate::failure::external;
use crate::metrics::METRICS;

const METRIC_NAMES: [&str; 3] = ["stored_bytes", "store_requests", "rows_read"];

/// A serialized scan. The format need not be stable, since only servers of the same release exchange it. Expressions
/// are in DataFusion's protobuf encoding.
#[derive(Serialize, Deserialize)]
struct Message {
    table: (TableId, String),
    /// The table's snapshot, encoded as a `Read`.
    snapshot: Vec<u8>,
    /// Two schemas, each as Arrow IPC: first the table's columns as the query sees them, then the scan's output.
    schemas: [Vec<u8>; 2],
    /// The `Settings` in force, as JSON.
    settings: String,
    columns: Vec<usize>,
    filters: Vec<Vec<u8>>,
    limit: Option<usize>,
    partitions: usize,
    top_n: Option<TopNMessage>,
}

#[derive(Serialize, Deserialize)]
struct TopNMessage {
    /// `(expression, ascending, nulls_first)` for each sort key.
    keys: Vec<(Vec<u8>, bool, bool)>,
    groups: Vec<Vec<u8>>,
    skip: usize,
    limit: usize,
    drops_skipped: bool,
    is_lazy: bool,
    with_ties: bool,
    is_distributed: bool,
}

fn internal(error: impl fmt::Display) -> DataFusionError {
    external(Error::internal(error))
}

fn encode_schema(schema: &Schema) -> Result<Vec<u8>> {
    Ok(StreamWriter::try_new(Vec::new(), schema)?.into_inner()?)
}

fn decode_schema(bytes: &[u8]) -> Result<SchemaRef> {
    Ok(StreamReader::try_new(bytes, None)?.schema())
}

impl Message {
    fn of(scan: &ScanExec) -> Result<Self> {
        let Request { provider: Provider { table, top_n, .. }, columns, filters, limit, partitions } =
            scan.request.clone();
        let encode = |expr: &Expr| expr.to_bytes().map(Vec::from);
        let encode_top_n = |TopN { keys, groups, skip, limit, drops_skipped, is_lazy, with_ties, is_distributed }| {
            let keys = keys
                .iter()
                .map(|key: &SortExpr| Ok((encode(&key.expr)?, key.asc, key.nulls_first)))
                .collect::<Result<_>>()?;
            let groups = groups.iter().map(encode).collect::<Result<_>>()?;
            Result::<_>::Ok(TopNMessage {
                keys,
                groups,
                skip,
                limit,
                drops_skipped,
                is_lazy,
                with_ties,
                is_distributed,
            })
        };
        Ok(Self {
            table: (table.layout.table, table.name().to_owned()),
            snapshot: table.snapshot.to_read(String::new(), 1, table.now).encode().map_err(external)?,
            schemas: [encode_schema(&table.visible_schema)?, encode_schema(&scan.schema())?],
            settings: serde_json::to_string(&table.settings).map_err(internal)?,
            filters: filters.iter().map(encode).collect::<Result<_>>()?,
            top_n: top_n.map(encode_top_n).transpose()?,
            columns,
            limit,
            partitions,
        })
    }

    async fn open_table(&self, shared: &Shared, meter: Arc<Meter>) -> Result<OpenTable> {
        let ((id, name), cluster) = (&self.table, &shared.cluster);
        let table = cluster.catalog.table(name).await.map_err(external)?.filter(|table| table.id == *id);
        let read =
            table.ok_or_else(|| Error::table_not_found(name)).and_then(|table| Read::decode(&self.snapshot, table));
        let read = read.map_err(external)?;
        let snapshot = Snapshot::of_read(&read, cluster.membership.pin());
        let layout = shared.storage.layout(&snapshot.state.table).await.map_err(external)?;
        let readers = Readers { storage: shared.storage.clone(), meter, caches: shared.caches.clone() };
        let settings = serde_json::from_str(&self.settings).map_err(internal)?;
        Ok(OpenTable::new(snapshot, layout, decode_schema(&self.schemas[0])?, settings, readers, None, read.opened_at))
    }

    fn request(&self, table: OpenTable, context: &TaskContext) -> Result<Request> {
        let decode = |bytes: &Vec<u8>| Expr::from_bytes_with_ctx(bytes, context);
        let decode_top_n = |message: &TopNMessage| {
            let TopNMessage { skip, limit, drops_skipped, is_lazy, with_ties, is_distributed, .. } = *message;
            let keys = message
                .keys
                .iter()
                .map(|(expr, ascends, nulls_first)| Ok(SortExpr::new(decode(expr)?, *ascends, *nulls_first)));

            Result::<_>::Ok(TopN {
                keys: keys.collect::<Result<_>>()?,
                groups: message.groups.iter().map(decode).collect::<Result<_>>()?,
                skip,
                limit,
                drops_skipped,
                is_lazy,
                with_ties,
                is_distributed,
            })
        };
        let top_n = self.top_n.as_ref().map(decode_top_n).transpose()?;
        let (provider, filters) =
            (Provider { top_n, ..Provider::with_hidden_columns(&Arc::new(table)) }, self.filters.iter().map(decode));
        Ok(Request {
            provider,
            filters: filters.collect::<Result<_>>()?,
            columns: self.columns.clone(),
            limit: self.limit,
            partitions: self.partitions,
        })
    }
}

/// One task's partition of a scan. It opens the table when it is first executed.
#[derive(Clone)]
pub struct RemoteScan {
    shared: Arc<Shared>,
    message: Arc<Message>,
    task: ScanPartition,
    properties: Arc<PlanProperties>,
    meter: Arc<Meter>,
    opened: Arc<OnceCell<ScanExec>>,
}

impl RemoteScan {
    fn new(shared: &Arc<Shared>, message: Message, task: ScanPartition) -> Result<Self> {
        let properties = leaf_properties(decode_schema(&message.schemas[1])?, message.partitions);
        Ok(Self {
            shared: shared.clone(),
            message: Arc::new(message),
            task,
            properties,
            meter: Arc::default(),
            opened: Arc::default(),
        })
    }

    pub fn of(shared: &Arc<Shared>, scan: &ScanExec) -> Result<Self> {
        Self::new(shared, Message::of(scan)?, ScanPartition::ONLY)
    }

    pub fn for_task(&self, task: ScanPartition) -> Self {
        Self { task, meter: Arc::default(), opened: Arc::default(), ..self.clone() }
    }

    async fn open(&self) -> Result<ScanExec> {
        METRICS.distributed_scans.inc();
        let table = self.message.open_table(&self.shared, self.meter.clone()).await?;
        let session = &self.shared.sessions.template;
        ScanExec::new(self.message.request(table, &session.task_ctx())?, session, self.task)
    }
}

/// Adds a [`RemoteScan`]'s byte, request and row counters to `meter`. The metrics of other plan nodes add nothing.
pub fn add_metrics(metrics: &MetricsSet, meter: &Meter) {
    let [bytes, requests, rows] = METRIC_NAMES.map(|name| metrics.sum_by_name(name).map_or(0, |sum| sum.as_usize()));
    meter.add_bytes(bytes as u64);
    meter.add_requests(requests);
    meter.add_rows(rows);
}

impl fmt::Debug for RemoteScan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "RemoteScan: table={}, share {} of {}",
            self.message.table.1, self.task.index, self.task.count
        )
    }
}

impl DisplayAs for RemoteScan {
    fn fmt_as(&self, _: DisplayFormatType, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl ExecutionPlan for RemoteScan {
    fn name(&self) -> &str {
        "RemoteScan"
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

    fn metrics(&self) -> Option<MetricsSet> {
        let (metrics, values) =
            (ExecutionPlanMetricsSet::new(), [self.meter.bytes(), self.meter.requests(), self.meter.rows()]);
        for (name, value) in METRIC_NAMES.into_iter().zip(values) {
            MetricBuilder::new(&metrics).global_counter(name).add(value as usize);
        }
        Some(metrics.clone_inner())
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let scan = self.clone();
        let batches = async move { scan.opened.get_or_try_init(|| scan.open()).await?.execute(partition, context) };
        let batches = stream::once(batches)
            .try_flatten()
            .inspect_ok(|batch| METRICS.distributed_rows.inc_by(batch.num_rows() as u64));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}

/// Serializes those of our plan nodes that can run on another server: scans and [`FenceExec`].
pub struct Codec(pub Arc<Shared>);

impl fmt::Debug for Codec {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Codec")
    }
}

impl PhysicalExtensionCodec for Codec {
    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &TaskContext,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if let [input] = inputs {
            return Ok(FenceExec::above(input.clone()));
        }
        let (message, task) = postcard::from_bytes(bytes).map_err(internal)?;
        Ok(Arc::new(RemoteScan::new(&self.0, message, task)?))
    }

    fn try_encode(
        &self,
        node: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let scan = match (node.downcast_ref::<RemoteScan>(), node.downcast_ref::<ScanExec>()) {
            (Some(scan), _) => scan.clone(),
            (_, Some(scan)) => RemoteScan::of(&self.0, scan)?,
            // A `FenceExec` is encoded as zero bytes. Scans have no input, so `try_decode` can take any node that has
            // an input to be a `FenceExec`.
            _ if node.is::<FenceExec>() => return Ok(()),
            _ => return not_impl_err!("{} cannot run on another server", node.name()),
        };
        postcard::to_io(&(&*scan.message, scan.task), bytes).map(drop).map_err(internal)
    }
}
