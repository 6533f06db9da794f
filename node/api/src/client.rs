//! An HTTP client for Eddyline.
//!
//! A [`Client`] has a method for each operation of the API. It retries transient errors (`unavailable` and
//! `overloaded`) with exponential back-off, except in the methods that say otherwise.
//!
//! [`Client::append`] stores rows at least once. A [`StreamWriter`] stores them exactly once, by sending each append
//! with its offset in a named stream.

mod backup;
mod tls;
mod writer;

use std::time::Duration;

use bytes::Bytes;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::{Method, RequestBuilder, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::Instant;
use url::Url;
pub use writer::StreamWriter;

use crate::wire::{
    ClusterInfo, CommitRequest, ErrorReply, FlushReply, FlushRequest, Format, KillReply, QueryReply, QueryRequest,
    ReadInfo, ReadRequest, RowCount, RowsReply, SettingsReply, StreamInfo, StreamList, StreamSpec, TableInfo,
    TableList, VerifyReply,
};
use crate::{Error, ErrorCode, Result, TableSpec, check_query_id, check_stream_name, check_table_name};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const MIN_BACK_OFF: Duration = Duration::from_millis(20);
const MAX_BACK_OFF: Duration = Duration::from_millis(500);

/// How a [`Client`] connects.
#[derive(Clone)]
#[non_exhaustive]
pub struct ClientOptions {
    pub token: Option<String>,
    /// PEM certificates to trust in addition to the system's.
    pub trusted_pem: Option<Vec<u8>>,
    /// The name to verify server certificates against, instead of the host in the URL.
    pub server_name: Option<String>,
    /// How long a request keeps being retried after transient errors.
    pub retry_for: Duration,
    /// How long one attempt may take. Does not apply to queries, `read_part`, `optimize` or `verify`.
    pub attempt_timeout: Duration,
}

impl Default for ClientOptions {
    fn default() -> Self {
        let (retry_for, attempt_timeout) = (Duration::from_secs(120), Duration::from_secs(30));
        Self { token: None, trusted_pem: None, server_name: None, retry_for, attempt_timeout }
    }
}

/// Rows in one of the input formats.
#[derive(Debug, Clone)]
pub struct Rows {
    pub format: Format,
    pub body: Bytes,
    /// The number of rows in `body`. A [`StreamWriter`] computes the next offset from it.
    pub count: u64,
}

/// A client for one server or load balancer. Its clones share one connection pool.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    options: ClientOptions,
}

/// Returns a builder for an HTTP client that does not follow redirects. For `trusted_pem` and `server_name`, see the
/// fields of [`ClientOptions`].
pub fn http_client(trusted_pem: Option<&[u8]>, server_name: Option<&str>) -> Result<reqwest::ClientBuilder> {
    let builder = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT);
    let builder = builder.redirect(reqwest::redirect::Policy::none());
    if let Some(name) = server_name {
        return Ok(builder.use_preconfigured_tls(tls::config(trusted_pem, name)?));
    }
    let Some(pem) = trusted_pem else { return Ok(builder) };
    match reqwest::Certificate::from_pem_bundle(pem) {
        Ok(certificates) if !certificates.is_empty() => {
            Ok(certificates.into_iter().fold(builder, reqwest::ClientBuilder::add_root_certificate))
        }
        _ => Err(Error::invalid_request("the CA file holds no PEM certificate")),
    }
}

/// Turns a network failure into an `unavailable` error. The request may or may not have taken effect.
pub fn transport_error(error: reqwest::Error) -> Error {
    let server = error.url().map_or("the server".to_owned(), |url| url.origin().ascii_serialization());
    let mut cause: &dyn std::error::Error = &error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    Error::unavailable(format!("no complete reply from {server}: {cause}"))
}

/// Sends one request, and turns an error reply into an [`Error`].
pub async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await.map_err(transport_error)?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body = response.bytes().await.map_err(transport_error)?;
    Err(serde_json::from_slice::<ErrorReply>(&body).map(|reply| reply.error).unwrap_or_else(|_| {
        // The body is not an Eddyline error, so it is probably a proxy's error page. Treat 5xx and 429 as transient.
        let is_transient = status.is_server_error() || status.as_u16() == 429;
        let code = if is_transient { ErrorCode::Unavailable } else { ErrorCode::Unknown };
        Error::new(code, format!("the server answered {status}: {:.200}", String::from_utf8_lossy(&body)))
    }))
}

/// Reads a JSON reply.
pub async fn parse<T: DeserializeOwned>(response: Response) -> Result<T> {
    let body = response.bytes().await.map_err(transport_error)?;
    serde_json::from_slice(&body)
        .map_err(|error| Error::new(ErrorCode::Unknown, format!("the reply is not Eddyline's: {error}")))
}

impl Client {
    pub fn new(url: &str, options: ClientOptions) -> Result<Self> {
        let http = http_client(options.trusted_pem.as_deref(), options.server_name.as_deref())?
            .build()
            .map_err(Error::internal)?;
        Ok(Self { http, url: server_url(url)?, options })
    }

    /// A client for another server of the same cluster, sharing this one's connections and options.
    pub fn at(&self, url: &str) -> Result<Self> {
        Ok(Self { url: server_url(url)?, ..self.clone() })
    }

    /// Creates the table or evolves it to `spec`.
    pub async fn put_table(&self, table: &str, spec: &TableSpec) -> Result<TableInfo> {
        self.call(Method::PUT, &table_path(table)?, Some(spec)).await
    }

    /// Changes the table's spec by a JSON merge patch.
    pub async fn patch_table(&self, table: &str, patch: &serde_json::Value) -> Result<TableInfo> {
        self.call(Method::PATCH, &table_path(table)?, Some(patch)).await
    }

    pub async fn table(&self, table: &str) -> Result<TableInfo> {
        self.call(Method::GET, &table_path(table)?, None::<&()>).await
    }

    /// The table's spec. Unlike [`Self::table`], this also works with a token that has only the `append` right.
    pub async fn table_spec(&self, table: &str) -> Result<serde_json::Value> {
        self.call(Method::GET, &format!("{}/spec", table_path(table)?), None::<&()>).await
    }

    /// Ends the query that has this id in `system.queries`, on whichever server it runs.
    pub async fn kill_query(&self, id: &str) -> Result<KillReply> {
        check_query_id(id)?;
        self.call(Method::DELETE, &format!("queries/{id}"), None::<&()>).await
    }

    pub async fn tables(&self) -> Result<Vec<TableInfo>> {
        Ok(self.call::<TableList>(Method::GET, "tables", None::<&()>).await?.tables)
    }

    /// Replaces the list of the tables that refuse DDL because they are managed elsewhere.
    pub async fn put_managers(&self, managers: &crate::wire::Managers) -> Result<()> {
        self.call::<crate::wire::Managers>(Method::PUT, "managers", Some(managers)).await.map(drop)
    }

    /// Deletes the table and its rows. Not retried, since a repeat could delete a new table of the same name.
    pub async fn drop_table(&self, table: &str) -> Result<()> {
        self.delete_once(&table_path(table)?).await
    }

    /// Like [`Self::drop_table`], but the table cannot be brought back.
    pub async fn purge_table(&self, table: &str) -> Result<()> {
        self.delete_once(&format!("{}?purge=true", table_path(table)?)).await
    }

    /// Appends to the default stream, at least once: a retry may store the rows twice.
    pub async fn append(&self, table: &str, format: Format, body: Bytes) -> Result<RowsReply> {
        let path = format!("{}/rows", table_path(table)?);
        self.retry(|| async {
            let request = self.request(&self.url, Method::POST, &path).timeout(self.options.attempt_timeout);
            parse(send(request.header(CONTENT_TYPE, format.media_type()).body(body.clone())).await?).await
        })
        .await
    }

    pub async fn put_stream(&self, table: &str, stream: &str, spec: StreamSpec) -> Result<StreamInfo> {
        self.call(Method::PUT, &stream_path(table, stream)?, Some(&spec)).await
    }

    pub async fn stream(&self, table: &str, stream: &str) -> Result<StreamInfo> {
        self.call(Method::GET, &stream_path(table, stream)?, None::<&()>).await
    }

    pub async fn streams(&self, table: &str) -> Result<Vec<StreamInfo>> {
        let path = format!("{}/streams", table_path(table)?);
        Ok(self.call::<StreamList>(Method::GET, &path, None::<&()>).await?.streams)
    }

    /// Deletes the stream, and discards those of its rows that are not yet visible. Not retried, since a repeat could
    /// delete a new stream of the same name.
    pub async fn delete_stream(&self, table: &str, stream: &str) -> Result<()> {
        self.delete_once(&stream_path(table, stream)?).await
    }

    /// Returns a writer that appends at the stream's current end. The caller must ensure that nothing else appends to
    /// the stream while the writer is in use.
    pub async fn writer(&self, table: &str, stream: &str) -> Result<StreamWriter> {
        let info = self.stream(table, stream).await?;
        Ok(StreamWriter::new(self.clone(), stream_path(table, stream)?, info))
    }

    /// Makes a buffered stream's rows visible up to and including `offset`.
    pub async fn flush(&self, table: &str, stream: &str, offset: u64) -> Result<FlushReply> {
        let path = format!("{}/flush", stream_path(table, stream)?);
        self.call(Method::POST, &path, Some(&FlushRequest { offset })).await
    }

    pub async fn finalize(&self, table: &str, stream: &str) -> Result<RowCount> {
        self.call(Method::POST, &format!("{}/finalize", stream_path(table, stream)?), None::<&()>).await
    }

    /// Makes finalized pending streams visible together.
    pub async fn commit(&self, table: &str, streams: Vec<String>) -> Result<RowCount> {
        self.call(Method::POST, &format!("{}/commit", table_path(table)?), Some(&CommitRequest { streams })).await
    }

    /// Converts and merges the rows that are visible now, and returns when that is done.
    pub async fn optimize(&self, table: &str) -> Result<TableInfo> {
        self.call_without_timeout(&format!("{}/optimize", table_path(table)?)).await
    }

    /// Reads the whole table, and reports damaged objects and duplicate or missing rows.
    pub async fn verify(&self, table: &str) -> Result<VerifyReply> {
        self.call_without_timeout(&format!("{}/verify", table_path(table)?)).await
    }

    /// The settings in force on the server that answers. If `table` is given, that table's overrides are applied.
    pub async fn settings(&self, table: Option<&str>) -> Result<SettingsReply> {
        table.map(check_table_name).transpose()?;
        let path = table.map_or("settings".to_owned(), |table| format!("settings?table={table}"));
        self.call(Method::GET, &path, None::<&()>).await
    }

    pub async fn canary(&self) -> Result<crate::canary::CanaryReply> {
        self.call(Method::GET, "settings/canary", None::<&()>).await
    }

    pub async fn health(&self) -> Result<crate::wire::HealthReply> {
        self.call(Method::GET, "health", None::<&()>).await
    }

    pub async fn cluster(&self) -> Result<ClusterInfo> {
        self.call(Method::GET, "cluster", None::<&()>).await
    }

    /// Runs a query and holds its whole result in memory.
    pub async fn query(&self, query: impl Into<QueryRequest>) -> Result<QueryReply> {
        parse(self.query_as(&query.into(), Format::Json).await?).await
    }

    /// Starts a query whose result streams in `format`. If the query fails midway, reading the body fails. A DELETE or
    /// an UPDATE is not retried.
    pub async fn query_as(&self, query: &QueryRequest, format: Format) -> Result<Response> {
        let request = || self.request(&self.url, Method::POST, "query").header(ACCEPT, format.media_type());
        let attempt = || send(request().json(query));
        if query.changes_rows() { attempt().await } else { self.retry(attempt).await }
    }

    /// Opens a bulk read: a snapshot of the table that can be fetched in parts.
    pub async fn open_read(&self, table: &str, read: &ReadRequest) -> Result<ReadInfo> {
        self.call(Method::POST, &format!("{}/reads", table_path(table)?), Some(read)).await
    }

    /// Streams one part of a bulk read, skipping its first `offset` rows.
    pub async fn read_part(&self, table: &str, read: &str, part: u64, offset: u64, format: Format) -> Result<Response> {
        let path = format!("{}/parts/{part}?offset={offset}", read_path(table, read)?);
        self.retry(|| send(self.request(&self.url, Method::GET, &path).header(ACCEPT, format.media_type()))).await
    }

    /// Closes a bulk read, so that its snapshot is released now and not only when the read expires.
    pub async fn close_read(&self, table: &str, read: &str) -> Result<()> {
        self.call::<serde_json::Value>(Method::DELETE, &read_path(table, read)?, None::<&()>).await.map(drop)
    }

    /// Streams, as NDJSON, the rows that become visible from now on and match the SQL condition `filter`. The body
    /// never ends well: its last line is an [`ErrorReply`], unless the connection broke.
    pub async fn tail(&self, table: &str, filter: Option<&str>) -> Result<Response> {
        let query =
            url::form_urlencoded::Serializer::new(String::new()).extend_pairs(filter.map(|it| ("filter", it))).finish();
        let path = format!("{}/tail?{query}", table_path(table)?);
        self.retry(|| send(self.request(&self.url, Method::GET, &path))).await
    }

    fn request(&self, server: &Url, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/v1/{path}", server.as_str().trim_end_matches('/')));
        match &self.options.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    async fn call<T: DeserializeOwned>(&self, method: Method, path: &str, body: Option<&impl Serialize>) -> Result<T> {
        self.retry(|| async {
            let request = self.request(&self.url, method.clone(), path).timeout(self.options.attempt_timeout);
            parse(send(body.into_iter().fold(request, RequestBuilder::json)).await?).await
        })
        .await
    }

    async fn call_without_timeout<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.retry(|| async { parse(send(self.request(&self.url, Method::POST, path)).await?).await }).await
    }

    async fn delete_once(&self, path: &str) -> Result<()> {
        send(self.request(&self.url, Method::DELETE, path).timeout(self.options.attempt_timeout)).await.map(drop)
    }

    async fn retry<T, F: Future<Output = Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let started = Instant::now();
        let mut pause = MIN_BACK_OFF;
        loop {
            match attempt().await {
                Err(error) if error.is_retryable() && started.elapsed() < self.options.retry_for => {
                    tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                    pause = MAX_BACK_OFF.min(pause * 2);
                }
                outcome => return outcome,
            }
        }
    }
}

fn server_url(url: &str) -> Result<Url> {
    let url = Url::parse(url).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::invalid_request("the server's URL must look like http://host:8740"))
}

fn table_path(table: &str) -> Result<String> {
    check_table_name(table).map(|()| format!("tables/{table}"))
}

fn stream_path(table: &str, stream: &str) -> Result<String> {
    check_stream_name(stream)?;
    Ok(format!("{}/streams/{stream}", table_path(table)?))
}

fn read_path(table: &str, read: &str) -> Result<String> {
    if read.is_empty() || !read.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Error::invalid_request(format!("{read:?} is not the id of a read")));
    }
    Ok(format!("{}/reads/{read}", table_path(table)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_deletion_gives_up_on_a_server_that_never_answers() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let options = ClientOptions { attempt_timeout: Duration::from_millis(50), ..ClientOptions::default() };
        let client = Client::new(&format!("http://{}", silent.local_addr().unwrap()), options).unwrap();
        let deletions = async { [client.drop_table("t").await, client.delete_stream("t", "s").await] };
        for outcome in tokio::time::timeout(Duration::from_secs(60), deletions).await.unwrap() {
            assert_eq!(outcome.unwrap_err().code, ErrorCode::Unavailable);
        }
    }
}
