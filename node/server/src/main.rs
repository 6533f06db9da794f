//! The `eddyline` binary: a node, and the commands that talk to one.

mod access;
mod commands;
mod config;
mod http;
mod listener;
mod metrics;
mod node;
mod query_log;
mod system_tables;
mod upkeep;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
    Serve(Box<commands::serve::Flags>),
    /// Start a server, stream rows in, and show one Top-N query eager and lazy.
    Demo(commands::demo::Flags),
    /// Apply Table and Stream manifests, as the operator would.
    Apply(commands::apply::Flags),
    /// Load CSV, TSV, JSON, NDJSON, Parquet or Arrow files into a table.
    Load(Box<commands::load::Flags>),
    /// Run a query, or a prompt if none is given.
    Sql(commands::sql::Flags),
    /// Check that a table is undamaged, and that no row is doubled or lost.
    Verify(commands::verify::Flags),
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    // Each thread keeps a heap of its own, so a pool that grows freely multiplies the memory that a load takes.
    let blocking_threads = 2 + 2 * std::thread::available_parallelism().map_or(1, usize::from);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().max_blocking_threads(blocking_threads).enable_all().build();
    report(runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(command))))
}

async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(flags) => commands::serve::run(*flags).await,
        Command::Demo(flags) => commands::demo::run(flags).await,
        Command::Apply(flags) => commands::apply::run(flags).await,
        Command::Load(flags) => commands::load::run(*flags).await,
        Command::Verify(flags) => commands::verify::run(flags).await,
        Command::Sql(flags) => commands::sql::run(flags).await,
    }
}

fn report(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever closed the pipe, as `head` does, has what they wanted.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", commands::printable(&format!("{error:#}")));
    ExitCode::FAILURE
}
