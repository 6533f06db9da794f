//! `eddyline verify`: asks a server to check a table, and prints the problems found.

use anyhow::{Result, ensure};

use super::{Connection, printable, row_count};

#[derive(clap::Args)]
pub struct Flags {
    /// The table to check. All of its rows are read.
    table: String,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(flags: Flags) -> Result<()> {
    let found = flags.connection.impatient()?.verify(&flags.table).await?;
    let [stored, removed, acknowledged] =
        [found.rows_stored, found.rows_removed, found.rows_acknowledged].map(row_count);
    println!(
        "Files: {}. Fragments: {}. {stored} stored, {removed} removed, {acknowledged} acknowledged.",
        found.files, found.fragments
    );
    for path in &found.torn_entries {
        println!("A crash left a write unfinished. Its rows are not in the table, but in {}.", printable(path));
    }
    found.problems.iter().for_each(|problem| println!("{}", printable(problem)));
    ensure!(found.problems.is_empty(), "the table {} is not intact", flags.table);
    println!("The table is intact.");
    Ok(())
}
