//! Connection pools, transactions and typed rows, with one interface for SQLite and PostgreSQL.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use sqlx::any::{AnyArguments, AnyConnectOptions, AnyPoolOptions, AnyRow};
use sqlx::query::Query;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{Any, AnyPool, AssertSqlSafe, ConnectOptions, Row as _};
use tokio::sync::{Mutex, OwnedMutexGuard};

use crate::link::{InFlight, Link};
use crate::{FileId, LeaseId, ServerId, StreamId, StreamletId, TableId};

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(20);
const TABLE_QUEUES: usize = 61;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);

/// The SQL that differs between SQLite and PostgreSQL.
pub(crate) struct Dialect {
    on_connect: &'static str,
    begin_read: &'static str,
    begin_write: &'static str,
    now: &'static str,
    pub bytes_type: &'static str,
    /// The statement that keeps two nodes from running the migrations at the same time.
    pub lock_migrations: &'static str,
}

const SQLITE: Dialect = Dialect {
    on_connect: "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON",
    begin_read: "BEGIN",
    begin_write: "BEGIN IMMEDIATE",
    now: "SELECT CAST(unixepoch('subsec') * 1000 AS BIGINT) AS now",
    bytes_type: "BLOB",
    lock_migrations: "SELECT 1",
};

const POSTGRES: Dialect = Dialect {
    // The idle timeout frees a table's row lock if the node that holds it is paused in mid-transaction.
    on_connect: "SET idle_in_transaction_session_timeout = '3s'; SET statement_timeout = '15s'; \
                 SET client_min_messages = warning",
    begin_read: "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY",
    begin_write: "BEGIN ISOLATION LEVEL READ COMMITTED",
    now: "SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT) AS now",
    bytes_type: "BYTEA",
    lock_migrations: "SELECT pg_advisory_xact_lock(8740)",
};

#[derive(Clone)]
pub(crate) struct Database {
    readers: AnyPool,
    writers: AnyPool,
    /// On PostgreSQL, heartbeats have their own pool: one that queued behind other writes would make a live node look
    /// dead. On SQLite, this is `writers`.
    heartbeats: AnyPool,
    /// In-process locks, striped by table id. Writes to a table wait here first, so that they do not occupy every
    /// connection while they wait for the table's row lock.
    table_queues: Arc<[Arc<Mutex<()>>; TABLE_QUEUES]>,
    pub dialect: &'static Dialect,
    pub link: Option<Arc<dyn Link>>,
}

impl Database {
    pub async fn sqlite(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::invalid_request)?;
        let path = path.to_str().ok_or_else(|| Error::invalid_request("the data directory's path is not UTF-8"))?;
        // sqlx percent-encodes the path when it builds the URL, but misses `%` itself, so encode that here.
        let url = SqliteConnectOptions::new().filename(path.replace('%', "%25")).create_if_missing(true).to_url_lossy();
        // SQLite has one writer at a time; queueing in the pool is fairer than its busy handler.
        let writers = pool(url.as_str(), &SQLITE, 1).await?;
        Ok(Self::new(pool(url.as_str(), &SQLITE, 4).await?, writers.clone(), writers, &SQLITE))
    }

    pub async fn postgres(url: &str) -> Result<Self> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(Error::invalid_request(
                "the catalog's URL must look like postgres://user:password@host/database",
            ));
        }
        let writers = pool(url, &POSTGRES, 4).await?;
        Ok(Self::new(pool(url, &POSTGRES, 4).await?, writers, pool(url, &POSTGRES, 1).await?, &POSTGRES))
    }

    fn new(readers: AnyPool, writers: AnyPool, heartbeats: AnyPool, dialect: &'static Dialect) -> Self {
        let table_queues = Arc::new(std::array::from_fn(|_| Arc::default()));
        Self { readers, writers, heartbeats, table_queues, dialect, link: None }
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writers.close().await;
        self.heartbeats.close().await;
    }

    /// Runs one read-only statement outside a transaction.
    pub async fn rows(&self, sql: &str, values: Vec<Value>) -> Result<Vec<Row>> {
        let request = self.send().await?;
        let rows = with_timeout(bind(sql, values).fetch_all(&self.readers)).await?;
        request.end().await.map(|()| rows.into_iter().map(Row).collect())
    }

    pub async fn now(&self) -> Result<u64> {
        match &self.link {
            Some(link) => Ok(link.now()),
            None => first_row(self.rows(self.dialect.now, values![]).await?)?.get("now"),
        }
    }

    /// Begins a read-only transaction that sees one consistent snapshot.
    pub async fn read(&self) -> Result<Transaction> {
        self.begin(self.send().await?, &self.readers, self.dialect.begin_read).await
    }

    pub async fn write(&self) -> Result<Transaction> {
        self.begin(self.send().await?, &self.writers, self.dialect.begin_write).await
    }

    pub async fn write_heartbeat(&self) -> Result<Transaction> {
        self.begin(self.send().await?, &self.heartbeats, self.dialect.begin_write).await
    }

    /// Begins a write transaction that locks the table's row and increments its `revision`. `None` if the table no
    /// longer exists.
    pub async fn write_table(&self, table: TableId) -> Result<Option<Transaction>> {
        let (request, queue) = (self.send().await?, self.table_queues[table.0 as usize % TABLE_QUEUES].clone());
        let queue_guard = with_timeout(async { Ok(queue.lock_owned().await) }).await?;
        let mut transaction = self.begin(request, &self.writers, self.dialect.begin_write).await?;
        transaction.queue_guard = Some(queue_guard);
        let locked = transaction.execute("UPDATE tables SET revision = revision + 1 WHERE id = $1", values![table]);
        Ok((locked.await? == 1).then_some(transaction))
    }

    async fn send(&self) -> Result<Request> {
        let Some(link) = &self.link else { return Ok(Request(None)) };
        Ok(Request(Some((link.clone(), link.send().await?))))
    }

    async fn begin(&self, request: Request, pool: &AnyPool, statement: &'static str) -> Result<Transaction> {
        // Begin in a spawned task, so that cancelling the caller cannot leave a half-begun transaction in the pool.
        let pool = pool.clone();
        let inner = tokio::spawn(async move { with_timeout(pool.begin_with(statement)).await }).await??;
        Ok(Transaction { inner, dialect: self.dialect, queue_guard: None, request })
    }
}

/// Tracks one transaction or standalone statement for the [`Link`] of a simulation test. Holds `None` outside such
/// tests.
struct Request(Option<(Arc<dyn Link>, InFlight)>);

impl Request {
    async fn end(self) -> Result<()> {
        let Some((link, in_flight)) = self.0 else { return Ok(()) };
        drop(in_flight);
        link.receive().await
    }
}

async fn pool(url: &str, dialect: &'static Dialect, connections: u32) -> Result<AnyPool> {
    sqlx::any::install_default_drivers();
    let options = AnyConnectOptions::from_str(url)
        .map_err(|error| Error::invalid_request(format!("the catalog's URL is not valid: {error}")))?;
    let pool = AnyPoolOptions::new()
        .max_connections(connections)
        .acquire_timeout(ACQUIRE_TIMEOUT)
        .acquire_slow_threshold(ACQUIRE_TIMEOUT)
        .test_before_acquire(false)
        .before_acquire(|connection, usage| {
            Box::pin(async move {
                if usage.idle_for > Duration::from_secs(2) {
                    sqlx::Connection::ping(connection).await?;
                }
                Ok(true)
            })
        })
        .after_connect(|connection, _| {
            Box::pin(async { sqlx::Executor::execute(connection, dialect.on_connect).await.map(drop) })
        });
    with_timeout(pool.connect_with(options.disable_statement_logging())).await
}

/// Applies `STATEMENT_TIMEOUT`, and reports any failure as `unavailable`.
async fn with_timeout<T>(operation: impl Future<Output = sqlx::Result<T>>) -> Result<T> {
    let unavailable = |cause: &dyn Display| Error::unavailable(format!("the catalog is unavailable: {cause}"));
    match tokio::time::timeout(STATEMENT_TIMEOUT, operation).await {
        Ok(outcome) => outcome.map_err(|error| unavailable(&error)),
        Err(elapsed) => Err(unavailable(&elapsed)),
    }
}

/// `sql` must come from this crate. User input goes only in `values`.
fn bind(sql: &str, values: Vec<Value>) -> Query<'static, Any, AnyArguments> {
    values.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| match value {
        Value::Integer(integer) => query.bind(integer),
        // PostgreSQL rejects NUL in text. No stored name contains one, so such text is only ever a lookup that should
        // find nothing. Replacing the NUL gives that result without an error.
        Value::Text(text) if text.contains('\0') => query.bind(text.replace('\0', "\u{fffd}")),
        Value::Text(text) => query.bind(text),
        Value::Bytes(bytes) => query.bind(bytes),
    })
}

/// The row of a query that must return one.
pub(crate) fn first_row(rows: Vec<Row>) -> Result<Row> {
    rows.into_iter().next().ok_or_else(|| Error::damaged("the catalog", "a row is missing"))
}

/// Rolls back unless committed.
pub(crate) struct Transaction {
    inner: sqlx::Transaction<'static, Any>,
    queue_guard: Option<OwnedMutexGuard<()>>,
    request: Request,
    dialect: &'static Dialect,
}

impl Transaction {
    /// Returns the number of rows changed.
    pub async fn execute(&mut self, sql: &str, values: Vec<Value>) -> Result<u64> {
        Ok(with_timeout(bind(sql, values).execute(&mut *self.inner)).await?.rows_affected())
    }

    pub async fn script(&mut self, sql: String) -> Result<()> {
        with_timeout(sqlx::Executor::execute(&mut *self.inner, AssertSqlSafe(sql))).await.map(drop)
    }

    pub async fn rows(&mut self, sql: &str, values: Vec<Value>) -> Result<Vec<Row>> {
        Ok(with_timeout(bind(sql, values).fetch_all(&mut *self.inner)).await?.into_iter().map(Row).collect())
    }

    pub async fn row(&mut self, sql: &str, values: Vec<Value>) -> Result<Option<Row>> {
        Ok(self.rows(sql, values).await?.pop())
    }

    pub async fn now(&mut self) -> Result<u64> {
        match &self.request.0 {
            Some((link, _)) => Ok(link.now()),
            None => first_row(self.rows(self.dialect.now, values![]).await?)?.get("now"),
        }
    }

    pub async fn new_id(&mut self) -> Result<u64> {
        first_row(self.rows("UPDATE identity SET last_id = last_id + 1 RETURNING last_id", values![]).await?)?
            .get("last_id")
    }

    pub async fn commit(self) -> Result<()> {
        with_timeout(self.inner.commit()).await?;
        drop(self.queue_guard);
        self.request.end().await
    }
}

/// A statement's parameter.
pub(crate) enum Value {
    Integer(Option<i64>),
    Text(String),
    Bytes(Option<Vec<u8>>),
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::database::Value::from($value)),*] };
}
pub(crate) use values;

impl From<Option<u64>> for Value {
    fn from(number: Option<u64>) -> Self {
        Self::Integer(number.map(|number| i64::try_from(number).unwrap_or(i64::MAX)))
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Some(number).into()
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        u64::from(flag).into()
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl From<Option<Vec<u8>>> for Value {
    fn from(bytes: Option<Vec<u8>>) -> Self {
        Self::Bytes(bytes)
    }
}

pub(crate) struct Row(AnyRow);

impl Row {
    pub fn optional<T: Column>(&self, name: &str) -> Result<Option<T>> {
        T::read(self, name)
    }

    pub fn get<T: Column>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| unreadable(name, "it is NULL"))
    }
}

/// A type that a result column can be read as.
pub(crate) trait Column: Sized {
    fn read(row: &Row, name: &str) -> Result<Option<Self>>;
}

pub(crate) fn unreadable(column: &str, fault: impl Display) -> Error {
    Error::damaged("the catalog", format!("cannot read {column}: {fault}"))
}

impl Column for u64 {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        let number: Option<i64> = row.0.try_get(name).map_err(|error| unreadable(name, error))?;
        number.map(Self::try_from).transpose().map_err(|error| unreadable(name, error))
    }
}

impl Column for bool {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        Ok(u64::read(row, name)?.map(|flag| flag != 0))
    }
}

impl Column for String {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        row.0.try_get(name).map_err(|error| unreadable(name, error))
    }
}

impl Column for Vec<u8> {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        row.0.try_get(name).map_err(|error| unreadable(name, error))
    }
}

/// Lets ids be bound to statements and read from rows.
macro_rules! id_columns {
    ($($name:ident),+) => {$(
        impl From<$name> for Value {
            fn from(id: $name) -> Self {
                id.0.into()
            }
        }

        impl From<Option<$name>> for Value {
            fn from(id: Option<$name>) -> Self {
                id.map(|id| id.0).into()
            }
        }

        impl Column for $name {
            fn read(row: &Row, name: &str) -> Result<Option<Self>> {
                Ok(u64::read(row, name)?.map(Self))
            }
        }
    )+};
}

id_columns!(FileId, LeaseId, ServerId, StreamId, StreamletId, TableId);

pub(crate) async fn select<T>(
    transaction: &mut Transaction,
    sql: &str,
    table: TableId,
    from_row: fn(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    transaction.rows(sql, values![table]).await?.iter().map(from_row).collect()
}
