//! Tests the Kubernetes objects that are built from a cluster's spec.

use clap::Parser;
use eddyline_crds::Cluster;
use serde_json::{Value, json};

use super::Plan;
use crate::cluster::Role;
use crate::{Arguments, Command};

fn with_plan<T>(spec: Value, build: impl Fn(&Plan<'_>) -> T) -> T {
    let cluster: Cluster =
        serde_json::from_value(json!({"metadata": {"name": "main", "uid": "1"}, "spec": spec})).unwrap();
    let Command::Run(flags) = Arguments::parse_from(["", "run", "--image", "eddyline"]).command else {
        panic!("not run")
    };
    let plan =
        Plan { cluster: &cluster, spec: &cluster.parse_spec().unwrap(), flags: &flags, has_ca: false, is_ipv6: false };
    build(&plan)
}

fn deployment(plan: &Plan<'_>) -> Value {
    let mut deployment = json!(plan.deployment(Role::StreamServer, 1));
    plan.complete_node(Role::StreamServer, &mut deployment["spec"]["template"]);
    deployment
}

fn scalable() -> Value {
    json!({"catalog": {"secretRef": {"name": "pg", "key": "url"}, "caSecretRef": {"name": "pg", "key": "ca"}},
           "store": {"url": "s3://bucket", "secretRef": {"name": "s3"}}, "tls": {"secretName": "tls"}})
}

#[test]
fn a_field_that_the_operator_does_not_know_reaches_kubernetes() {
    let resources = json!({"limits": {"cpu": 0.5}, "ofALaterRelease": true});
    let deployment = with_plan(json!({"resources": resources}), deployment);
    assert_eq!(deployment["spec"]["template"]["spec"]["containers"][0]["resources"], resources);
}

#[test]
fn settings_and_tokens_leave_the_pods_alone() {
    let changed = json!({"settings": {"max_execution_time": 5}, "tokens": [{"name": "a", "rights": "read"}]});
    assert_eq!(with_plan(json!({}), deployment), with_plan(changed, deployment));
}

#[test]
fn one_pod_has_a_volume_that_outlives_it_and_no_disruption_budget() {
    let objects = |spec| with_plan(spec, |plan| (plan.volume_claim(), plan.disruption_budget()));
    let (claim, budget) = objects(json!({}));
    assert_eq!((claim.unwrap().metadata.owner_references, budget), (None, None));
    let (claim, budget) = objects(scalable());
    assert!(claim.is_none() && budget.unwrap().metadata.owner_references.is_some());
}

#[test]
fn the_specs_env_replaces_a_flag() {
    let given = json!({"name": "EDDYLINE_ROLE", "value": "stream-server"});
    let deployment = with_plan(json!({"env": [given]}), deployment);
    let variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    assert_eq!(variables.iter().filter(|variable| variable["name"] == "EDDYLINE_ROLE").collect::<Vec<_>>(), [&given]);
}
