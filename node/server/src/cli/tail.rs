//! `eddyline tail`: prints a table's rows as they become visible.

use std::io::Write;

use anyhow::{Result, bail};
use eddyline_api::wire::ErrorReply;

use super::Connection;

#[derive(clap::Args)]
pub struct Flags {
    table: String,
    /// A condition in SQL that the rows must meet.
    #[arg(long, value_name = "SQL")]
    filter: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(flags: Flags) -> Result<()> {
    let mut response = flags.connection.impatient()?.tail(&flags.table, flags.filter.as_deref()).await?;
    eprintln!("Following {}.", flags.table);
    // An empty line comes between the rows and the error that ends them.
    let (mut unprinted, mut out) = (Vec::new(), std::io::stdout());
    while let Ok(Some(chunk)) = response.chunk().await {
        unprinted.extend_from_slice(&chunk);
        let rows = unprinted.split_inclusive(|byte| *byte == b'\n').take_while(|line| line.ends_with(b"}\n"));
        let length: usize = rows.map(<[u8]>::len).sum();
        out.write_all(unprinted.drain(..length).as_slice())?;
    }
    match serde_json::from_slice::<ErrorReply>(&unprinted) {
        Ok(reply) => Err(reply.error.into()),
        Err(_) => bail!("the connection broke, so later rows are missing"),
    }
}
