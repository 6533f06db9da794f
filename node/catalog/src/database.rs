//! Statements and transactions, with one interface for SQLite and PostgreSQL.
//!
//! A request borrows a [`connection`] from a [`pool`], as a `Session`. [`value`] has the types of parameters and result
//! rows. No connection state outlasts a transaction, so a pooler such as PgBouncer may run each transaction on a
//! different server process. Each request passes the [`gate`] first.

mod connection;
mod gate;
mod pool;
mod value;

use std::path::Path;
use std::sync::Arc;

use connection::Address;
use eddyline_api::Result;
use gate::Gate;
use pool::{Connector, Pool, STATEMENT_TIMEOUT, Session, unavailable};
use tokio::sync::{Mutex, OwnedMutexGuard};
pub(crate) use value::{Row, Value, first_row, named, unreadable, values};

use crate::TableId;
use crate::link::{InFlight, Link};

const TABLE_QUEUES: usize = 61;

/// The SQL that differs between SQLite and PostgreSQL.
pub(crate) struct Dialect {
    begin_read: &'static str,
    begin_write: &'static str,
    now: &'static str,
    pub bytes_type: &'static str,
    /// The statement that keeps two nodes from running the migrations at the same time.
    pub lock_migrations: &'static str,
    /// The statement that waits for all requests that have passed the gate, and holds off later ones.
    pub lock_journal: &'static str,
    /// An expression whose value changes whenever the database may have lost committed transactions.
    incarnation: &'static str,
    /// Whether the database is a local SQLite file. If so, this node must itself erase deleted data from the file's
    /// free pages and write-ahead log.
    pub is_embedded: bool,
}

const SQLITE: Dialect = Dialect {
    begin_read: "BEGIN",
    begin_write: "BEGIN IMMEDIATE",
    now: "SELECT CAST(unixepoch('subsec') * 1000 AS BIGINT) AS now",
    bytes_type: "BLOB",
    lock_migrations: "SELECT 1",
    lock_journal: "SELECT 1",
    // The file can only be replaced while no node runs, and a node compares it with the journal when it starts.
    incarnation: "'0'",
    is_embedded: true,
};

/// Appends timeouts to a `BEGIN` statement. The idle timeout frees a table's row lock if the node that holds it is
/// paused in mid-transaction.
macro_rules! with_timeouts {
    ($begin:literal) => {
        concat!($begin, "; SET LOCAL idle_in_transaction_session_timeout = '3s'; SET LOCAL statement_timeout = '15s'")
    };
}

const POSTGRES: Dialect = Dialect {
    begin_read: with_timeouts!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"),
    begin_write: with_timeouts!("BEGIN ISOLATION LEVEL READ COMMITTED"),
    now: "SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT) AS now",
    bytes_type: "BYTEA",
    lock_migrations: "SET LOCAL client_min_messages = warning; SELECT pg_advisory_xact_lock(8740)",
    lock_journal: "LOCK TABLE journal IN ACCESS EXCLUSIVE MODE",
    // A promoted replica has another start time. A restored dump or a copied database has other object ids.
    incarnation: "concat_ws('/', EXTRACT(EPOCH FROM pg_postmaster_start_time()), 'journal'::regclass::oid, \
                  (SELECT oid FROM pg_database WHERE datname = current_database()))",
    is_embedded: false,
};

#[derive(Clone)]
pub(crate) struct Database {
    readers: Pool,
    writers: Pool,
    /// On PostgreSQL, heartbeats have their own pool, because a heartbeat that queued behind other writes would make a
    /// live node look dead. On SQLite, this is the same pool as `writers`.
    heartbeats: Pool,
    /// In-process locks, indexed by table id modulo `TABLE_QUEUES`. A write to a table takes its lock before it takes a
    /// connection. Otherwise the writes that wait for one table's row lock could occupy every connection.
    table_queues: Arc<[Arc<Mutex<()>>; TABLE_QUEUES]>,
    pub dialect: &'static Dialect,
    pub link: Option<Arc<dyn Link>>,
    /// `None` for the requests that migrate, inspect or mend the catalog.
    pub gate: Option<Arc<Gate>>,
}

impl Database {
    pub fn sqlite(path: &Path) -> Result<Self> {
        let connector = Connector::new(Address::sqlite(path)?);
        // SQLite allows one writer at a time, so the write pool has one connection. Writers then queue in the pool,
        // which is fairer than letting SQLite's busy handler retry them.
        let writers = Pool::new(&connector, 1)?;
        Ok(Self::new(Pool::new(&connector, 4)?, writers.clone(), writers, &SQLITE))
    }

    /// Splits `connections` among three pools. Heartbeats get one, and reads and writes share the rest equally, with at
    /// least one each.
    pub fn postgres(url: &str, connections: usize) -> Result<Self> {
        let connector = Connector::new(Address::postgres(url)?);
        let [readers, writers, heartbeats] =
            [connections / 2, connections.saturating_sub(1) / 2, 1].map(|size| Pool::new(&connector, size.max(1)));
        Ok(Self::new(readers?, writers?, heartbeats?, &POSTGRES))
    }

    fn new(readers: Pool, writers: Pool, heartbeats: Pool, dialect: &'static Dialect) -> Self {
        let table_queues = Arc::new(std::array::from_fn(|_| Arc::default()));
        Self { readers, writers, heartbeats, table_queues, dialect, link: None, gate: None }
    }

    #[must_use]
    pub fn without_gate(&self) -> Self {
        Self { gate: None, ..self.clone() }
    }

    /// An SQL expression for the database's [incarnation](gate).
    pub fn incarnation(&self) -> String {
        self.link.as_ref().map_or(self.dialect.incarnation.to_owned(), |link| format!("'{}'", link.incarnation()))
    }

    pub async fn close(&self) {
        self.readers.close().await;
        self.writers.close().await;
        self.heartbeats.close().await;
    }

    /// Runs one read-only statement outside a transaction.
    pub async fn rows(&self, sql: &str, values: Vec<Value>) -> Result<Vec<Row>> {
        let (request, gate) = (self.send().await?, self.gate_statement());
        let mut rows = self.readers.session().await?.finish(&(gate + sql), values).await?.rows;
        self.admit(&mut rows)?;
        request.end().await.map(|()| rows)
    }

    /// Runs a statement that writes, but cannot be part of a transaction.
    pub async fn maintain(&self, sql: &str) -> Result<Vec<Row>> {
        let request = self.send().await?;
        let reply = self.writers.session().await?.finish(sql, values![]).await?;
        request.end().await.map(|()| reply.rows)
    }

    fn gate_statement(&self) -> String {
        self.gate.as_ref().map(|_| Gate::statement(&self.incarnation()) + "; ").unwrap_or_default()
    }

    /// Takes the row of [`Self::gate_statement`] off the start of `rows`, and returns the catalog's generation.
    fn admit(&self, rows: &mut Vec<Row>) -> Result<u64> {
        let Some(gate) = &self.gate else { return Ok(0) };
        gate.admit(&first_row(rows.drain(..rows.len().min(1)).collect())?)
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

    /// Begins a write transaction that locks the table's row in `tables` and increments its `revision`. `None` if the
    /// table no longer exists.
    pub async fn write_table(&self, table: TableId) -> Result<Option<Transaction>> {
        let (request, queue) = (self.send().await?, self.table_queues[table.0 as usize % TABLE_QUEUES].clone());
        let queue_guard = tokio::time::timeout(STATEMENT_TIMEOUT, queue.lock_owned()).await;
        let queue_guard = queue_guard.map_err(|_| unavailable("the table's earlier changes do not end"))?;
        let mut transaction = self.begin(request, &self.writers, self.dialect.begin_write).await?;
        transaction.queue_guard = Some(queue_guard);
        let locked = transaction.execute("UPDATE tables SET revision = revision + 1 WHERE id = $1", values![table]);
        Ok((locked.await? == 1).then_some(transaction))
    }

    async fn send(&self) -> Result<Request> {
        let Some(link) = &self.link else { return Ok(Request(None)) };
        Ok(Request(Some((link.clone(), link.send().await?))))
    }

    async fn begin(&self, request: Request, pool: &Pool, statement: &'static str) -> Result<Transaction> {
        let mut session = pool.session().await?;
        let mut reply = session.run(&format!("{statement}; {}", self.gate_statement()), values![]).await?;
        let generation = self.admit(&mut reply.rows)?;
        Ok(Transaction { session, generation, dialect: self.dialect, queue_guard: None, request })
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

/// A database transaction. Dropping it without calling `commit` rolls it back.
pub(crate) struct Transaction {
    session: Session,
    /// Grows each time that the catalog is mended.
    pub generation: u64,
    queue_guard: Option<OwnedMutexGuard<()>>,
    request: Request,
    dialect: &'static Dialect,
}

impl Transaction {
    /// Returns the number of rows changed.
    pub async fn execute(&mut self, sql: &str, values: Vec<Value>) -> Result<u64> {
        Ok(self.session.run(sql, values).await?.changed_rows)
    }

    pub async fn rows(&mut self, sql: &str, values: Vec<Value>) -> Result<Vec<Row>> {
        Ok(self.session.run(sql, values).await?.rows)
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
        self.session.finish("COMMIT", values![]).await?;
        drop(self.queue_guard);
        self.request.end().await
    }
}

pub(crate) async fn select<T>(
    transaction: &mut Transaction,
    sql: &str,
    table: TableId,
    from_row: fn(&Row) -> Result<T>,
) -> Result<Vec<T>> {
    transaction.rows(sql, values![table]).await?.iter().map(from_row).collect()
}
