//! The requests of `eddyline backup`.

use bytes::Bytes;
use reqwest::Method;

use super::{Client, send, transport_error};
use crate::Result;
use crate::wire::BackupInfo;

/// The longest that one object or the catalog may take to arrive.
const DOWNLOAD_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(300);

impl Client {
    pub async fn begin_backup(&self) -> Result<BackupInfo> {
        self.call(Method::POST, "backups", None::<&()>).await
    }

    /// The catalog, in the encoding that backups use.
    pub async fn backup_contents(&self, backup: &BackupInfo) -> Result<Bytes> {
        self.download(&format!("backups/{}/contents", backup.id)).await
    }

    pub async fn backup_object(&self, backup: &BackupInfo, name: &str) -> Result<Bytes> {
        self.download(&format!("backups/{}/objects/{name}", backup.id)).await
    }

    pub async fn end_backup(&self, backup: &BackupInfo) -> Result<()> {
        self.delete_once(&format!("backups/{}", backup.id)).await
    }

    async fn download(&self, path: &str) -> Result<Bytes> {
        let request = || self.request(&self.url, Method::GET, path).timeout(DOWNLOAD_TIMEOUT);
        self.retry(|| async { send(request()).await?.bytes().await.map_err(transport_error) }).await
    }
}
