//! `eddyline load`: loads files into a table, exactly once.
//!
//! A load writes to a stream named `load-{digest of the files}`, or `load-{--id}`. Running the command again thus finds
//! the same stream, and resumes at its end. The stream has the type `pending`, so its rows become visible together when
//! the load commits it. With `--no-atomic`, rows are visible as they arrive.
//!
//! [`input`] decodes the files into Arrow appends. [`overlap`] refuses files that would repeat an earlier load's rows.

mod input;
mod overlap;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use eddyline_api::client::Client;
use eddyline_api::wire::{StreamInfo, StreamSpec, StreamState, StreamType};
use eddyline_api::{Error, ErrorCode, Period, TableSpec, check_stream_name};
use eddyline_formats::decode::ReadOptions;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::task::{block_in_place, spawn_blocking};

use super::{Connection, printable, row_count};
use input::{Files, digest};
use overlap::fingerprint_of;

/// The `ttl` of a load's pending stream. If an interrupted load is not resumed within this time, the stream expires and
/// its uncommitted rows are discarded.
const ABANDONED_AFTER: Period = Period::from_millis(7 * 24 * 3_600_000);

#[derive(clap::Args)]
pub struct Flags {
    /// The table to load into.
    table: String,
    /// The files to load, or - for standard input. They may be compressed with gzip, zstd or framed snappy.
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// If the table does not exist, create it with columns inferred from the files.
    #[arg(long)]
    create: bool,
    /// With --create, the columns by which the new table's Parquet files are sorted.
    #[arg(long, requires = "create", value_delimiter = ',', value_name = "COLUMNS")]
    cluster_by: Vec<String>,
    /// With --create, the new table's primary key.
    #[arg(long, requires = "create", value_delimiter = ',', value_name = "COLUMNS")]
    primary_key: Vec<String>,
    /// With --primary-key, the column whose greatest value marks the newest row of each key.
    #[arg(long, requires = "primary_key", value_name = "COLUMN")]
    version_column: Option<String>,
    /// Make rows visible as they arrive, not all together at the end.
    #[arg(long)]
    no_atomic: bool,
    /// A name for this load. Running it again under the same name resumes it, or does nothing if it has finished
    /// [default: a digest of the files' content].
    #[arg(long)]
    id: Option<String>,
    /// The files' format: json, ndjson, csv, arrow, parquet or lines [default: detected, but never as lines].
    #[arg(long)]
    format: Option<String>,
    /// With --format lines, the column that takes each line [default: line].
    #[arg(long, value_name = "COLUMN", alias = "lineColumn")]
    line_column: Option<String>,
    /// Whether CSV has a header line; without one, the fields are in the table's order.
    #[arg(long, value_name = "BOOL")]
    header: Option<String>,
    /// CSV's delimiter: one character, or tab [default: detected].
    #[arg(long)]
    delimiter: Option<String>,
    /// Whether CSV fields may be quoted. If false, a quote is an ordinary character [default: true].
    #[arg(long, value_name = "BOOL")]
    quotes: Option<String>,
    /// The unquoted CSV field that means NULL, in place of the empty one.
    #[arg(long, value_name = "TEXT")]
    null: Option<String>,
    /// How to read a date such as 03/04/2024: dmy for day first, or mdy for month first.
    #[arg(long, value_name = "ORDER", alias = "dateOrder")]
    date_order: Option<String>,
    /// The text's encoding, if it is not UTF-8 and has no byte order mark.
    #[arg(long)]
    encoding: Option<String>,
    #[command(flatten)]
    connection: Connection,
}

pub async fn run(flags: Flags) -> Result<()> {
    let mut options = ReadOptions::default();
    let values = [
        &flags.header,
        &flags.delimiter,
        &flags.null,
        &flags.date_order,
        &flags.encoding,
        &flags.format,
        &flags.line_column,
        &flags.quotes,
    ];
    for (name, value) in ReadOptions::NAMES.into_iter().zip(values) {
        value.as_deref().map(|value| options.set(name, value)).transpose()?;
    }
    // The first request gives up quickly, so that a wrong URL is reported at once. Later requests keep retrying, so
    // that the load survives an outage.
    let existing = found(flags.connection.impatient()?.table_spec(&flags.table).await, ErrorCode::TableNotFound)?;
    let client = flags.connection.patient()?;
    let input = Arc::new(block_in_place(|| Files::open(&flags.files, options))?);
    let name = format!("load-{}", flags.id.as_ref().unwrap_or(&input.digest));
    check_stream_name(&name).map_err(|error| error.within("--id"))?;
    let spec = match existing {
        Some(spec) => spec,
        None => create(&client, &flags, &input).await?,
    };
    let spec: TableSpec =
        serde_json::from_value(spec).map_err(|error| anyhow!("the table needs a newer eddyline: {error}"))?;

    let fingerprint = fingerprint(&input, &values);
    let beginnings = block_in_place(|| overlap::beginnings(&input, &spec))?;
    let checkpoint = overlap::checkpoint(&fingerprint, &beginnings);
    let load = Load { client, table: &flags.table, name, fingerprint, checkpoint };
    let earlier = found(load.client.stream(load.table, &load.name).await, ErrorCode::StreamNotFound)?;
    // Check that the files do not repeat each other's rows, or those of an earlier load. Skip the check in three cases:
    // - An earlier run of this load has finished, or has already made rows visible.
    // - The user gave `--id`, and so decides which loads count as the same.
    // - The table has a primary key, which makes repeated rows harmless.
    let is_begun = earlier.as_ref().is_some_and(|earlier| earlier.visible_rows > 0 || is_done(earlier));
    if !is_begun && flags.id.is_none() && spec.primary_key.is_empty() {
        let streams = load.client.streams(load.table).await?;
        overlap::check(&beginnings, streams.iter().filter(|stream| stream.name != load.name))?;
    }
    let stream = load.open(earlier, if flags.no_atomic { StreamType::Committed } else { StreamType::Pending }).await?;
    if is_done(&stream) {
        if fingerprint_of(&stream).is_some_and(|earlier| earlier != load.fingerprint) {
            eprintln!("warning: the earlier run had other files or options, and these were not loaded");
        }
        println!("This load is already done: {}. Give another --id to load them again.", row_count(stream.next_offset));
        return Ok(());
    }
    if stream.state == StreamState::Open {
        load.send(input, spec, &stream).await?;
    }
    let rows = load.client.finalize(load.table, &load.name).await?.rows;
    if stream.stream_type == StreamType::Pending {
        load.client.commit(load.table, vec![load.name]).await?;
    }
    println!("Loaded {} into {}.", row_count(rows), flags.table);
    Ok(())
}

/// A digest of the files' content and the read options. `options` has the values of `ReadOptions::NAMES`, in order.
///
/// Older releases know only the first five options. So that their loads can be resumed, the digest covers only those
/// five unless a later option is set.
fn fingerprint(input: &Files, options: &[&Option<String>]) -> String {
    let counted = if options[5..].iter().all(|value| value.is_none()) { &options[..5] } else { options };
    digest(format!("{} {counted:?}", input.digest).as_bytes())
}

fn found<T>(outcome: Result<T, Error>, missing: ErrorCode) -> Result<Option<T>, Error> {
    outcome.map(Some).or_else(|error| if error.code == missing { Ok(None) } else { Err(error) })
}

fn is_done(stream: &StreamInfo) -> bool {
    matches!(
        (stream.stream_type, stream.state),
        (_, StreamState::Committed) | (StreamType::Committed, StreamState::Finalized)
    )
}

/// Creates the table with a spec inferred from the files, and returns the table's spec. Every row is checked before the
/// table is created, so that bad input leaves no table behind. The alternative, to create the table first and drop it
/// on failure, could destroy rows that another writer had added meanwhile.
async fn create(client: &Client, flags: &Flags, input: &Files) -> Result<serde_json::Value> {
    anyhow::ensure!(flags.create, "there is no table {:?}; --create makes it from the files", flags.table);
    let mut spec = block_in_place(|| input.infer())?;
    spec.cluster_by.clone_from(&flags.cluster_by);
    spec.primary_key.clone_from(&flags.primary_key);
    spec.version_column.clone_from(&flags.version_column);
    spec.validate()?;
    block_in_place(|| input.check(&spec)).context("nothing was loaded, and no table was created")?;
    // Another client may have created the table during the check. Do not overwrite its spec.
    if let Some(table) = found(client.table(&flags.table).await, ErrorCode::TableNotFound)? {
        return Ok(table.spec);
    }
    let table = client.put_table(&flags.table, &spec).await?;
    let columns: Vec<_> = spec.columns.iter().map(|column| format!("{} {}", column.name, column.column_type)).collect();
    eprintln!("Created {} ({}).", table.name, printable(&columns.join(", ")));
    Ok(table.spec)
}

struct Load<'a> {
    client: Client,
    table: &'a str,
    name: String,
    /// A digest of the files' content and the read options.
    fingerprint: String,
    /// The checkpoint sent with each append: `fingerprint`, then digests of each file's path and first rows. A later
    /// load uses those to detect files that were already loaded ([`overlap`]).
    checkpoint: String,
}

impl Load<'_> {
    /// Returns the stream for this load. `earlier` is the stream that a previous run left, if any.
    ///
    /// `earlier` is reused if its load is done, or if it has visible rows. It is also reused if it has not expired and
    /// was begun with the same files, options and `stream_type`. Otherwise it is deleted, and a new stream is created.
    async fn open(&self, earlier: Option<StreamInfo>, stream_type: StreamType) -> Result<StreamInfo> {
        if let Some(earlier) = earlier {
            let is_same =
                earlier.stream_type == stream_type && fingerprint_of(&earlier).is_none_or(|of| of == self.fingerprint);
            if earlier.visible_rows > 0 || is_done(&earlier) || (is_same && earlier.state != StreamState::Expired) {
                return Ok(earlier);
            }
            self.client.delete_stream(self.table, &self.name).await?;
        }
        let ttl = (stream_type == StreamType::Pending).then_some(ABANDONED_AFTER);
        Ok(self.client.put_stream(self.table, &self.name, StreamSpec { stream_type, ttl }).await?)
    }

    async fn send(&self, input: Arc<Files>, spec: TableSpec, stream: &StreamInfo) -> Result<()> {
        let mut writer = self.client.writer(self.table, &self.name).await?;
        let stored = writer.next_offset();
        if stored > 0 {
            eprintln!("Resuming after {}.", row_count(stored));
        }
        let progress = ProgressBar::no_length()
            .with_style(ProgressStyle::with_template("{spinner} {human_pos} rows, {per_sec}, {elapsed}")?);
        let (sender, mut appends) = tokio::sync::mpsc::channel(1);
        let decoding = spawn_blocking(move || input.decode(&spec, stored, |rows| Ok(sender.blocking_send(rows)?)));
        while let Some(rows) = appends.recv().await {
            writer.append(rows, Some(self.checkpoint.clone())).await?;
            progress.set_position(writer.next_offset());
        }
        let sent = writer.wait().await?;
        progress.finish_and_clear();
        let Err(error) = decoding.await? else { return Ok(()) };
        if stream.stream_type == StreamType::Pending || sent == 0 {
            self.client.delete_stream(self.table, &self.name).await?;
            return Err(error.context("nothing was loaded"));
        }
        let id = self.name.strip_prefix("load-").unwrap_or(&self.name);
        Err(error.context(format!("{} loaded; to go on after them, fix the input and give --id {id}", row_count(sent))))
    }
}
