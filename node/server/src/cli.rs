//! The subcommands, one per file. `serve` and `demo` start a node, and `restore` and `recover` work on the
//! [`Place`] of one. The others are HTTP clients of a running node, and share the [`Connection`] flags.

pub mod apply;
pub mod backup;
pub mod demo;
pub mod load;
pub mod restore;
pub mod serve;
pub mod sql;
pub mod tail;
pub mod verify;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use eddyline_api::client::{Client, ClientOptions};
use eddyline_api::logging::printable;
use eddyline_service::Location;

/// Where the catalog and the store are.
#[derive(clap::Args)]
pub struct Place {
    /// The directory for the catalog and the store, unless --catalog and --store put them elsewhere.
    #[arg(long, env = "EDDYLINE_DATA_DIR", default_value = "eddyline-data", value_name = "DIR")]
    data_dir: PathBuf,
    /// The PostgreSQL database for the catalog, as postgres://user:password@host/database. Needs --store.
    #[arg(long, env = "EDDYLINE_CATALOG", value_name = "URL", hide_env_values = true, requires = "store")]
    catalog: Option<String>,
    /// The bucket for logs and Parquet files, as s3://bucket/prefix, gs://bucket/prefix or az://container/prefix.
    #[arg(long, env = "EDDYLINE_STORE", value_name = "URL", hide_env_values = true)]
    store: Option<String>,
}

impl Place {
    fn location(self, catalog_connections: usize) -> Result<Location> {
        Location::new(self.data_dir, self.catalog, catalog_connections, self.store)
    }
}

#[derive(clap::Args)]
pub struct Connection {
    /// The URL of any stream server, or of a load balancer in front of them.
    #[arg(long, env = "EDDYLINE_URL", hide_env_values = true, default_value = "http://127.0.0.1:8740")]
    url: String,
    /// A bearer token.
    #[arg(long, env = "EDDYLINE_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// PEM certificates to trust beside the system's.
    #[arg(long, env = "EDDYLINE_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Connection {
    /// A client that stops retrying after 2 seconds, for interactive use.
    pub fn impatient(&self) -> Result<Client> {
        self.client(Duration::from_secs(2))
    }

    pub fn patient(&self) -> Result<Client> {
        self.client(ClientOptions::default().retry_for)
    }

    fn client(&self, retry_for: Duration) -> Result<Client> {
        let mut options = ClientOptions::default();
        (options.token, options.retry_for) = (self.token.clone(), retry_for);
        options.trusted_pem = self.tls_ca.as_deref().map(read).transpose()?;
        Ok(Client::new(&self.url, options)?)
    }
}

fn read(path: &std::path::Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn row_count(rows: u64) -> String {
    format!("{} row{}", indicatif::HumanCount(rows), if rows == 1 { "" } else { "s" })
}
