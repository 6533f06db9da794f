//! Tells a cluster which of its tables belong to Table resources, so that it refuses DDL on them.

use std::sync::Arc;

use eddyline_api::check_table_name;
use eddyline_api::client::Client;
use eddyline_api::wire::Managers;
use eddyline_crds::Cluster;
use kube::ResourceExt;

use crate::context::Context;
use crate::reconcile::Fault;
use crate::table;

/// The list that a cluster got last. It is locked while a list is made and sent, so that none overtakes a newer one.
pub type Sent = Arc<tokio::sync::Mutex<Option<Managers>>>;

/// Sends the list, unless the cluster got the same one last.
pub async fn update(context: &Context, cluster: &Cluster, client: &Client) -> Result<(), Fault> {
    // A list made before all Tables are known would free some.
    context.tables.wait_until_ready().await.map_err(Fault::waiting)?;
    let sent = context.with_state(cluster, |memory| memory.managers.clone());
    let mut sent = sent.lock().await;
    let tables = context.tables.state();
    let owners = table::owners(cluster, tables.iter().map(|table| &**table));
    let described = owners.into_iter().filter(|(name, _)| check_table_name(name).is_ok()).map(|(name, owner)| {
        (name, format!("the Table resource {}/{}", owner.namespace().unwrap_or_default(), owner.name_any()))
    });
    let managers = Managers { tables: described.collect() };
    if sent.take().as_ref() != Some(&managers) {
        client.put_managers(&managers).await?;
    }
    *sent = Some(managers);
    Ok(())
}

/// Sends the list even if it is unchanged, since the cluster's catalog may have been replaced or restored.
pub async fn refresh(context: &Context, cluster: &Cluster, client: &Client) -> Result<(), Fault> {
    context.with_state(cluster, |memory| memory.managers.clone()).lock().await.take();
    update(context, cluster, client).await
}
