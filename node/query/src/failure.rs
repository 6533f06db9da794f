//! Our errors through DataFusion and back.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use eddyline_api::{Error, ErrorCode};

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
            let message = format!("the query needs too much memory; raise max_memory_usage or narrow it ({fault})");
            Error::new(ErrorCode::QueryLimitExceeded, message)
        }
        fault @ DataFusionError::IoError(_) => Error::unavailable(format!("the query cannot spill to disk: {fault}")),
        DataFusionError::Plan(message) | DataFusionError::Execution(message) => refusal(message),
        DataFusionError::NotImplemented(message) => refusal(&format!("this is not supported: {message}")),
        DataFusionError::ArrowError(fault, _) => refusal(&arrow_message(fault)),
        fault => refusal(&fault.strip_backtrace()),
    }
}

fn arrow_message(fault: &ArrowError) -> String {
    match fault {
        ArrowError::DivideByZero => "division by zero".to_owned(),
        other => other.to_string(),
    }
}

fn refusal(message: &str) -> Error {
    Error::invalid_query(format!("{message:.2000}"))
}
