//! The declaration of one route: its parameters, request and reply schemas, required access, and handler.

use axum::http::Method;
use axum::response::Response;
use eddyline_api::Result;
use eddyline_api::wire::QueryReply;
use futures::future::BoxFuture;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::call::Call;
use super::{Access, Protocol};

pub type SchemaOf = fn(&mut SchemaGenerator) -> Schema;

pub struct Operation {
    pub id: &'static str,
    pub method: Method,
    pub path: &'static str,
    pub access: Access,
    pub summary: &'static str,
    /// The name and meaning of each query parameter.
    pub parameters: Vec<(&'static str, &'static str)>,
    pub takes_rows: bool,
    pub gives_rows: bool,
    pub protocol: Protocol,
    pub request: Option<SchemaOf>,
    pub reply: Option<SchemaOf>,
    pub handler: Box<dyn Fn(Call) -> BoxFuture<'static, Result<Response>> + Send + Sync>,
}

const INPUT_PARAMETERS: [(&str, &str); 8] = [
    ("format", "`json`, `ndjson`, `csv`, `arrow`, `parquet` or `lines`. It overrides Content-Type and detection."),
    ("lineColumn", "With `format=lines`, the column that takes each line, in place of `line`."),
    ("header", "Whether CSV has a header line; without one, the fields are in the table's order."),
    ("delimiter", "CSV's delimiter: one character, or `tab`."),
    ("quotes", "Whether CSV fields may stand in quotes; `false` takes every quote as text."),
    ("null", "The unquoted CSV field that means NULL, in place of the empty one."),
    ("dateOrder", "`dmy` or `mdy`, for dates that end with their year."),
    ("encoding", "The text's encoding, if it is not UTF-8 and has no byte order mark."),
];

impl Operation {
    pub fn new<F>(
        id: &'static str,
        (method, path): (Method, &'static str),
        access: Access,
        handler: fn(Call) -> F,
    ) -> Self
    where
        F: Future<Output = Result<Response>> + Send + 'static,
    {
        let handler = Box::new(move |call| Box::pin(handler(call)) as _);
        Self {
            id,
            method,
            path,
            access,
            summary: "",
            parameters: Vec::new(),
            takes_rows: false,
            gives_rows: false,
            protocol: Protocol::Eddyline,
            request: None,
            reply: None,
            handler,
        }
    }

    pub fn summary(self, summary: &'static str) -> Self {
        Self { summary, ..self }
    }

    pub fn with(mut self, parameters: &[(&'static str, &'static str)]) -> Self {
        self.parameters.extend(parameters);
        self
    }

    pub fn takes_rows(self, parameters: &[(&'static str, &'static str)]) -> Self {
        Self { takes_rows: true, ..self.with(parameters).with(&INPUT_PARAMETERS) }
    }

    pub fn gives_rows(self) -> Self {
        Self { gives_rows: true, ..self.gives::<QueryReply>() }
    }

    pub fn of(self, protocol: Protocol) -> Self {
        Self { protocol, ..self }
    }

    pub fn takes<T: JsonSchema>(self) -> Self {
        Self { request: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }

    pub fn gives<T: JsonSchema>(self) -> Self {
        Self { reply: Some(SchemaGenerator::subschema_for::<T>), ..self }
    }
}
