//! HTTP clients for a cluster's nodes.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::client::{Client, ClientOptions};
use eddyline_crds::Cluster;
use eddyline_crds::cluster::ClusterSpec;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;

use crate::cluster::PORT;
use crate::context::Context;
use crate::reconcile::Fault;

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);

/// A cached admin client for one cluster, as `(hash, client)`. The hash covers the URL, admin token and CA that the
/// client was built with. `connect` builds a new client when the hash changes.
pub type Connection = (u64, Client);

pub fn service_host(cluster: &Cluster) -> String {
    format!("{}.{}.svc", cluster.name_any(), cluster.namespace().unwrap_or_default())
}

pub fn url(spec: &ClusterSpec, host: &str) -> String {
    let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
    format!("{}://{host}:{PORT}", if spec.tls.is_some() { "https" } else { "http" })
}

/// A client for the cluster's Service. It is cached, and shared with the Table and Stream reconcilers.
pub fn connect(
    context: &Context,
    cluster: &Cluster,
    spec: &ClusterSpec,
    token: &str,
    ca: Option<&[u8]>,
) -> Result<Client, Fault> {
    let url = url(spec, &service_host(cluster));
    let identity = crate::apply::hash((&url, token, ca));
    if let Some((_, client)) =
        context.with_state(cluster, |memory| memory.connection.clone()).filter(|(known, _)| *known == identity)
    {
        return Ok(client);
    }
    let mut options = ClientOptions::default();
    (options.token, options.trusted_pem) = (Some(token.to_owned()), ca.map(<[u8]>::to_vec));
    options.server_name = spec.tls.as_ref().map(|_| service_host(cluster));
    // The client does not retry, so that a failure reaches the resource's status at once. The next reconciliation is
    // the retry.
    (options.retry_for, options.attempt_timeout) = (Duration::ZERO, ATTEMPT_TIMEOUT);
    let client = Client::new(&url, options)?;
    context.with_state(cluster, |memory| memory.connection = Some((identity, client.clone())));
    Ok(client)
}

/// The cluster `name` in the namespace of `neighbour`. `None` if it does not exist or is being deleted.
pub async fn find_cluster(
    context: &Context,
    neighbour: &impl kube::Resource,
    name: &str,
) -> Result<Option<Arc<Cluster>>, Fault> {
    context.clusters.wait_until_ready().await.map_err(Fault::waiting)?;
    let cluster = context.clusters.get(&ObjectRef::new(name).within(&neighbour.namespace().unwrap_or_default()));
    Ok(cluster.filter(|cluster| !cluster.is_deleted()))
}

pub async fn client(context: &Context, cluster: &Cluster) -> Result<Client, Fault> {
    if cluster.status().details.stream_servers.is_none_or(|servers| servers.ready == 0) {
        return Err(Fault::waiting(format!("the cluster {} has no ready server", cluster.name_any())));
    }
    if let Some((_, client)) = context.with_state(cluster, |memory| memory.connection.clone()) {
        return Ok(client);
    }
    // Build a client, since none is cached. That happens if the cluster is paused, or has not been reconciled since the
    // operator started.
    let spec = crate::cluster::Parsed::of(cluster).spec;
    let secrets = crate::cluster::secrets::Secrets::new(context, cluster);
    connect(context, cluster, &spec, &secrets.admin().await?.token, secrets.ca(&spec).await?.as_deref())
}
