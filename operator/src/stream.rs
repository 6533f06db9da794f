//! The Stream reconciler: creates a stream, and finalizes it when the spec or the deletion policy asks.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::ErrorCode::{InvalidStreamState, StreamNotFound, TableNotFound};
use eddyline_api::manifest::{StreamDeletionPolicy, StreamResourceSpec};
use eddyline_api::wire::StreamState;
use eddyline_crds::{Stream, StreamStatus, Table};
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::events::EventType;
use kube::runtime::reflector::ObjectRef;

use crate::context::Context;
use crate::reconcile::{Fault, Reconciler};
use crate::report::{Report, VOLATILE_STATUS_INTERVAL};
use crate::{finalizer, nodes, table};

impl Reconciler for StreamResourceSpec {
    async fn reconcile(stream: &Stream, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        if stream.is_deleted() {
            return finish_deletion(stream, context).await;
        }
        let spec = stream.parse_spec()?;
        let name = spec.stream_name(&stream.name_any())?;
        context.tables.wait_until_ready().await.map_err(Fault::waiting)?;
        let table = table_of(context, stream, &spec);
        let cluster_name =
            table.as_deref().map(table::cluster_name).or(report.details.cluster.as_deref()).unwrap_or_default();
        let cluster = nodes::find_cluster(context, stream, cluster_name).await?;
        let finalizes = spec.deletion_policy == StreamDeletionPolicy::Finalize;
        finalizer::set(&context.scope, stream, finalizes && cluster.is_some() && !context.is_leaving()).await?;

        let table = table.ok_or_else(|| {
            Fault::waiting(format!(
                "there is no Table {}; `table` names the resource, not the table in SQL",
                spec.table
            ))
        })?;
        let (Some(table), Some(cluster)) = (table.status().details.table, cluster) else {
            return Err(Fault::waiting(format!("the Table {} is not ready", spec.table)));
        };
        let client = nodes::client(context, &cluster).await?;
        let mut info = match client.stream(&table, &name).await {
            Ok(info) if (info.stream_type, info.ttl) == (spec.stream_type, spec.ttl) => info,
            Err(error) if error.code != StreamNotFound => return Err(error.into()),
            _ => client.put_stream(&table, &name, spec.stream_spec()).await?,
        };
        if spec.finalized && info.state == StreamState::Open {
            client.finalize(&table, &name).await?;
            info = client.stream(&table, &name).await?;
        }
        report.details = StreamStatus {
            cluster: Some(cluster.name_any()),
            url: cluster.status().details.url.map(|url| format!("{url}/v1/tables/{table}/streams/{name}/rows")),
            table: Some(table),
            server: info.server,
            state: Some(info.state),
            next_offset: Some(info.next_offset),
        };
        match info.state {
            StreamState::Expired => Err(Fault::new("Expired", "nothing was written for the stream's ttl")),
            _ => Ok(()),
        }
    }

    fn interval(_: &Context) -> Duration {
        VOLATILE_STATUS_INTERVAL
    }

    fn without_volatile_fields(details: StreamStatus) -> StreamStatus {
        StreamStatus { server: None, next_offset: None, ..details }
    }
}

pub fn table_of(context: &Context, stream: &Stream, spec: &StreamResourceSpec) -> Option<Arc<Table>> {
    context.tables.get(&ObjectRef::new(&spec.table).within(&stream.namespace().unwrap_or_default()))
}

/// The names of the `(cluster, table, stream)` that the Stream resource refers to. The cluster and the table come from
/// the resource's status, so this is `None` until the resource has been reconciled.
fn place(stream: &Stream) -> Option<(String, String, String)> {
    let StreamStatus { cluster, table, .. } = stream.status().details;
    Some((cluster?, table?, stream.parse_spec().ok()?.stream_name(&stream.name_any()).ok()?))
}

async fn finish_deletion(stream: &Stream, context: &Context) -> Result<(), Fault> {
    let finalizes = stream.parse_spec().is_ok_and(|spec| spec.deletion_policy == StreamDeletionPolicy::Finalize);
    if let Some((cluster, table, name)) = place(stream).filter(|_| finalizes && finalizer::is_set(stream))
        && let Some(cluster) = nodes::find_cluster(context, stream, &cluster).await?
    {
        let streams = context.scope.in_namespace_of::<Stream>(stream).list(&ListParams::default()).await?;
        // Do not finalize a stream that another Stream resource also refers to. Comparing `place` is not enough to find
        // such a resource, because `place` is `None` until a resource has a status. So `names_it` compares the specs
        // too.
        let names_it = |other: &Stream| {
            other.spec["table"] == stream.spec["table"]
                && other.spec["name"].as_str().or(other.metadata.name.as_deref()) == Some(&name)
        };
        if !streams.iter().any(|other| !other.is_deleted() && (names_it(other) || place(other) == place(stream))) {
            match nodes::client(context, &cluster).await?.finalize(&table, &name).await {
                Ok(_) => {
                    context.publish_event(stream, EventType::Normal, "Finalized", "the stream takes no more rows").await
                }
                Err(error) if matches!(error.code, TableNotFound | StreamNotFound | InvalidStreamState) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(finalizer::set(&context.scope, stream, false).await?)
}
