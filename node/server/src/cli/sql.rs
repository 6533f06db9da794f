//! `eddyline sql`: runs one query, or an interactive prompt.

use std::io::{self, IsTerminal, Read, Write};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use comfy_table::{CellAlignment, Table};
use eddyline_api::client::Client;
use eddyline_api::wire::{Format, QueryReply};
use futures::TryStreamExt;
use indicatif::HumanBytes;
use rustyline::error::ReadlineError;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio_util::io::StreamReader;

use super::{Connection, printable, row_count};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Table,
    Csv,
    Json,
    Ndjson,
    Parquet,
}

#[derive(clap::Args)]
pub struct Flags {
    /// The SQL to run. If omitted, it is read from standard input, with an interactive prompt on a terminal.
    #[arg(allow_hyphen_values = true)]
    query: Option<String>,
    /// How to print the result.
    #[arg(long, default_value = "table")]
    format: Output,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(flags: Flags) -> Result<()> {
    let client = flags.connection.impatient()?;
    ensure!(flags.format != Output::Parquet || !io::stdout().is_terminal(), "redirect Parquet to a file");
    match flags.query {
        Some(query) => print(&client, &query, flags.format).await,
        None if io::stdin().is_terminal() => prompt(&client, flags.format).await,
        None => {
            let mut sql = Vec::new();
            io::stdin().read_to_end(&mut sql)?;
            print(&client, &eddyline_api::decode_text(&sql)?, flags.format).await
        }
    }
}

async fn prompt(client: &Client, output: Output) -> Result<()> {
    eprintln!("End a query with ';'. SHOW TABLES lists the tables, and Ctrl-D leaves.");
    let (mut editor, mut query) = (rustyline::DefaultEditor::new()?, String::new());
    loop {
        match tokio::task::block_in_place(|| {
            editor.readline(if query.is_empty() { "eddyline> " } else { "       -> " })
        }) {
            Ok(line) if query.is_empty() && ["exit", "quit", "\\q"].contains(&line.trim().trim_end_matches(';')) => {
                return Ok(());
            }
            Ok(line) if query.is_empty() && line.trim().is_empty() => {}
            Ok(line) => query = query + &line + "\n",
            Err(ReadlineError::Interrupted) => query.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        if query.trim_end().ends_with(';') {
            editor.add_history_entry(query.trim_end())?;
            tokio::select! {
                outcome = print(client, &query, output) => {
                    outcome.unwrap_or_else(|error| eprintln!("error: {}", printable(&format!("{error:#}"))));
                }
                _ = tokio::signal::ctrl_c() => eprintln!("cancelled"),
            }
            query.clear();
        }
    }
}

async fn print(client: &Client, query: &str, output: Output) -> Result<()> {
    let format = match output {
        Output::Table => {
            let reply = client.query(query).await?;
            writeln!(io::stdout(), "{}", table(&reply))?;
            eprintln!(
                "{} in {:.1} ms, {} read",
                row_count(reply.rows.len() as u64),
                reply.stats.elapsed_ms,
                HumanBytes(reply.stats.bytes_read)
            );
            return Ok(());
        }
        Output::Csv => Format::Csv,
        Output::Json => Format::Json,
        Output::Ndjson => Format::Ndjson,
        Output::Parquet => Format::Parquet,
    };
    let body = client.query_as(&query.into(), format).await?.bytes_stream();
    let incomplete = |error| io::Error::other(format!("the result is incomplete; the server's log says why: {error}"));
    let (mut body, mut out) = (StreamReader::new(body.map_err(incomplete)), tokio::io::stdout());
    if io::stdout().is_terminal() {
        let mut lines = body.lines();
        while let Some(line) = lines.next_line().await? {
            out.write_all((printable(&line) + "\n").as_bytes()).await?;
        }
    } else {
        let copied = tokio::io::copy_buf(&mut body, &mut out).await;
        out.flush().await?;
        copied?;
    }
    Ok(out.flush().await?)
}

pub fn table(reply: &QueryReply) -> Table {
    let mut table = Table::new();
    table.load_preset(comfy_table::presets::UTF8_FULL_CONDENSED);
    table.set_header(reply.columns.iter().map(|column| printable(&column.name)));
    for row in &reply.rows {
        table.add_row(row.values().map(|value| match value {
            Value::Null => "NULL".to_owned(),
            Value::String(text) => printable(text),
            other => printable(&other.to_string()),
        }));
    }
    for (shown, column) in table.column_iter_mut().zip(&reply.columns) {
        if ["int", "uint", "float", "decimal"].iter().any(|number| column.column_type.starts_with(number)) {
            shown.set_cell_alignment(CellAlignment::Right);
        }
    }
    table
}
