//! `eddyline restore` and `eddyline recover`, which fill a catalog without a node.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{Place, printable};

const CATALOG_CONNECTIONS: usize = 3;

#[derive(clap::Args)]
pub struct Flags {
    /// The directory or the bucket's URL that was given to `eddyline backup`.
    #[arg(value_name = "SOURCE")]
    source: String,
    /// The name of the backup to restore [default: the latest].
    #[arg(long, value_name = "NAME")]
    backup: Option<String>,
    /// Encryption keys, with which the rows of encrypted tables are verified too.
    #[arg(long, env = "EDDYLINE_KEYS", value_name = "DIR")]
    keys: Option<PathBuf>,
    /// Succeed without restoring if the store is in use already.
    #[arg(long)]
    if_empty: bool,
    /// Also write the outcome to this file.
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    place: Place,
}

pub async fn restore(flags: Flags) -> Result<()> {
    let location = flags.place.location(CATALOG_CONNECTIONS)?;
    // The operator tells the two outcomes apart by their first word.
    let outcome = if flags.if_empty && location.is_in_use().await? {
        "The store is in use already, so nothing was restored.".to_owned()
    } else {
        let (name, restored) = location.restore(&flags.source, flags.backup.as_deref(), flags.keys).await?;
        let done = format!("Restored and verified the backup {}, with {}.", printable(&name), tables(&restored.tables));
        match &restored.unread[..] {
            [] => done,
            unread => format!("{done}\nFor lack of --keys, only the checksums were verified of {}.", tables(unread)),
        }
    };
    println!("{outcome}");
    let Some(path) = flags.report else { return Ok(()) };
    std::fs::write(&path, outcome).with_context(|| format!("cannot write {}", path.display()))
}

pub async fn recover(place: Place) -> Result<()> {
    println!("Recovered the catalog, with {}.", tables(&place.location(CATALOG_CONNECTIONS)?.recover().await?));
    Ok(())
}

fn tables(names: &[String]) -> String {
    match names {
        [] => "no table".to_owned(),
        [name] => format!("the table {name}"),
        _ if names.len() <= 10 => format!("the tables {}", names.join(", ")),
        _ => format!("{} tables", names.len()),
    }
}
