//! A cluster's scheduled backups, and the backup that it starts from.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BUCKET_URL, SecretRef};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Backup {
    /// When to back up, in cron's format, such as `0 3 * * *`. Times are in UTC.
    #[schemars(pattern(
        r"^(@(yearly|annually|monthly|weekly|daily|midnight|hourly)|[-0-9*?,/]+( +[-0-9A-Za-z*?,/]+){4})$"
    ))]
    pub schedule: String,
    /// The bucket for the backups, with an optional path prefix, such as `s3://backups/main`.
    #[schemars(regex(pattern = BUCKET_URL))]
    pub url: String,
    /// The Secret that holds the credentials for that bucket, as for `store`. If this is not set, the pods' cloud
    /// identity is used.
    pub secret_ref: Option<SecretRef>,
    /// How many backups of this cluster to keep. Older ones are deleted after each backup.
    #[serde(default = "default_keep")]
    #[schemars(range(min = 1, max = 100_000))]
    pub keep: u32,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RestoreFrom {
    /// The bucket that holds the backup, with its path prefix.
    #[schemars(regex(pattern = BUCKET_URL))]
    pub url: String,
    /// The Secret that holds the credentials for that bucket. If this is not set, the store's credentials or the pods'
    /// cloud identity are used.
    pub secret_ref: Option<SecretRef>,
    /// The name of the backup. By default, the latest.
    pub backup: Option<String>,
}

fn default_keep() -> u32 {
    7
}
