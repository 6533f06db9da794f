//! `eddyline backup`: copies a running node or cluster to a directory or a bucket.

use std::num::NonZero;

use anyhow::Result;
use eddyline_service::{BackupOptions, Backups};
use indicatif::HumanBytes;

use super::Connection;

#[derive(clap::Args)]
pub struct Flags {
    /// A directory, or a bucket's URL such as s3://bucket/prefix. Earlier backups there are kept, and built on.
    #[arg(value_name = "DEST")]
    destination: String,
    /// Then delete all but this many backups of this cluster from DEST.
    #[arg(long, value_name = "COUNT")]
    keep: Option<NonZero<usize>>,
    /// Also read what earlier backups copied, and copy again what is damaged.
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(flags: Flags) -> Result<()> {
    let (backups, client) = (Backups::open(&flags.destination)?, &flags.connection.patient()?);
    let backup = &flags.connection.impatient()?.begin_backup().await?;
    let options = BackupOptions { verify: flags.verify, keep: flags.keep.map(NonZero::get) };
    let fetch = |name: String| async move { client.backup_object(backup, &name).await };
    let saved = async { backups.save(&client.backup_contents(backup).await?, fetch, options).await }.await;
    // If this fails, the server lets go by itself.
    drop(client.end_backup(backup).await);
    let report = saved?;
    println!(
        "Backup {} is complete. Copied {} of {} objects, {} of {}.",
        report.name,
        report.copied_objects,
        report.objects,
        HumanBytes(report.copied_bytes),
        HumanBytes(report.bytes)
    );
    Ok(())
}
