//! The Table reconciler: creates, adopts and evolves a table, and drops it only under `deletionPolicy: Delete`.

use std::collections::BTreeMap;
use std::time::Duration;

use eddyline_api::manifest::{TableDeletionPolicy, TableResourceSpec, default_table_name};
use eddyline_api::{ErrorCode, fold_case};
use eddyline_crds::{Cluster, Table, TableStatus};
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::events::EventType;

use crate::context::Context;
use crate::reconcile::{Fault, Reconciler};
use crate::report::{Report, VOLATILE_STATUS_INTERVAL};
use crate::{finalizer, managers, nodes};

impl Reconciler for TableResourceSpec {
    async fn reconcile(table: &Table, context: &Context, report: &mut Report<Self>) -> Result<(), Fault> {
        if table.is_deleted() {
            return finish_deletion(table, context).await;
        }
        let cluster = nodes::find_cluster(context, table, cluster_name(table)).await?;
        finalizer::set(&context.scope, table, drops_table(table) && cluster.is_some() && !context.is_leaving()).await?;

        let spec = table.parse_spec()?;
        let name = spec.table_name(&table.name_any())?;
        spec.table.validate()?;
        let tables = context.tables.state();
        if let Some(owner) =
            owner(table, tables.iter().map(|table| &**table)).filter(|owner| owner.uid() != table.uid())
        {
            report.details = TableStatus::default();
            return Err(Fault::new("Conflict", format!("the Table {} owns the table {name}", owner.name_any())));
        }
        let cluster = cluster.ok_or_else(|| Fault::waiting(format!("there is no EddylineCluster {}", spec.cluster)))?;
        let client = nodes::client(context, &cluster).await?;
        managers::update(context, &cluster, &client).await?;

        // Skip the PUT only if the table already has this spec and the resource is `Ready`. If the resource is not
        // `Ready`, an earlier PUT may have stored the spec and then failed at a later step, so the PUT must be
        // repeated.
        let info = match client.table(&name).await {
            Ok(info) if table.status().is_ready() && info.spec == serde_json::json!(spec.table.settled()) => info,
            Err(error) if error.code != ErrorCode::TableNotFound => return Err(error.into()),
            _ => client.put_table(&name, &spec.table).await?,
        };
        report.details = TableStatus {
            table: Some(info.name),
            schema_version: Some(info.status.schema_version),
            rows: Some(info.status.rows),
            wos_bytes: Some(info.status.wos_bytes),
            ros_bytes: Some(info.status.ros_bytes),
            ros_files: Some(info.status.ros_files),
        };
        Ok(())
    }

    fn interval(_: &Context) -> Duration {
        VOLATILE_STATUS_INTERVAL
    }

    fn without_volatile_fields(details: TableStatus) -> TableStatus {
        TableStatus { table: details.table, schema_version: details.schema_version, ..TableStatus::default() }
    }
}

// `cluster_name`, `drops_table` and `claim` read single fields of the raw spec, so they work even if the spec as a
// whole does not parse.

pub fn cluster_name(table: &Table) -> &str {
    table.spec["cluster"].as_str().unwrap_or_default()
}

fn drops_table(table: &Table) -> bool {
    table.spec["deletionPolicy"] == serde_json::json!(TableDeletionPolicy::Delete)
}

fn claim(table: &Table) -> (Option<String>, &str, String) {
    let name = table.spec["name"].as_str().map_or_else(|| default_table_name(&table.name_any()), str::to_owned);
    (table.namespace(), cluster_name(table), fold_case(&name))
}

/// Returns the Table resource that owns the Eddyline table which `table` names. Several resources in `all` may name
/// that table. The owner is the resource whose status already records the table, or else the oldest resource. Resources
/// that are being deleted do not count.
fn owner<'a>(table: &Table, all: impl Iterator<Item = &'a Table>) -> Option<&'a Table> {
    let rivals = all.filter(|other| !other.is_deleted() && claim(other) == claim(table));
    rivals.min_by_key(|other| precedence(other))
}

/// The [`owner`] of each table of `cluster` that has one, by the table's name in lower case.
pub fn owners<'a>(cluster: &Cluster, all: impl Iterator<Item = &'a Table>) -> BTreeMap<String, &'a Table> {
    let is_ours = |table: &Table| table.namespace() == cluster.namespace() && cluster_name(table) == cluster.name_any();
    let mut claimants = Vec::from_iter(all.filter(|table| !table.is_deleted() && is_ours(table)));
    claimants.sort_by_cached_key(|table| precedence(table));
    let mut owners = BTreeMap::new();
    for table in claimants {
        owners.entry(claim(table).2).or_insert(table);
    }
    owners
}

fn precedence(table: &Table) -> impl Ord + use<> {
    (table.status().details.table.is_none(), table.creation_timestamp(), table.name_any())
}

async fn finish_deletion(table: &Table, context: &Context) -> Result<(), Fault> {
    let owned = table.status().details.table.filter(|_| finalizer::is_set(table) && drops_table(table));
    if let Some(name) = owned {
        // List the Tables from the API server, not from the cache. A stale cache could miss another Table resource that
        // names the same table, or could still show a resource that has been deleted.
        let tables = context.scope.in_namespace_of::<Table>(table).list(&ListParams::default()).await?;
        if !tables.iter().any(|other| other.uid() == table.uid() && finalizer::is_set(other)) {
            return Ok(());
        }
        let (reason, note) =
            match (owner(table, tables.iter()), nodes::find_cluster(context, table, cluster_name(table)).await?) {
                (Some(other), _) => {
                    ("Retained", format!("the table {name} is kept, since the Table {} claims it", other.name_any()))
                }
                (None, None) => ("Retained", format!("the table {name} is kept, since its cluster is gone")),
                (None, Some(cluster)) => match nodes::client(context, &cluster).await?.drop_table(&name).await {
                    Err(error) if error.code != ErrorCode::TableNotFound => return Err(error.into()),
                    _ => ("Dropped", format!("the table {name} is dropped")),
                },
            };
        context.publish_event(table, EventType::Normal, reason, &note).await;
    }
    Ok(finalizer::set(&context.scope, table, false).await?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn table(name: &str, second: u8, spec: Value, status: Value) -> Table {
        let metadata = json!({"name": name, "creationTimestamp": format!("2026-01-01T00:00:0{second}Z")});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
    }

    #[test]
    fn a_table_stays_with_its_owner_and_otherwise_goes_to_the_oldest_claim() {
        let elsewhere = table("elsewhere", 0, json!({"cluster": "other", "name": "app_logs"}), Value::Null);
        let older = table("app-logs", 1, json!({"cluster": "main"}), Value::Null);
        let newer = |status| table("a", 2, json!({"cluster": "main", "name": "App_Logs"}), status);
        let owner_among = |all: [&Table; 3]| owner(&older, all.into_iter()).unwrap().name_any();
        assert_eq!(owner_among([&elsewhere, &newer(Value::Null), &older]), "app-logs");
        let mut holder = newer(json!({"table": "App_Logs"}));
        assert_eq!(owner_among([&elsewhere, &holder, &older]), "a");
        holder.metadata.deletion_timestamp = holder.creation_timestamp();
        assert_eq!(owner_among([&elsewhere, &holder, &older]), "app-logs");
    }
}
