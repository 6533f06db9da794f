//! The `eddyline` binary: a node, and the commands that talk to one.

mod access;
mod commands;
mod config;
mod http;
mod listener;
mod metrics;
mod node;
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
    Load(commands::load::Flags),
    /// Run a query, or a prompt if none is given.
    Sql(commands::sql::Flags),
}

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Serve(flags) => commands::serve::run(*flags).await,
        Command::Demo(flags) => commands::demo::run(flags).await,
        Command::Apply(flags) => commands::apply::run(flags).await,
        Command::Load(flags) => commands::load::run(flags).await,
        Command::Sql(flags) => commands::sql::run(flags).await,
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // Whoever closed the pipe, as `head` does, has what they wanted.
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", commands::printable(&format!("{error:#}")));
    ExitCode::FAILURE
}
