//! The `eddyline` binary: runs a node, or acts as a client of one.
//!
//! [`cli`] has the commands. [`node`] starts an `eddyline_service::Service` and the protocols that expose it. Each
//! protocol has its own folder, [`http`] or [`postgres`], and only translates between its wire format and the service.

mod cli;
mod http;
mod listener;
mod metrics;
mod node;
mod postgres;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use eddyline_api::logging::printable;
use eddyline_memory::{Allocator, watchdog};

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// A streaming table store: append rows over HTTP, exactly once, and query them at once.
#[derive(Parser)]
#[command(name = "eddyline", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a node.
    Serve(Box<cli::serve::Flags>),
    /// Start a server, stream rows in, and show one Top-N query eager and lazy.
    Demo(cli::demo::Flags),
    /// Apply Table and Stream manifests, as the operator would.
    Apply(cli::apply::Flags),
    /// Load CSV, TSV, JSON, NDJSON, Parquet or Arrow files into a table.
    Load(Box<cli::load::Flags>),
    /// Run a query, or a prompt if none is given.
    Sql(cli::sql::Flags),
    /// Print a table's rows as they become visible.
    Tail(cli::tail::Flags),
    /// Check that a table is undamaged, and that no row is doubled or lost.
    Verify(cli::verify::Flags),
    /// Copy a running node or cluster to a directory or a bucket.
    Backup(cli::backup::Flags),
    /// Restore a backup into an empty catalog and store.
    Restore(cli::restore::Flags),
    /// Rebuild a lost catalog from its store.
    Recover(cli::Place),
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // Keep the blocking pool small. The allocator keeps a heap per thread, so many threads would multiply memory use
    // under load.
    let blocking_threads = 2 + 2 * std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.max_blocking_threads(blocking_threads).on_thread_park(watchdog::on_idle).enable_all().build();
    // Leaked, because jobs on other threads may still use the runtime, and would panic if it shut down under them.
    report(runtime.map_err(Into::into).and_then(|runtime| Box::leak(Box::new(runtime)).block_on(run(command))))
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(flags) => cli::serve::run(*flags).await,
        Command::Demo(flags) => cli::demo::run(flags).await,
        Command::Apply(flags) => cli::apply::run(flags).await,
        Command::Load(flags) => cli::load::run(*flags).await,
        Command::Tail(flags) => cli::tail::run(flags).await,
        Command::Verify(flags) => cli::verify::run(flags).await,
        Command::Backup(flags) => cli::backup::run(flags).await,
        Command::Restore(flags) => cli::restore::restore(flags).await,
        Command::Recover(place) => cli::restore::recover(place).await,
        Command::Sql(flags) => cli::sql::run(flags).await,
    }
}

fn report(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A broken pipe is not a failure: it means that the reader of the output, such as `head`, has read enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", printable(&format!("{error:#}")));
    ExitCode::FAILURE
}
