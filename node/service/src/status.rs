//! The settings in force, the node's health, and the state of the cluster.

use std::time::Duration;

use eddyline_api::wire::{ClusterInfo, HealthReply, NodeInfo, SettingsReply};
use eddyline_api::{Result, Rights, SettingOverrides, Settings};
use eddyline_catalog::Server;

use crate::Service;
use crate::access::Caller;
use crate::reload::Reload;

const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

async fn fault<T>(what: &str, check: impl Future<Output = Result<T>>) -> Option<String> {
    match tokio::time::timeout(CHECK_TIMEOUT, check).await {
        Ok(outcome) => outcome.err().map(|error| error.message),
        Err(_) => Some(format!("the {what} does not answer within {CHECK_TIMEOUT:?}")),
    }
}

impl Service {
    /// Tries the catalog and the store.
    pub async fn health(&self, caller: &Caller) -> Result<HealthReply> {
        caller.check_is_admin_of_all()?;
        let catalog = fault("catalog", self.catalog.live_servers(self.membership.timeout));
        let (catalog_error, store_error) = tokio::join!(catalog, fault("store", self.storage.store.check()));
        let tokens_revision = self.tokens.as_ref().map(|tokens| tokens.get().revision.clone());
        Ok(HealthReply { catalog_error, store_error, tokens_revision })
    }

    /// The value and the source of each setting on this node, including the overrides of `table` if one is given.
    pub async fn settings(&self, caller: &Caller, table: Option<&str>) -> Result<SettingsReply> {
        caller.check(Rights::Read, table)?;
        let of_table = match table {
            Some(name) => self.tables.get(name).await?.definition.spec.settings.clone(),
            None => SettingOverrides::default(),
        };
        let file = self.settings.get();
        let source = |name: &str| match (of_table.contains(name), file.settings.contains(name)) {
            (true, _) => "table",
            (_, true) => "cluster",
            _ => "default",
        };
        Ok(SettingsReply {
            revision: file.revision.clone(),
            settings: Settings::default().with(&file.settings).with(&of_table),
            sources: Settings::NAMES.iter().map(|name| (name.to_string(), source(name).to_owned())).collect(),
            error: self.settings.error(),
        })
    }

    /// The live nodes, their load, and the compaction backlog.
    pub async fn cluster(&self, caller: &Caller) -> Result<ClusterInfo> {
        caller.check(Rights::Read, None)?;
        let describe =
            |Server { url, takes_streams, bytes_per_second, streams, query_millis_per_second, .. }| NodeInfo {
                url,
                takes_streams,
                bytes_per_second,
                streams,
                running_queries: query_millis_per_second as f64 / 1_000.0,
            };
        let nodes = self.catalog.live_servers(self.membership.timeout).await?.into_iter().map(describe).collect();
        let (backlog_bytes, age) = self.catalog.total_backlog().await?;
        Ok(ClusterInfo { nodes, backlog_bytes, backlog_age_seconds: age.as_secs() })
    }
}
