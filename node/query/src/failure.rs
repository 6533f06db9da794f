//! Our errors through DataFusion and back.

use datafusion::error::DataFusionError;
use eddyline_api::{Error, ErrorCode};

use crate::sql::TARGET_SCHEMA;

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
        fault => {
            Error::invalid_query(format!("{:.2000}", fault.strip_backtrace().replace(&format!("{TARGET_SCHEMA}."), "")))
        }
    }
}
