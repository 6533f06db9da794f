//! `eddyline-operator run`: leader election, the three controllers, and the health and metrics routes.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, bail};
use axum::Router;
use axum::extract::State;
use axum::routing::get;
use eddyline_api::Period;
use eddyline_crds::{Cluster, Kind, Object, Stream, Table};
use futures::StreamExt;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::events::{Recorder, Reporter};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Resource, ResourceExt};
use kube_lease_manager::LeaseManagerBuilder;
use tokio::signal::unix::{SignalKind, signal};

use crate::context::{Context, Scope};
use crate::metrics::{self, METRICS};
use crate::reconcile::{Reconciler, drive};
use crate::{cluster, finalizer};

pub const NAME: &str = "eddyline-operator";
const LEASE_SECONDS: u64 = 15;
const RENEW_BEFORE_SECONDS: u64 = 6;
const CONCURRENT_RECONCILES: u16 = 8;

#[derive(Clone, clap::Args)]
pub struct Flags {
    /// The container image for Eddyline nodes, unless a cluster's spec names another.
    #[arg(long)]
    pub image: String,
    /// The pull policy for the nodes' image.
    #[arg(long, default_value = "IfNotPresent", value_name = "POLICY")]
    pub image_pull_policy: String,
    /// A Secret for pulling the nodes' image. It must exist in each cluster's namespace. May be repeated.
    #[arg(long, value_name = "NAME")]
    pub image_pull_secret: Vec<String>,
    /// The address for /healthz, /readyz and /metrics. Of several, the first that can be bound.
    #[arg(long, default_value = "[::]:8741,0.0.0.0:8741", value_delimiter = ',')]
    listen: Vec<SocketAddr>,
    /// How often to check each cluster's load.
    #[arg(long, default_value = "5s", value_name = "TIME")]
    pub poll_interval: Period,
    /// This replica's name in the leader-election Lease and in events.
    #[arg(long, env = "POD_NAME", default_value_t = uuid::Uuid::new_v4().to_string(), hide_default_value = true)]
    identity: String,
}

pub async fn run(scope: Scope, flags: Flags) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let settings = controller::Config::default().concurrency(CONCURRENT_RECONCILES);
    let clusters =
        Controller::new(scope.watched::<Cluster>(), watcher::Config::default()).with_config(settings.clone());
    let tables = Controller::new(scope.watched::<Table>(), watcher::Config::default()).with_config(settings.clone());
    let streams = Controller::new(scope.watched::<Stream>(), watcher::Config::default()).with_config(settings);
    let context = Arc::new(Context {
        recorder: Recorder::new(
            scope.kube.clone(),
            Reporter { controller: NAME.into(), instance: Some(flags.identity.clone()) },
        ),
        clusters: clusters.store(),
        tables: tables.store(),
        streams: streams.store(),
        terminating: Default::default(),
        memories: Default::default(),
        scope,
        flags,
    });
    let socket = tokio::net::TcpListener::bind(&context.flags.listen[..]).await?;
    let ok = || get(async || "ok\n");
    let routes = Router::new()
        .route("/healthz", ok())
        .route("/readyz", ok())
        .route("/metrics", get(async |State(context): State<Arc<Context>>| metrics::scrape(&context)));
    tokio::spawn(axum::serve(socket, routes.with_state(context.clone())).into_future());
    for namespace in context.scope.watched.iter().chain([&context.scope.own_namespace]) {
        tokio::spawn(leave_with_namespace(context.clone(), namespace.clone()));
    }

    let lease = (LeaseManagerBuilder::new(context.scope.kube.clone(), NAME)
        .with_namespace(&context.scope.own_namespace))
    .with_identity(&context.flags.identity)
    .with_duration(LEASE_SECONDS)
    .with_grace(RENEW_BEFORE_SECONDS);
    let (mut is_leader, holding) = lease.build().await?.watch().await;
    let lead = async {
        is_leader.wait_for(|is_leader| *is_leader).await.map(drop)?;
        tracing::info!("leading");
        METRICS.leader.set(1);
        tokio::select! {
            () = reconcile_all(&context, clusters, tables, streams) => bail!("the controllers ended"),
            // Another replica may be the leader now. Exit, since that is the only sure way to stop every write in
            // flight.
            _ = async { is_leader.wait_for(|is_leader| !is_leader).await.map(drop) } => bail!("the lease was lost"),
        }
    };
    tokio::select! {
        outcome = lead => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    // Release the leader-election Lease, so that another replica need not wait for it to expire.
    drop(is_leader);
    holding.await??;
    Ok(())
}

async fn reconcile_all(
    context: &Arc<Context>,
    clusters: Controller<Cluster>,
    tables: Controller<Table>,
    streams: Controller<Stream>,
) {
    let (scope, all) = (&context.scope, watcher::Config::default);
    let clusters = clusters.owns(scope.watched::<Deployment>(), all().labels(cluster::CLUSTER_LABEL));
    let tables = tables.watches(scope.watched::<Cluster>(), all(), waiting_beside(context.tables.clone()));
    let streams = streams.watches(scope.watched::<Table>(), all(), waiting_beside(context.streams.clone()));
    tokio::join!(control(context, clusters), control(context, tables), control(context, streams));
}

/// Returns a watch mapper, which picks the resources to reconcile when a resource of kind `Other` changes. It picks
/// those in `store` that are in the same namespace and are not ready, since they may be waiting for the changed
/// resource. For example, a Table may be waiting for its EddylineCluster.
fn waiting_beside<K: Kind, Other: Resource>(store: Store<Object<K>>) -> impl Fn(Other) -> Vec<ObjectRef<Object<K>>> {
    move |changed| {
        let waiting = store
            .state()
            .into_iter()
            .filter(|object| object.namespace() == changed.namespace() && !object.status().is_ready());
        waiting.map(|object| ObjectRef::from_obj(&*object)).collect()
    }
}

async fn control<K: Reconciler>(context: &Arc<Context>, controller: Controller<Object<K>>) {
    let outcomes = controller.run(drive::<K>, |_, never, _| match *never {}, context.clone());
    outcomes
        .for_each(async |outcome| {
            if let Err(controller::Error::QueueError(error)) = outcome {
                tracing::warn!(kind = K::KIND, %error, "a watch failed");
            }
        })
        .await;
}

/// Removes all finalizers as soon as `namespace` starts terminating. A few seconds later Kubernetes empties the
/// namespace, which may delete the operator or its rights. Nothing could remove the finalizers after that.
async fn leave_with_namespace(context: Arc<Context>, namespace: String) {
    let own = watcher::Config::default().fields(&format!("metadata.name={namespace}"));
    let mut changes =
        watcher(Api::<Namespace>::all(context.scope.kube.clone()), own).default_backoff().applied_objects().boxed();
    while let Some(change) = changes.next().await {
        match change {
            Ok(changed) if changed.metadata.deletion_timestamp.is_some() => {
                context.terminating.lock().insert(namespace.clone());
                if let Err(error) = finalizer::remove_all(&context.scope).await {
                    tracing::warn!(%error, "cannot remove the finalizers");
                }
            }
            // The namespace is not being deleted. It may have been deleted earlier and created anew, so take it out of
            // `terminating`, which allows finalizers again.
            Ok(_) => _ = context.terminating.lock().remove(&namespace),
            Err(error) => tracing::warn!(namespace, %error, "cannot watch the namespace"),
        }
    }
}
