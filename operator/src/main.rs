//! The `eddyline-operator` binary: runs Eddyline on Kubernetes.
//!
//! It has one reconciler per custom resource: [`cluster`] (EddylineCluster), [`table`] and [`stream`]. [`run`] starts
//! them once this replica is elected leader. [`reconcile`] drives each pass: the reconciler observes the live state,
//! validates the spec, and builds and applies the changes, and then [`report`] writes the resource's status. A *fault*
//! is the reason why a resource is not ready, and appears in its `Ready` condition.
//!
//! The operator reaches the nodes only through their HTTP API, and is not in the data path: appends and queries
//! continue while it is down.

mod apply;
mod cluster;
mod context;
mod finalizer;
mod hooks;
mod managers;
mod metrics;
mod nodes;
mod reconcile;
mod report;
mod run;
mod stream;
mod table;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand, ValueEnum};
use kube::config::{KubeConfigOptions, Kubeconfig};
use tracing_subscriber::EnvFilter;

/// Runs Eddyline clusters, tables and streams on Kubernetes.
#[derive(Parser)]
#[command(name = "eddyline-operator", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// The kubeconfig file for reaching Kubernetes. Without it, the pod's service account is used.
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The operator's own namespace, which holds the Lease for leader election.
    #[arg(long, global = true, env = "POD_NAMESPACE", default_value = "default")]
    namespace: String,
    /// The only namespace to look after [default: all].
    #[arg(long, global = true, value_name = "NAMESPACE")]
    watch_namespace: Option<String>,
    /// The form of the log on standard error.
    #[arg(long, global = true, default_value = "json")]
    log_format: LogFormat,
    /// Which events to log, as a level or as directives such as info,kube=debug.
    #[arg(long, global = true, default_value = "info", value_name = "FILTER")]
    log_level: String,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Json,
    Text,
}

#[derive(Subcommand)]
enum Command {
    /// Run the operator. Only the replica that is elected leader reconciles resources.
    Run(run::Flags),
    /// Create or upgrade the custom resource definitions.
    InstallCrds,
    /// Stop the operator and remove its finalizers, which would otherwise block the deletion of Tables and Streams.
    Uninstall {
        /// The name of the operator's Deployment.
        #[arg(long)]
        deployment: String,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let log = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_new(&arguments.log_level)?)
        .with_writer(std::io::stderr);
    match arguments.log_format {
        LogFormat::Json => log.json().flatten_event(true).init(),
        LogFormat::Text => log.with_ansi(false).fmt_fields(eddyline_api::logging::escaped_fields()).init(),
    }
    let config = match &arguments.kubeconfig {
        Some(path) => {
            kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?
        }
        None => kube::Config::incluster().context("outside a pod, give --kubeconfig")?,
    };
    let scope = context::Scope {
        kube: config.try_into()?,
        own_namespace: arguments.namespace,
        watched: arguments.watch_namespace,
    };
    match arguments.command {
        Command::Run(flags) => run::run(scope, flags).await,
        Command::InstallCrds => hooks::install_crds(&scope).await,
        Command::Uninstall { deployment } => hooks::uninstall(&scope, &deployment).await,
    }
}
