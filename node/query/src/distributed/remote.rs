//! A scan as it travels to another server, which opens the table from the snapshot that comes with it.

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
use eddyline_ingest::View;
use eddyline_storage::Meter;
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;

use super::Shared;
use crate::failure::external;
use crate::metrics::METRICS;
use crate::optimizer::FenceExec;
use crate::scan::{OpenTable, Provider, Readers, Request, ScanExec, Slot, TopN, leaf_properties};

const FIGURES: [&str; 3] = ["stored_bytes", "store_requests", "rows_read"];

/// Only servers of one release exchange these. Expressions are in DataFusion's encoding.
#[derive(Serialize, Deserialize)]
struct Message {
    table: (TableId, String),
    /// An encoded `Read`.
    snapshot: Vec<u8>,
    /// The table's columns and those that the scan returns, both as Arrow IPC.
    schemas: [Vec<u8>; 2],
    /// As JSON.
    settings: String,
    columns: Vec<usize>,
    filters: Vec<Vec<u8>>,
    limit: Option<usize>,
    partitions: usize,
    top_n: Option<TopNMessage>,
}

#[derive(Serialize, Deserialize)]
struct TopNMessage {
    /// Each with whether it ascends, and whether NULLs come first.
    keys: Vec<(Vec<u8>, bool, bool)>,
    groups: Vec<Vec<u8>>,
    skip: usize,
    limit: usize,
    drops_skipped: bool,
    is_lazy: bool,
    with_ties: bool,
    is_spread: bool,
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
        let encode_top_n = |TopN { keys, groups, skip, limit, drops_skipped, is_lazy, with_ties, is_spread }| {
            let keys = keys
                .iter()
                .map(|key: &SortExpr| Ok((encode(&key.expr)?, key.asc, key.nulls_first)))
                .collect::<Result<_>>()?;
            let groups = groups.iter().map(encode).collect::<Result<_>>()?;
            Result::<_>::Ok(TopNMessage { keys, groups, skip, limit, drops_skipped, is_lazy, with_ties, is_spread })
        };
        Ok(Self {
            table: (table.layout.table, table.name().to_owned()),
            snapshot: table.view.to_read(String::new(), 1, 0).encode().map_err(external)?,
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
        let view = View::of_read(&read.map_err(external)?, cluster.membership.pin());
        let layout = shared.storage.layout(&view.snapshot.table).await.map_err(external)?;
        let readers = Readers { storage: shared.storage.clone(), meter, conditions: shared.conditions.clone() };
        let settings = serde_json::from_str(&self.settings).map_err(internal)?;
        Ok(OpenTable::new(view, layout, decode_schema(&self.schemas[0])?, settings, readers, None))
    }

    fn request(&self, table: OpenTable, context: &TaskContext) -> Result<Request> {
        let decode = |bytes: &Vec<u8>| Expr::from_bytes_with_ctx(bytes, context);
        let decode_top_n = |message: &TopNMessage| {
            let TopNMessage { skip, limit, drops_skipped, is_lazy, with_ties, is_spread, .. } = *message;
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
                is_spread,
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

#[derive(Clone)]
pub struct RemoteScan {
    shared: Arc<Shared>,
    message: Arc<Message>,
    slot: Slot,
    properties: Arc<PlanProperties>,
    meter: Arc<Meter>,
    opened: Arc<OnceCell<ScanExec>>,
}

impl RemoteScan {
    fn new(shared: &Arc<Shared>, message: Message, slot: Slot) -> Result<Self> {
        let properties = leaf_properties(decode_schema(&message.schemas[1])?, message.partitions);
        Ok(Self {
            shared: shared.clone(),
            message: Arc::new(message),
            slot,
            properties,
            meter: Arc::default(),
            opened: Arc::default(),
        })
    }

    pub fn of(shared: &Arc<Shared>, scan: &ScanExec) -> Result<Self> {
        Self::new(shared, Message::of(scan)?, Slot::ONLY)
    }

    pub fn in_slot(&self, slot: Slot) -> Self {
        Self { slot, meter: Arc::default(), opened: Arc::default(), ..self.clone() }
    }

    async fn open(&self) -> Result<ScanExec> {
        METRICS.distributed_scans.inc();
        let table = self.message.open_table(&self.shared, self.meter.clone()).await?;
        let session = &self.shared.sessions.template;
        ScanExec::new(self.message.request(table, &session.task_ctx())?, session, self.slot)
    }
}

/// `metrics` are those of any step.
pub fn add_figures(metrics: &MetricsSet, meter: &Meter) {
    let [bytes, requests, rows] = FIGURES.map(|name| metrics.sum_by_name(name).map_or(0, |sum| sum.as_usize()));
    meter.add_bytes(bytes as u64);
    meter.add_requests(requests);
    meter.add_rows(rows);
}

impl fmt::Debug for RemoteScan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "RemoteScan: table={}, share {} of {}",
            self.message.table.1, self.slot.index, self.slot.count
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
        let (metrics, figures) =
            (ExecutionPlanMetricsSet::new(), [self.meter.bytes(), self.meter.requests(), self.meter.rows()]);
        for (name, figure) in FIGURES.into_iter().zip(figures) {
            MetricBuilder::new(&metrics).global_counter(name).add(figure as usize);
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
        let (message, slot) = postcard::from_bytes(bytes).map_err(internal)?;
        Ok(Arc::new(RemoteScan::new(&self.0, message, slot)?))
    }

    fn try_encode(
        &self,
        step: Arc<dyn ExecutionPlan>,
        bytes: &mut Vec<u8>,
        _: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let scan = match (step.downcast_ref::<RemoteScan>(), step.downcast_ref::<ScanExec>()) {
            (Some(scan), _) => scan.clone(),
            (_, Some(scan)) => RemoteScan::of(&self.0, scan)?,
            // It is the only step of ours with an input, and has nothing else to say.
            _ if step.is::<FenceExec>() => return Ok(()),
            _ => return not_impl_err!("{} cannot run on another server", step.name()),
        };
        postcard::to_io(&(&*scan.message, scan.slot), bytes).map(drop).map_err(internal)
    }
}
