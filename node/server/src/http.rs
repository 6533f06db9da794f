//! The HTTP API: a thin adapter over the service.
//!
//! [`routes`] declares every [`Operation`] once. The router, the per-request checks and the OpenAPI document are all
//! derived from that list. [`listener`] accepts connections, each request is validated into a [`Call`], and a handler
//! passes the call to the service. [`peers`] has both the client and the server side of node-to-node requests.
//! [`otlp`] and [`elastic`] speak the protocols of log shippers, and [`console`] serves the web pages.

mod backups;
mod browser;
mod call;
mod console;
mod elastic;
mod listener;
mod openapi;
mod operation;
mod otlp;
mod peers;
mod query;
mod results;
mod routes;
mod rows;
mod system;
mod tables;
mod tail;

use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{RawPathParams, Request};
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use call::Call;
use eddyline_api::wire::{ErrorReply, QUERY_ID_HEADER};
use eddyline_api::{Error, ErrorCode, Result, Rights};
use eddyline_service::{QueryId, Role, Service};
pub use listener::serve;
use operation::Operation;
pub use peers::HttpTransport;
use routes::operations;
use serde::Serialize;
use tracing::Instrument;

use crate::metrics::METRICS;

/// Who may use a route.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    Anyone,
    /// Callers that have these rights. If the URL names a table, they need the rights on that table.
    Users(Rights),
    /// Callers that may either read or append to the table that the URL names.
    ReadersAndWriters,
    Nodes,
}

/// Whose conventions a route follows. Those of others take Basic authentication, and ignore unknown parameters.
#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Eddyline,
    Otlp,
    Elastic,
}

/// The state that all handlers share.
#[derive(Clone)]
pub struct HttpState {
    pub service: Arc<Service>,
    /// If set, a request's `Host` header must be this name, `localhost` or an IP address, which prevents DNS rebinding.
    /// The name is the host of `--advertise`, or empty without that flag. It is set only if the node has neither
    /// `--tokens` nor `--no-auth`, since listening on loopback is then its only protection.
    pub only_host: Option<Arc<str>>,
}

pub fn router(state: &HttpState) -> Router {
    let mut router = Router::new();
    let is_served = |operation: &Operation| {
        state.service.config().role != Role::CompactionWorker || operation.access == Access::Anyone
    };
    for operation in operations().into_iter().filter(is_served).map(Arc::new) {
        let (path, state) = (operation.path, state.clone());
        let method = MethodFilter::try_from(operation.method.clone()).expect("every operation has a standard method");
        router = router.route(path, on(method, move |path, request| handle(state, operation, path, request)));
    }
    if state.service.config().role != Role::CompactionWorker {
        router = router.merge(console::router());
    }
    let refuse = |code, fault: &'static str| {
        move |request: Request| async move {
            let message =
                format!("{} {} {fault}; /openapi.json lists the routes", request.method(), request.uri().path());
            let error = Error::new(code, message);
            if request.uri().path().starts_with(elastic::ROOT) { elastic::finish(Err(error)) } else { failure(error) }
        }
    };
    router
        .method_not_allowed_fallback(refuse(ErrorCode::MethodNotAllowed, "has the wrong method"))
        .fallback(refuse(ErrorCode::RouteNotFound, "is not a route of this node"))
}

async fn handle(
    state: HttpState,
    operation: Arc<Operation>,
    path: Result<RawPathParams, RawPathParamsRejection>,
    request: Request,
) -> Response {
    let timer = METRICS.request_seconds.with_label_values(&[operation.id]).start_timer();
    let span = tracing::error_span!("request", operation = operation.id);
    let (query_id, encoding) = (QueryId::random(), otlp::encoding(request.headers()));
    let outcome = async {
        let answering = (operation.handler)(Call::new(
            state,
            query_id,
            (operation.access, operation.protocol),
            &operation.parameters,
            path.map_err(Error::invalid_request),
            request,
        )?);
        // If the client disconnects, this future is dropped. A handler that returns rows (a query, or a part of a bulk
        // read) is awaited here, so a disconnect cancels it. Every other handler is spawned, so that it runs to its end
        // even after a disconnect.
        if operation.gives_rows { answering.await } else { tokio::spawn(answering.in_current_span()).await? }
    };
    let outcome = outcome.instrument(span.clone()).await;
    timer.observe_duration();
    let code = outcome.as_ref().map_or_else(|error| error.code.name(), |_| "ok");
    METRICS.requests.with_label_values(&[operation.id, code]).inc();
    match &outcome {
        Err(error) if error.code.http_status() == 500 => {
            tracing::error!(parent: &span, operation = operation.id, %error, "a request failed")
        }
        Err(_) => tracing::debug!(parent: &span, operation = operation.id, code, "a request was refused"),
        Ok(_) => {}
    }
    let id_header = operation.gives_rows.then(|| [(QUERY_ID_HEADER, query_id.to_string())]);
    match operation.protocol {
        Protocol::Eddyline => (id_header, outcome.unwrap_or_else(failure)).into_response(),
        Protocol::Otlp => outcome.unwrap_or_else(|error| otlp::failure(error, encoding)),
        Protocol::Elastic => elastic::finish(outcome),
    }
}

fn json(reply: impl Serialize) -> Result<Response> {
    Ok(axum::Json(reply).into_response())
}

fn failure(error: Error) -> Response {
    (failure_head(&error, "Bearer"), axum::Json(ErrorReply { error })).into_response()
}

/// The status and the headers of a failure. `challenge` tells how to authenticate.
fn failure_head(error: &Error, challenge: &'static str) -> Response<()> {
    let status = StatusCode::from_u16(error.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let header = match error.code {
        _ if error.is_retryable() => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
        ErrorCode::Unauthenticated => Some((WWW_AUTHENTICATE, HeaderValue::from_static(challenge))),
        _ => None,
    };
    (status, header.map(|header| [header]), ()).into_response().map(drop)
}
