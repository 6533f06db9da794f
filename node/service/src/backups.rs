//! The server's part in a backup. The client asks for the catalog and then for each object, from any server, and writes
//! the backup itself.

use bytes::Bytes;
use eddyline_api::Result;
use eddyline_api::wire::BackupInfo;
use eddyline_catalog::record;

use crate::Service;
use crate::access::Caller;

impl Service {
    /// Keeps every object from being collected until the backup ends or falls silent.
    pub async fn begin_backup(&self, caller: &Caller) -> Result<BackupInfo> {
        caller.check_is_admin_of_all()?;
        Ok(BackupInfo { id: self.catalog.begin_backup().await? })
    }

    /// The catalog, with all that was acknowledged before the call.
    pub async fn backup_contents(&self, caller: &Caller, id: &str) -> Result<Bytes> {
        caller.check_is_admin_of_all()?;
        // The catalog learns of a log's last entries late, unless the log is sealed.
        self.streams.seal_where(|_| true).await?;
        self.catalog.renew_backup(id).await?;
        Ok(record::encode(&self.catalog.contents().await?)?.into())
    }

    pub async fn backup_object(&self, caller: &Caller, id: &str, name: &str) -> Result<Bytes> {
        caller.check_is_admin_of_all()?;
        self.catalog.renew_backup(id).await?;
        self.storage.store.export(name).await
    }

    /// Safe to repeat.
    pub async fn end_backup(&self, caller: &Caller, id: &str) -> Result<()> {
        caller.check_is_admin_of_all()?;
        self.catalog.end_backup(id).await
    }
}
