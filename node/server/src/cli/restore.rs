//! `eddyline restore` and `eddyline recover`, which fill a catalog without a node.

use std::path::PathBuf;

use anyhow::Result;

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
    #[command(flatten)]
    place: Place,
}

pub async fn restore(flags: Flags) -> Result<()> {
    let location = flags.place.location(CATALOG_CONNECTIONS)?;
    let (name, restored) = location.restore(&flags.source, flags.backup.as_deref(), flags.keys).await?;
    println!("Restored and verified the backup {}, with {}.", printable(&name), tables(&restored.tables));
    if !restored.unread.is_empty() {
        println!("For lack of --keys, only the checksums were verified of {}.", tables(&restored.unread));
    }
    Ok(())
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
