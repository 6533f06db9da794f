//! A statement as a client sends it, with its parameters and the state of its session.

mod session;

use std::sync::{Arc, OnceLock};

use async_trait::async_trait;
use bytes::Bytes;
use eddyline_api::Result;
use eddyline_api::wire::QueryRequest;
use eddyline_formats::postgres::{CopyFormat, PgType};
pub use session::{DATABASE, Protocol, Session};

#[derive(Clone, Default)]
pub struct Request {
    pub query: QueryRequest,
    /// The values of `$1`, `$2` and so on.
    pub parameters: Vec<Parameter>,
    pub session: Arc<Session>,
    pub copy_input: Option<Arc<dyn CopyInput>>,
    /// Run nothing. Only work out the result's columns, and the types of the parameters that have none.
    pub only_describes: bool,
}

impl From<QueryRequest> for Request {
    fn from(query: QueryRequest) -> Self {
        Self { query, ..Self::default() }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Parameter {
    /// Without a type, the value is read like a string literal in its place.
    pub ty: Arc<OnceLock<PgType>>,
    /// In PostgreSQL's text format. `None` is NULL.
    pub value: Option<String>,
}

/// The data of `COPY … FROM STDIN`.
#[async_trait]
pub trait CopyInput: Send + Sync {
    /// Asks the client for the data.
    async fn begin(&self, format: &CopyFormat, columns: usize);
    /// `None` only once the client has said that the data is complete.
    async fn next(&self) -> Result<Option<Bytes>>;
}
