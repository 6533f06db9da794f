//! Converts between our errors and DataFusion's. Messages for the user speak of SQL, never of Rust types.

use std::io;
use std::panic::AssertUnwindSafe;

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use eddyline_api::sqlstate::{self, SqlState};
use eddyline_api::{Error, ErrorCode, Result};
use eddyline_memory::out_of_memory;
use futures::FutureExt;

/// Wraps our error to carry it through DataFusion. [`from_datafusion`] recovers it unchanged.
pub fn external(error: Error) -> DataFusionError {
    DataFusionError::External(Box::new(error))
}

pub fn from_datafusion(error: DataFusionError) -> Error {
    let mut causes = std::iter::successors(Some(&error as &dyn std::error::Error), |cause| cause.source());
    if let Some(ours) = causes.find_map(|cause| cause.downcast_ref::<Error>()) {
        return ours.clone();
    }
    match error.find_root() {
        DataFusionError::ResourcesExhausted(fault) => {
            out_of_memory(&fault.replace("DiskManager is disabled", "this query may not spill to disk"))
        }
        DataFusionError::IoError(fault) => from_io(fault),
        // A DataFusion optimizer rule failed. Its message describes plan internals, so it is not shown.
        fault @ DataFusionError::Plan(_) if matches!(error, DataFusionError::Context(..)) => not_computable(fault),
        DataFusionError::Plan(message) => refusal(message),
        DataFusionError::Execution(message) => with_state(sqlstate::DATA_EXCEPTION, message),
        // DataFusion's planner met an expression that it cannot run, and its message dumps that expression.
        fault @ DataFusionError::NotImplemented(message) if message.starts_with("Physical plan") => {
            not_computable(fault)
        }
        DataFusionError::NotImplemented(message) => {
            with_state(sqlstate::NOT_SUPPORTED, &format!("this is not supported: {message}"))
        }
        DataFusionError::ArrowError(fault, _) => from_arrow(fault),
        DataFusionError::External(fault) => refusal(&fault.to_string()),
        fault => not_computable(fault),
    }
}

fn from_io(fault: &io::Error) -> Error {
    // `ErrorKind::Other` means that the limit on spill files is reached: DataFusion uses that kind for it, and no OS
    // error has that kind.
    if fault.kind() == io::ErrorKind::Other {
        let message = "the node's queries have spilled all that they may; narrow this one, or raise --spill-bytes or free the disk";
        return Error::new(ErrorCode::QueryLimitExceeded, message);
    }
    Error::unavailable(format!("the query cannot spill to disk: {fault}"))
}

fn from_arrow(fault: &ArrowError) -> Error {
    match fault {
        ArrowError::IoError(_, fault) => from_io(fault),
        ArrowError::DivideByZero => with_state(sqlstate::DIVISION_BY_ZERO, "division by zero"),
        ArrowError::ArithmeticOverflow(_) => with_state(sqlstate::OUT_OF_RANGE, "numeric value out of range"),
        ArrowError::OffsetOverflowError(_) => {
            Error::new(ErrorCode::QueryLimitExceeded, "the values of one batch of rows take over 2 GiB")
        }
        ArrowError::CastError(message) | ArrowError::ParseError(message) => with_state(sqlstate::INVALID_TEXT, message),
        ArrowError::ComputeError(message) => with_state(sqlstate::DATA_EXCEPTION, message),
        fault => not_computable(fault),
    }
}

fn refusal(message: &str) -> Error {
    Error::invalid_query(format!("{message:.2000}"))
}

fn with_state(state: SqlState, message: &str) -> Error {
    Error::sql(state, format!("{message:.2000}"))
}

/// Fails the analysis of a statement with a fault for which PostgreSQL has the SQLSTATE `state`.
pub fn refused<T>(state: SqlState, message: impl std::fmt::Display) -> Result<T, DataFusionError> {
    Err(external(with_state(state, &message.to_string())))
}

pub fn integer_out_of_range() -> DataFusionError {
    external(with_state(sqlstate::OUT_OF_RANGE, "integer out of range"))
}

pub fn time_out_of_range(what: &str) -> DataFusionError {
    external(with_state(sqlstate::TIME_OUT_OF_RANGE, &format!("{what} out of range")))
}

/// A generic error for the user. The details go only to the debug log, because they name internal types and may contain
/// values from an encrypted table.
fn not_computable(fault: &dyn std::fmt::Display) -> Error {
    tracing::debug!(%fault, "a query could not be computed");
    with_state(sqlstate::NOT_SUPPORTED, "this combination of functions, types and clauses is not supported")
}

/// Turns a panic in `work` into an error, so that only this query fails. The panic hook has already logged it.
pub async fn without_panic<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let outcome = AssertUnwindSafe(work).catch_unwind().await;
    outcome.unwrap_or_else(|_| Err(Error::internal("the query met a fault in the server, whose log has the details")))
}
