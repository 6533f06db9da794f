//! Applies the objects that a cluster's pods need or are reached through.

use eddyline_api::parse_bytes;
use eddyline_crds::ClusterStatus;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::ResourceExt;

use super::build::Plan;
use super::{Parsed, Role};
use crate::apply::apply as put;
use crate::context::Context;
use crate::reconcile::{Fault, Faults};

/// Returns whether pods may be built on these objects. They may not if one that they need is missing, or if any is
/// somebody else's. Also sets `plan.is_ipv6`.
pub async fn apply(
    context: &Context,
    plan: &mut Plan<'_>,
    parsed: &Parsed,
    config: &str,
    status: &ClusterStatus,
    faults: &mut Faults,
) -> bool {
    let cluster = plan.cluster;
    let has_config = faults.note(put(context, cluster, plan.config_map(config)).await).is_some();
    if parsed.has_unsound_pods() {
        return false;
    }
    let has_account = faults.note(put(context, cluster, plan.service_account()).await).is_some();
    let nodes = faults.note(put(context, cluster, plan.nodes_service()).await);
    let families = nodes.as_ref().and_then(|nodes| nodes.spec.as_ref()?.ip_families.as_ref());
    plan.is_ipv6 = families.and_then(|families| families.first()).is_some_and(|family| family == "IPv6");

    if parsed.is_valid("service") {
        faults.note(put(context, cluster, plan.service()).await);
    }
    if parsed.is_valid("queryServers") && (plan.spec.query_servers.is_some() || status.query_servers.is_some()) {
        let are_ready = status.query_servers.is_some_and(|servers| servers.desired.min(servers.ready) > 0);
        let behind = if are_ready { Role::QueryServer } else { Role::StreamServer };
        faults.note(put(context, cluster, plan.query_service(behind)).await);
    }
    if let Some(budget) = plan.disruption_budget() {
        faults.note(put(context, cluster, budget).await);
    }
    if parsed.is_valid("volume") {
        faults.note(claim_volume(context, plan).await);
    }
    has_config && has_account && nodes.is_some() && !faults.has("Conflict") && !faults.has("KubernetesError")
}

async fn claim_volume(context: &Context, plan: &Plan<'_>) -> Result<(), Fault> {
    let Some(mut claim) = plan.volume_claim() else { return Ok(()) };
    let name = claim.name_any();
    // A volume cannot shrink, so never request less than the live claim has.
    let mut live = context.scope.in_namespace_of::<PersistentVolumeClaim>(plan.cluster).get_opt(&name).await?;
    if let Some((live, wanted)) = live.as_mut().and_then(storage).zip(storage(&mut claim))
        && parse_bytes(&live.0).ok() > parse_bytes(&wanted.0).ok()
    {
        wanted.clone_from(live);
    }
    let is_unbound = live.and_then(|live| live.spec).is_some_and(|live| live.volume_name.is_none());
    match put(context, plan.cluster, claim).await {
        // The operator has no right to delete a claim.
        Err(fault) if fault.reason == "Invalid" && is_unbound => Err(Fault::invalid(format!(
            "the claim {name} cannot be changed. It never got a volume, so delete it, and a new one is made"
        ))),
        outcome => outcome.map(drop),
    }
}

fn storage(claim: &mut PersistentVolumeClaim) -> Option<&mut Quantity> {
    claim.spec.as_mut()?.resources.as_mut()?.requests.as_mut()?.get_mut("storage")
}
