//! Reads a cluster's Secrets, and generates a Secret for each missing token. A generated Secret has no owner reference,
//! so it survives the cluster's deletion, just as the cluster's data does.

use eddyline_api::{Rights, Token};
use eddyline_crds::Cluster;
use eddyline_crds::cluster::{self, ClusterSpec};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use uuid::Uuid;

use super::CLUSTER_LABEL;
use super::build::{INSTANCE_LABEL, outliving};
use crate::context::Context;
use crate::reconcile::Fault;
use crate::run::NAME;

const TOKEN_KEY: &str = "token";

pub struct Secrets {
    api: Api<Secret>,
    cluster: String,
}

pub fn keys_secret(cluster: &str, spec: &ClusterSpec) -> String {
    spec.encryption.secret_ref.as_ref().map_or_else(|| format!("{cluster}-keys"), |secret| secret.name.clone())
}

impl Secrets {
    pub fn new(context: &Context, cluster: &Cluster) -> Self {
        Self { api: context.scope.in_namespace_of(cluster), cluster: cluster.name_any() }
    }

    /// The resource version of the Secret that holds the encryption keys.
    pub async fn keys_version(&self, spec: &ClusterSpec) -> Result<Option<String>, Fault> {
        Ok(self.api.get_metadata_opt(&keys_secret(&self.cluster, spec)).await?.and_then(|keys| keys.resource_version()))
    }

    pub async fn admin(&self) -> Result<Token, Fault> {
        let token = self.generated(format!("{}-admin", self.cluster)).await?;
        let admin = Token { name: "admin".into(), token, rights: Rights::Admin, tables: None };
        admin.validate()?;
        Ok(admin)
    }

    pub async fn ca(&self, spec: &ClusterSpec) -> Result<Option<Vec<u8>>, Fault> {
        let Some(tls) = &spec.tls else { return Ok(None) };
        let ca = self.existing(&tls.secret_name).await?.data.and_then(|mut entries| entries.remove("ca.crt"));
        Ok(ca.map(|ca| ca.0).filter(|ca| !ca.is_empty()))
    }

    pub async fn token(&self, spec: &cluster::Token) -> Result<Token, Fault> {
        let token = match &spec.secret_ref {
            Some(secret) => entry(&self.existing(&secret.name).await?, &secret.key)?,
            None => self.generated(self.generated_name(&spec.name)).await?,
        };
        let token = Token { name: spec.name.clone(), token, rights: spec.rights, tables: spec.tables.clone() };
        token.validate()?;
        Ok(token)
    }

    /// Gives the generated Secret of a revoked token a new value, so that the old one does not come back with the name.
    /// The operator has no right to delete it.
    pub async fn renew(&self, revoked: &Token) -> Result<(), Fault> {
        let name = self.generated_name(&revoked.name);
        let secret = self.api.get_opt(&name).await?.filter(|it| it.labels().get(CLUSTER_LABEL) == Some(&self.cluster));
        if secret.is_some_and(|secret| entry(&secret, TOKEN_KEY).is_ok_and(|value| value == revoked.token)) {
            let patch = json!({"stringData": {TOKEN_KEY: random_token()}});
            self.api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    }

    fn generated_name(&self, token: &str) -> String {
        format!("{}-token-{token}", self.cluster)
    }

    async fn existing(&self, name: &str) -> Result<Secret, Fault> {
        self.api.get_opt(name).await?.ok_or_else(|| Fault::waiting(format!("there is no Secret {name}")))
    }

    async fn generated(&self, name: String) -> Result<String, Fault> {
        let metadata = outliving(&self.cluster, name.clone(), "token");
        if let Some(secret) = self.api.get_opt(&name).await? {
            // Earlier releases gave a generated Secret the label by which Argo CD prunes.
            let labels = secret.labels();
            if labels.contains_key(INSTANCE_LABEL) && labels.values().any(|value| value == NAME) {
                let patch =
                    json!({"metadata": {"labels": {INSTANCE_LABEL: null}, "annotations": metadata.annotations}});
                self.api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
            }
            return entry(&secret, TOKEN_KEY);
        }
        let secret =
            Secret { metadata, string_data: Some([(TOKEN_KEY.into(), random_token())].into()), ..Secret::default() };
        entry(&self.api.create(&PostParams::default(), &secret).await?, TOKEN_KEY)
    }
}

fn random_token() -> String {
    format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple())
}

fn entry(secret: &Secret, key: &str) -> Result<String, Fault> {
    let value = secret.data.as_ref().and_then(|entries| str::from_utf8(&entries.get(key)?.0).ok());
    value
        .map(|value| value.trim().to_owned())
        .ok_or_else(|| Fault::waiting(format!("the Secret {} has no text under the key {key}", secret.name_any())))
}
