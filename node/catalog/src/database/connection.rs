//! One connection to SQLite or PostgreSQL.

use std::path::Path;

use eddyline_api::{Error, Result};
use futures::{Stream, TryStreamExt};
use sqlx::postgres::{PgConnectOptions, PgQueryResult, PgSslMode};
use sqlx::sqlite::{SqliteConnectOptions, SqliteQueryResult};
use sqlx::{AssertSqlSafe, ConnectOptions, Either, Executor, PgConnection, SqliteConnection};

use super::value::{Row, Value};

/// The settings of every SQLite connection. `secure_delete` makes SQLite overwrite deleted catalog rows, because those
/// rows can contain user data, such as a column's minimum and maximum in a file.
const SQLITE_PRAGMAS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = ON";

/// Where the database is.
#[derive(Clone)]
pub enum Address {
    Sqlite(SqliteConnectOptions),
    Postgres(PgConnectOptions),
}

impl Address {
    pub fn sqlite(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::invalid_request)?;
        Ok(Self::Sqlite(SqliteConnectOptions::new().filename(path).create_if_missing(true).disable_statement_logging()))
    }

    pub fn postgres(url: &str) -> Result<Self> {
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(Error::invalid_request(
                "the catalog's URL must look like postgres://user:password@host/database",
            ));
        }
        let options: PgConnectOptions =
            url.parse().map_err(|error| Error::invalid_request(format!("the catalog's URL is not valid: {error}")))?;
        let mode = ssl_mode(&options, PgConnectOptions::new_without_pgpass().get_ssl_mode());
        // PgBouncer refuses a connection that sets `extra_float_digits`.
        Ok(Self::Postgres(options.ssl_mode(mode).extra_float_digits(None).disable_statement_logging()))
    }

    pub async fn connect(&self) -> sqlx::Result<Connection> {
        let mut connection = match self {
            Self::Sqlite(options) => Connection::Sqlite(options.connect().await?),
            Self::Postgres(options) => Connection::Postgres(options.connect().await?),
        };
        match self {
            Self::Sqlite(_) => drop(connection.run(SQLITE_PRAGMAS, Vec::new()).await?),
            Self::Postgres(_) => connection.check_is_primary().await?,
        }
        Ok(connection)
    }
}

/// Chooses the TLS mode from the URL and from `PGSSLMODE`. The server's certificate is verified if either source asks
/// for verification. It is also verified if the mode is `require` and a root certificate is given. That second rule
/// follows libpq; sqlx by itself would accept any certificate under `require`.
fn ssl_mode(options: &PgConnectOptions, of_environment: PgSslMode) -> PgSslMode {
    use PgSslMode::{Require, VerifyCa, VerifyFull};
    let has_root = || options.to_url_lossy().query_pairs().any(|(name, _)| name == "sslrootcert");
    match (options.get_ssl_mode(), of_environment) {
        (VerifyFull, _) | (_, VerifyFull) => VerifyFull,
        (_, VerifyCa) => VerifyCa,
        (Require, _) if has_root() => VerifyCa,
        (mode, _) => mode,
    }
}

pub enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

#[derive(Default)]
pub struct Reply {
    pub rows: Vec<Row>,
    pub changed_rows: u64,
}

impl Connection {
    /// Runs one or more statements. `sql` must come from this crate; user input goes only in `values`.
    pub async fn run(&mut self, sql: &str, values: Vec<Value>) -> sqlx::Result<Reply> {
        match self {
            Self::Sqlite(connection) => {
                let query = values.into_iter().fold(sqlx::query(AssertSqlSafe(sql)), |query, value| match value {
                    Value::Integer(integer) => query.bind(integer),
                    Value::Text(text) => query.bind(text),
                    Value::Bytes(bytes) => query.bind(bytes),
                    Value::Null => query.bind(None::<i64>),
                });
                collect(connection.fetch_many(query), SqliteQueryResult::rows_affected, Row::Sqlite).await
            }
            Self::Postgres(connection) => {
                let replies = connection.fetch_many(AssertSqlSafe(with_literals(sql, &values)));
                collect(replies, PgQueryResult::rows_affected, Row::Postgres).await
            }
        }
    }

    /// Fails if the server is a standby, whose answers to reads may be out of date.
    pub async fn check_is_primary(&mut self) -> sqlx::Result<()> {
        match self.run("SELECT 1 WHERE pg_is_in_recovery()", Vec::new()).await?.rows.is_empty() {
            true => Ok(()),
            false => Err(sqlx::Error::InvalidArgument("the server is a standby, not the primary".into())),
        }
    }

    pub async fn close(self) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(connection) => sqlx::Connection::close(connection).await,
            Self::Postgres(connection) => sqlx::Connection::close(connection).await,
        }
    }
}

async fn collect<Done, Native>(
    replies: impl Stream<Item = sqlx::Result<Either<Done, Native>>>,
    changed_rows: fn(&Done) -> u64,
    row: fn(Native) -> Row,
) -> sqlx::Result<Reply> {
    let add = |mut reply: Reply, item| {
        match item {
            Either::Left(done) => reply.changed_rows += changed_rows(&done),
            Either::Right(native) => reply.rows.push(row(native)),
        }
        std::future::ready(Ok(reply))
    };
    replies.try_fold(Reply::default(), add).await
}

/// Replaces `$1`, `$2` and so on with `values` as literals, so that the statement takes one round trip. With bound
/// parameters, sqlx would need two round trips: one to prepare the statement and one to run it. Between the two, a
/// pooler such as PgBouncer can switch to a server connection on which the statement was never prepared.
///
/// Text and bytes are written in hexadecimal, so no value can close its quotes and inject SQL.
fn with_literals(sql: &str, values: &[Value]) -> String {
    let literal = |value: &Value| match value {
        Value::Null => "NULL".to_owned(),
        Value::Integer(None) => "NULL::bigint".to_owned(),
        Value::Integer(Some(integer)) => format!("({integer})::bigint"),
        Value::Text(text) => format!("convert_from(decode('{}', 'hex'), 'UTF8')", hex::encode(text)),
        Value::Bytes(None) => "NULL::bytea".to_owned(),
        Value::Bytes(Some(bytes)) => format!("decode('{}', 'hex')", hex::encode(bytes)),
    };
    let mut pieces = sql.split('$');
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (number, rest) = piece.split_at(piece.bytes().take_while(u8::is_ascii_digit).count());
        let value = number.parse::<usize>().ok().and_then(|number| values.get(number.checked_sub(1)?));
        text += &value.map_or_else(|| format!("${number}"), literal);
        text += rest;
    }
    text
}
