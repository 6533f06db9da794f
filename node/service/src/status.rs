//! The settings in force, and the state of the cluster.

use eddyline_api::wire::{ClusterInfo, NodeInfo, SettingsReply};
use eddyline_api::{Result, Rights, SettingOverrides, Settings};
use eddyline_catalog::Server;

use crate::Service;
use crate::access::Caller;
use crate::reload::Reload;

impl Service {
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
        let describe = |Server { url, takes_streams, bytes_per_second, streams, .. }| NodeInfo {
            url,
            takes_streams,
            bytes_per_second,
            streams,
        };
        let nodes = self.catalog.live_servers(self.membership.timeout).await?.into_iter().map(describe).collect();
        let (backlog_bytes, age) = self.catalog.total_backlog().await?;
        Ok(ClusterInfo { nodes, backlog_bytes, backlog_age_seconds: age.as_secs() })
    }
}
