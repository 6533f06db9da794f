//! `eddyline demo`: starts a temporary node, streams rows in, and compares an eager with a lazy Top-N query. With
//! `--serve`, it streams [`sample_logs`] for the console instead.

mod sample_logs;

use std::io::Write;

use anyhow::{Result, ensure};
use eddyline_api::client::{Client, ClientOptions, Rows};
use eddyline_api::wire::{Format, StreamSpec};
use eddyline_api::{ColumnSpec, ColumnType, TableSpec};
use indicatif::{HumanBytes, HumanCount};
use tokio::signal::unix::{SignalKind, signal};

use super::{serve, sql};

const ROWS_PER_APPEND: u64 = 5_000;
const WORDS: [&str; 12] =
    ["cart", "timeout", "retry", "cache", "miss", "upstream", "checkout", "token", "shard", "slow", "queue", "ok"];
const QUERY: &str =
    "SELECT id, millis, path, left(payload, 40) AS payload FROM requests ORDER BY millis DESC, id LIMIT 3";

#[derive(clap::Args)]
pub struct Flags {
    /// How many rows to stream in.
    #[arg(long, default_value_t = 100_000)]
    rows: u64,
    /// Stream sample logs, and serve the console until interrupted.
    #[arg(long)]
    serve: bool,
}

pub async fn run(flags: Flags) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let node = serve::Flags::isolated(directory.path())?.start().await?;
    let url = &node.service.config().url;
    let outcome = if flags.serve { serve_console(url, flags.rows).await } else { show(url, flags.rows).await };
    node.stop().await;
    outcome
}

async fn serve_console(url: &str, rows: u64) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let streaming = async {
        let mut shipper = sample_logs::Shipper::new(url)?;
        writeln!(std::io::stdout(), "Sending {} sample logs from the last hour.", HumanCount(rows))?;
        shipper.send_past_hour(rows).await?;
        writeln!(
            std::io::stdout(),
            "The console is at {url}/\nMore logs keep coming. Ctrl-C stops, and deletes them."
        )?;
        shipper.send_for_ever().await
    };
    tokio::select! {
        outcome = streaming => outcome,
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn show(url: &str, rows: u64) -> Result<()> {
    let (client, mut out) = (Client::new(url, ClientOptions::default())?, std::io::stdout());
    writeln!(out, "Streaming {} rows, exactly once, into a server at {url}", HumanCount(rows))?;
    stream_rows(&client, rows).await?;
    let status = client.optimize("requests").await?.status;
    writeln!(out, "They are now {} of Parquet.\n\n{QUERY}", HumanBytes(status.ros_bytes))?;

    let eager =
        client.query(format!("{QUERY} SETTINGS query_plan_optimize_lazy_materialization = false").as_str()).await?;
    let lazy = client.query(QUERY).await?;
    ensure!(lazy.rows == eager.rows, "the lazy and the eager query disagree");
    writeln!(out, "{}", sql::table(&lazy))?;
    for (name, stats) in [("eager", eager.stats), ("lazy", lazy.stats)] {
        writeln!(
            out,
            "{name:>5}: {:>11} read, {:>7.1} ms",
            HumanBytes(stats.bytes_read).to_string(),
            stats.elapsed_ms
        )?;
    }
    let plan = client.query(format!("EXPLAIN {QUERY}").as_str()).await?;
    let decision = plan.rows.last().and_then(|line| line["explain"].as_str());
    Ok(writeln!(out, "\nEXPLAIN says: {}", decision.unwrap_or_default())?)
}

async fn stream_rows(client: &Client, rows: u64) -> Result<()> {
    let columns = [
        ("id", ColumnType::Int64),
        ("millis", ColumnType::Int32),
        ("path", ColumnType::String),
        ("payload", ColumnType::String),
    ];
    client
        .put_table(
            "requests",
            &TableSpec::new(columns.map(|(name, column_type)| ColumnSpec::new(name, column_type)).into()),
        )
        .await?;
    client.put_stream("requests", "demo", StreamSpec::default()).await?;
    let (mut writer, mut random) = (client.writer("requests", "demo").await?, fastrand::Rng::with_seed(1));
    for start in (0..rows).step_by(ROWS_PER_APPEND as usize) {
        let (count, mut body) = (ROWS_PER_APPEND.min(rows - start), b"id,millis,path,payload\n".to_vec());
        for id in start..start + count {
            write!(
                body,
                "{id},{:.0},/{}/{},",
                5.0 / (random.f64() + 1e-5),
                WORDS[random.usize(..WORDS.len())],
                random.u16(..)
            )?;
            (0..12).try_for_each(|_| write!(body, "{}={:x} ", WORDS[random.usize(..WORDS.len())], random.u32(..)))?;
            body.push(b'\n');
        }
        writer.append(Rows { format: Format::Csv, body: body.into(), count }, None).await?;
    }
    writer.wait().await?;
    Ok(())
}
