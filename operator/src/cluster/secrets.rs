//! Reads a cluster's Secrets, and generates a Secret for each missing token. A generated Secret has no owner reference,
//! so it survives the cluster's deletion, just as the cluster's data does.

use eddyline_api::{Rights, Token};
use eddyline_crds::Cluster;
use eddyline_crds::cluster::{self, ClusterSpec};
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use uuid::Uuid;

use super::build::labels;
use crate::context::Context;
use crate::reconcile::Fault;

const TOKEN_KEY: &str = "token";

#[derive(Default)]
pub struct Gathered {
    pub admin_token: String,
    pub tokens: Vec<Token>,
    /// Why one of the spec's tokens is missing from `tokens`, or `None` if all are there. The other tokens still work.
    pub unusable_token: Option<String>,
    pub ca: Option<Vec<u8>>,
    /// The resource version of the Secret that holds the encryption keys.
    pub keys_version: Option<String>,
}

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

    pub async fn gather(&self, spec: &ClusterSpec) -> Result<Gathered, Fault> {
        let admin_token = self.admin_token().await?;
        let admin = Token { name: "admin".into(), token: admin_token.clone(), rights: Rights::Admin, tables: None };
        admin.validate()?;
        let (mut tokens, mut unusable_token) = (vec![admin], None);
        for token in &spec.tokens {
            match self.token(token).await {
                Ok(token) if tokens.iter().all(|other| other.token != token.token) => tokens.push(token),
                Ok(_) => unusable_token = Some(format!("the token {} has the same value as another", token.name)),
                Err(fault) if fault.reason == "KubernetesError" => return Err(fault),
                Err(fault) => unusable_token = Some(format!("the token {}: {}", token.name, fault.message)),
            }
        }
        let keys_version = self
            .api
            .get_metadata_opt(&keys_secret(&self.cluster, spec))
            .await?
            .and_then(|keys| keys.resource_version());
        Ok(Gathered { admin_token, tokens, unusable_token, ca: self.ca(spec).await?, keys_version })
    }

    pub async fn admin_token(&self) -> Result<String, Fault> {
        self.generated(format!("{}-admin", self.cluster)).await
    }

    pub async fn ca(&self, spec: &ClusterSpec) -> Result<Option<Vec<u8>>, Fault> {
        let Some(tls) = &spec.tls else { return Ok(None) };
        let ca = self.existing(&tls.secret_name).await?.data.and_then(|mut entries| entries.remove("ca.crt"));
        Ok(ca.map(|ca| ca.0).filter(|ca| !ca.is_empty()))
    }

    async fn token(&self, spec: &cluster::Token) -> Result<Token, Fault> {
        let token = match &spec.secret_ref {
            Some(secret) => entry(&self.existing(&secret.name).await?, &secret.key)?,
            None => self.generated(format!("{}-token-{}", self.cluster, spec.name)).await?,
        };
        let token = Token { name: spec.name.clone(), token, rights: spec.rights, tables: spec.tables.clone() };
        token.validate()?;
        Ok(token)
    }

    async fn existing(&self, name: &str) -> Result<Secret, Fault> {
        self.api.get_opt(name).await?.ok_or_else(|| Fault::waiting(format!("there is no Secret {name}")))
    }

    async fn generated(&self, name: String) -> Result<String, Fault> {
        if let Some(secret) = self.api.get_opt(&name).await? {
            return entry(&secret, TOKEN_KEY);
        }
        let token = format!("{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
        let metadata =
            ObjectMeta { name: Some(name), labels: Some(labels(&self.cluster, "token")), ..ObjectMeta::default() };
        let secret = Secret { metadata, string_data: Some([(TOKEN_KEY.into(), token)].into()), ..Secret::default() };
        entry(&self.api.create(&PostParams::default(), &secret).await?, TOKEN_KEY)
    }
}

fn entry(secret: &Secret, key: &str) -> Result<String, Fault> {
    let value = secret.data.as_ref().and_then(|entries| str::from_utf8(&entries.get(key)?.0).ok());
    value
        .map(|value| value.trim().to_owned())
        .ok_or_else(|| Fault::waiting(format!("the Secret {} has no text under the key {key}", secret.name_any())))
}
