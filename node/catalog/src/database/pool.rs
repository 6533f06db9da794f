//! Connection pools in which every wait has a time limit, so that an unreachable database server cannot block a request
//! forever.
//!
//! sqlx's own pool is not used, because it pings each returned connection and waits for the answer without a limit.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use deadpool::Runtime;
use deadpool::managed::{self, Manager, Metrics, Object, PoolError, RecycleError, RecycleResult, TimeoutType};
use eddyline_api::{Cause, Error, Result};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::connection::{Address, Connection, Reply};
use super::value::Value;

pub const STATEMENT_TIMEOUT: Duration = Duration::from_secs(20);
/// The limit on waiting for a free connection. Opening a new connection has a separate limit of the same length.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection to PostgreSQL that was not used for this long is tested before its next use.
const PING_AFTER: Duration = Duration::from_secs(2);

pub fn unavailable(cause: impl Display) -> Error {
    // sqlx ends PostgreSQL's message with a line number in PostgreSQL's own source.
    let cause: String = cause.to_string().split(" at line ").take(1).collect();
    Error::unavailable(format!("the catalog is unavailable: {cause}")).caused_by(Cause::Catalog)
}

/// Makes the connections of one database's pools.
#[derive(Clone)]
pub struct Connector {
    address: Arc<Address>,
    /// Incremented by each failure on PostgreSQL. Connections that were opened before a failure are never reused,
    /// because the server may have become a standby, or its host name may now resolve to another address.
    generation: Arc<AtomicU64>,
}

impl Connector {
    pub fn new(address: Address) -> Self {
        Self { address: Arc::new(address), generation: Arc::default() }
    }
}

impl Manager for Connector {
    /// A connection, and the value of `generation` when it was opened.
    type Type = (Connection, u64);
    type Error = sqlx::Error;

    async fn create(&self) -> sqlx::Result<Self::Type> {
        let generation = self.generation.load(Relaxed);
        Ok((self.address.connect().await?, generation))
    }

    async fn recycle(&self, (connection, generation): &mut Self::Type, usage: &Metrics) -> RecycleResult<sqlx::Error> {
        let is_in_doubt = matches!(connection, Connection::Postgres(_)) && usage.last_used() > PING_AFTER;
        if *generation != self.generation.load(Relaxed) {
            return Err(RecycleError::message("it predates a failure"));
        }
        if is_in_doubt && !matches!(timeout(PING_TIMEOUT, connection.check_is_primary()).await, Ok(Ok(()))) {
            self.generation.fetch_add(1, Relaxed);
            return Err(RecycleError::message("it failed its test"));
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Pool(managed::Pool<Connector>);

impl Pool {
    pub fn new(connector: &Connector, connections: usize) -> Result<Self> {
        let builder = managed::Pool::builder(connector.clone()).max_size(connections).runtime(Runtime::Tokio1);
        let builder = builder.wait_timeout(Some(ACQUIRE_TIMEOUT)).create_timeout(Some(ACQUIRE_TIMEOUT));
        builder.build().map(Self).map_err(Error::internal)
    }

    pub async fn session(&self) -> Result<Session> {
        let connection = self.0.get().await.map_err(|error| match error {
            PoolError::Backend(error) => unavailable(error),
            PoolError::Timeout(TimeoutType::Wait) => unavailable("all connections to it are busy"),
            PoolError::Timeout(_) => unavailable("it does not accept a connection"),
            error => unavailable(error),
        })?;
        Ok(Session { connection: Some(connection), connector: self.0.manager().clone(), is_at_rest: true })
    }

    pub async fn close(&self) {
        let idle = self.0.retain(|_, _| false).removed;
        self.0.close();
        for (connection, _) in idle {
            drop(connection.close().await);
        }
    }
}

/// A connection that is borrowed from a pool. Dropping the session rolls back any open transaction.
pub struct Session {
    /// Always `Some`, until `drop` takes the connection out.
    connection: Option<Object<Connector>>,
    connector: Connector,
    /// Whether the connection can go back to the pool without a rollback. False while a statement runs or a transaction
    /// is open.
    is_at_rest: bool,
}

impl Session {
    /// Runs a statement that begins or continues a transaction.
    pub async fn run(&mut self, sql: &str, values: Vec<Value>) -> Result<Reply> {
        self.is_at_rest = false;
        let (connection, _) = &mut **self.connection.as_mut().expect("the session is not dropped yet");
        let failure = match timeout(STATEMENT_TIMEOUT, connection.run(sql, values)).await {
            Ok(Ok(reply)) => return Ok(reply),
            Ok(Err(error)) => unavailable(error),
            Err(_) => unavailable("it does not answer"),
        };
        if let Connection::Postgres(_) = connection {
            self.connector.generation.fetch_add(1, Relaxed);
        }
        Err(failure)
    }

    /// Runs a `COMMIT` or a standalone statement, and returns the connection to the pool.
    pub async fn finish(mut self, sql: &str, values: Vec<Value>) -> Result<Reply> {
        let reply = self.run(sql, values).await?;
        self.is_at_rest = true;
        Ok(reply)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let Some(mut pooled) = self.connection.take().filter(|_| !self.is_at_rest) else { return };
        let is_stale = pooled.1 != self.connector.generation.load(Relaxed);
        // Close the connection instead of sending `ROLLBACK` if it was opened before the latest failure (`is_stale`),
        // or if there is no runtime to send from. Closing rolls the transaction back too.
        let Some(runtime) = Handle::try_current().ok().filter(|_| !is_stale) else { return drop(Object::take(pooled)) };
        runtime.spawn(async move {
            let (connection, _) = &mut *pooled;
            if let Connection::Sqlite(_) = connection {
                // Ignore the error: `ROLLBACK` fails if no transaction is open, and then there is nothing to undo.
                drop(connection.run("ROLLBACK", Vec::new()).await);
            } else if !matches!(timeout(PING_TIMEOUT, connection.run("ROLLBACK", Vec::new())).await, Ok(Ok(_))) {
                drop(Object::take(pooled));
            }
        });
    }
}
