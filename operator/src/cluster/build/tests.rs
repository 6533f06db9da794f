use clap::Parser;
use eddyline_crds::Cluster;
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};

use super::Plan;
use crate::apply::without_nulls;
use crate::cluster::Role;
use crate::cluster::secrets::Gathered;
use crate::{Arguments, Command};

/// The stream servers' Deployment, and the other objects.
fn build(spec: Value) -> (Value, Vec<Value>) {
    let cluster: Cluster =
        serde_json::from_value(json!({"metadata": {"name": "main", "uid": "1"}, "spec": spec})).unwrap();
    let Command::Run(flags) = Arguments::parse_from(["", "run", "--image", "eddyline"]).command else {
        panic!("not run")
    };
    let plan =
        Plan { cluster: &cluster, spec: &cluster.parse_spec().unwrap(), flags: &flags, secrets: &Gathered::default() };
    (without_nulls(plan.deployment(Role::StreamServer, 1)), plan.supporting_objects().unwrap())
}

fn scalable() -> Value {
    json!({"catalog": {"secretRef": {"name": "pg", "key": "url"}, "caSecretRef": {"name": "pg", "key": "ca"}},
           "store": {"url": "s3://bucket", "secretRef": {"name": "s3"}}, "tls": {"secretName": "tls"}})
}

#[test]
fn every_field_of_the_deployment_is_one_that_kubernetes_knows() {
    for spec in [json!({}), scalable()] {
        let (deployment, _) = build(spec);
        assert_eq!(json!(serde_json::from_value::<Deployment>(deployment.clone()).unwrap()), deployment);
    }
}

#[test]
fn settings_and_tokens_leave_the_pods_alone() {
    let changed = json!({"settings": {"max_execution_time": 5}, "tokens": [{"name": "a", "rights": "read"}]});
    let ((before, old_objects), (after, new_objects)) = (build(json!({})), build(changed));
    assert_eq!(before, after);
    assert_ne!(old_objects, new_objects);
}

#[test]
fn one_pod_has_a_volume_that_outlives_it_and_no_disruption_budget() {
    let last = |spec| {
        build(spec).1.pop().map(|object| (object["kind"].clone(), object["metadata"]["ownerReferences"].is_null()))
    };
    assert_eq!(last(json!({})), Some((json!("PersistentVolumeClaim"), true)));
    assert_eq!(last(scalable()), Some((json!("PodDisruptionBudget"), false)));
}

#[test]
fn the_specs_env_replaces_a_flag() {
    let given = json!({"name": "EDDYLINE_ROLE", "value": "stream-server"});
    let (deployment, _) = build(json!({"env": [given]}));
    let variables = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    assert_eq!(variables.iter().filter(|variable| variable["name"] == "EDDYLINE_ROLE").collect::<Vec<_>>(), [&given]);
}
