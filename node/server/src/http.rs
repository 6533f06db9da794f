//! The HTTP API. [`operations`] lists every route once; the router, the checks on each request and the OpenAPI
//! document all follow from that list.

mod call;
mod formats;
mod forward;
mod openapi;
mod operations;
mod query;
mod reads;
mod results;
mod rows;
mod system;
mod tables;

use std::sync::Arc;

use axum::Router;
use axum::extract::rejection::RawPathParamsRejection;
use axum::extract::{RawPathParams, Request};
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};
use call::Call;
use eddyline_api::wire::ErrorReply;
use eddyline_api::{Error, ErrorCode, Result};
use operations::{Access, Operation, operations};
use serde::Serialize;

use crate::commands::serve::Role;
use crate::metrics::METRICS;
use crate::node::Node;

pub fn router(node: &Arc<Node>) -> Router {
    let mut router = Router::new();
    let is_served =
        |operation: &Operation| node.flags.role != Role::CompactionWorker || operation.access == Access::Anyone;
    for operation in operations().into_iter().filter(is_served).map(Arc::new) {
        let (path, node) = (operation.path, node.clone());
        let method = MethodFilter::try_from(operation.method.clone()).expect("every operation has a standard method");
        router = router.route(path, on(method, move |path, request| handle(node, operation, path, request)));
    }
    let refuse = |code, fault: &'static str| {
        move |request: Request| async move {
            let message =
                format!("{} {} {fault}; /openapi.json lists the routes", request.method(), request.uri().path());
            failure(Error::new(code, message))
        }
    };
    router
        .method_not_allowed_fallback(refuse(ErrorCode::MethodNotAllowed, "has the wrong method"))
        .fallback(refuse(ErrorCode::RouteNotFound, "is not a route of this node"))
}

async fn handle(
    node: Arc<Node>,
    operation: Arc<Operation>,
    path: Result<RawPathParams, RawPathParamsRejection>,
    request: Request,
) -> Response {
    let timer = METRICS.request_seconds.with_label_values(&[operation.id]).start_timer();
    let outcome = async {
        let answering =
            (operation.handler)(Call::new(node, &operation, path.map_err(Error::invalid_request), request)?);
        // A change runs to its end even if its caller hangs up; only what yields rows is given up.
        if operation.gives_rows { answering.await } else { tokio::spawn(answering).await? }
    };
    let outcome = outcome.await;
    timer.observe_duration();
    let code = outcome.as_ref().map_or_else(|error| error.code.name(), |_| "ok");
    METRICS.requests.with_label_values(&[operation.id, code]).inc();
    match &outcome {
        Err(error) if error.code.http_status() == 500 => {
            tracing::error!(operation = operation.id, %error, "a request failed")
        }
        Err(_) => tracing::debug!(operation = operation.id, code, "a request was refused"),
        Ok(_) => {}
    }
    outcome.unwrap_or_else(failure)
}

fn json(reply: impl Serialize) -> Result<Response> {
    Ok(axum::Json(reply).into_response())
}

fn failure(error: Error) -> Response {
    let status = StatusCode::from_u16(error.code.http_status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    let header = match error.code {
        _ if error.is_retryable() => Some((RETRY_AFTER, HeaderValue::from_static("1"))),
        ErrorCode::Unauthenticated => Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
        _ => None,
    };
    (status, header.map(|header| [header]), axum::Json(ErrorReply { error })).into_response()
}
