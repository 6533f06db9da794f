//! Helm hooks: the commands that the chart runs before an upgrade and before an uninstall.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams};
use kube::core::Selector;
use serde_json::json;

use crate::context::Scope;
use crate::finalizer;

/// The name under which the hooks write to Kubernetes objects (their *field manager*). The hooks use Helm's name,
/// because Helm's next install or upgrade would report a conflict on any field that was written under another name.
const HELM: &str = "helm";
const STOP_TIMEOUT: Duration = Duration::from_secs(60);

/// Creates or upgrades the CRDs. Helm itself installs a chart's `crds` folder only once, and never upgrades it.
pub async fn install_crds(scope: &Scope) -> Result<()> {
    let api: Api<CustomResourceDefinition> = Api::all(scope.kube.clone());
    for definition in eddyline_crds::definitions() {
        let name = definition["metadata"]["name"].as_str().context("a definition has no name")?;
        api.patch(name, &PatchParams::apply(HELM).force(), &Patch::Apply(&definition)).await?;
        tracing::info!(name, "applied a definition");
    }
    Ok(())
}

/// Stops the operator, and then removes its finalizers. The order matters, because a running operator would add them
/// back.
pub async fn uninstall(scope: &Scope, deployment: &str) -> Result<()> {
    let deployments: Api<Deployment> = Api::namespaced(scope.kube.clone(), &scope.own_namespace);
    if let Some(live) = deployments.get_opt(deployment).await? {
        let parameters = PatchParams { field_manager: Some(HELM.into()), ..PatchParams::default() };
        deployments.patch(deployment, &parameters, &Patch::Merge(json!({"spec": {"replicas": 0}}))).await?;
        let selector = Selector::try_from(live.spec.context("the Deployment has no spec")?.selector)?;
        let (pods, own) = (
            Api::<Pod>::namespaced(scope.kube.clone(), &scope.own_namespace),
            ListParams::default().labels_from(&selector).fields("status.phase!=Failed,status.phase!=Succeeded"),
        );
        let stopped = async {
            while !pods.list_metadata(&own).await?.items.is_empty() {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            kube::Result::<()>::Ok(())
        };
        tokio::time::timeout(STOP_TIMEOUT, stopped).await.context("the operator's pods do not stop")??;
    }
    Ok(finalizer::remove_all(scope).await?)
}
