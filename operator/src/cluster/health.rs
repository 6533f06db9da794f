//! Whether a cluster can serve: its pods run, and they reach the catalog and the store.

use eddyline_api::wire::{CATALOG_IN_USE, HealthReply};
use eddyline_crds::ClusterStatus;
use eddyline_crds::cluster::ClusterSpec;
use k8s_openapi::api::core::v1::Pod;

use super::survey::Survey;
use super::{Role, pods};
use crate::reconcile::Fault;
use crate::report::Report;

/// Sets the conditions `CatalogAvailable` and `StoreAvailable`, and returns the faults of those that are false.
pub fn report(survey: &Survey<'_>, report: &mut Report<ClusterSpec>) -> Vec<Fault> {
    let replies = Vec::from_iter(survey.servers.iter().filter_map(|server| server.health.as_ref()));
    let mut check = |condition: &'static str, reason, error: fn(&HealthReply) -> &Option<String>| {
        if replies.is_empty() {
            report.set_unknown(condition, &Fault::new("NoServer", "no server answers that could tell"));
            return None;
        }
        let errors = Vec::from_iter(replies.iter().filter_map(|reply| error(reply).as_ref()));
        let describe = |cause| Fault::new(reason, format!("on {} of {} servers, {cause}", errors.len(), replies.len()));
        let fault = errors.first().map(describe);
        report.set_and_announce(condition, fault.as_ref());
        fault
    };
    let catalog = check("CatalogAvailable", "CatalogUnavailable", |reply| &reply.catalog_error);
    catalog.into_iter().chain(check("StoreAvailable", "StoreUnavailable", |reply| &reply.store_error)).collect()
}

pub fn of_pods(nodes: &[Pod], status: &ClusterStatus, are_outdated: bool) -> Option<Fault> {
    let trouble = |is_of_role: fn(Role) -> bool| {
        nodes.iter().filter(|pod| pods::role(pod).is_some_and(is_of_role)).find_map(pods::trouble)
    };
    if status.stream_servers.is_none_or(|servers| servers.ready == 0) {
        let cause =
            trouble(|role| role == Role::StreamServer).unwrap_or_else(|| "no stream server is ready yet".into());
        return Some(Fault::new(if cause.contains(CATALOG_IN_USE) { "Conflict" } else { "Waiting" }, cause));
    }
    are_outdated.then(|| {
        Fault::new("RollingOut", trouble(|_| true).unwrap_or_else(|| "pods of an earlier spec still run".into()))
    })
}
