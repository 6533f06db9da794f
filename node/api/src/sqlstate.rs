//! The SQLSTATE codes by which PostgreSQL's clients tell errors apart.

use crate::{Cause, Error, ErrorCode};

pub const PROTOCOL_VIOLATION: &str = "08P01";
pub const NOT_SUPPORTED: &str = "0A000";
pub const DATA_EXCEPTION: &str = "22000";
pub const OUT_OF_RANGE: &str = "22003";
pub const DIVISION_BY_ZERO: &str = "22012";
pub const NOT_UTF8: &str = "22021";
pub const INVALID_VALUE: &str = "22023";
pub const INVALID_TEXT: &str = "22P02";
pub const INVALID_BINARY: &str = "22P03";
pub const BAD_COPY_FORMAT: &str = "22P04";
pub const NOT_NULL_VIOLATION: &str = "23502";
pub const INVALID_TRANSACTION_STATE: &str = "25000";
pub const READ_ONLY_TRANSACTION: &str = "25006";
pub const UNDEFINED_STATEMENT: &str = "26000";
pub const HAS_DEPENDENTS: &str = "2BP01";
pub const UNDEFINED_PORTAL: &str = "34000";
pub const UNDEFINED_SAVEPOINT: &str = "3B001";
pub const UNDEFINED_DATABASE: &str = "3D000";
pub const OUTCOME_UNKNOWN: &str = "40003";
pub const SYNTAX_ERROR: &str = "42601";
pub const DUPLICATE_COLUMN: &str = "42701";
pub const UNDEFINED_COLUMN: &str = "42703";
pub const UNDEFINED_OBJECT: &str = "42704";
pub const WRONG_OBJECT_TYPE: &str = "42809";
pub const UNDEFINED_FUNCTION: &str = "42883";
pub const DUPLICATE_STATEMENT: &str = "42P05";
pub const DUPLICATE_TABLE: &str = "42P07";
pub const TOO_MANY_CONNECTIONS: &str = "53300";
pub const OBJECT_IN_USE: &str = "55006";
pub const CANCELED: &str = "57014";
pub const SHUTDOWN: &str = "57P01";

pub fn of(error: &Error) -> &'static str {
    if let Some(Cause::Sql(state)) = error.cause {
        return state;
    }
    match error.code {
        ErrorCode::InvalidRows => DATA_EXCEPTION,
        ErrorCode::InvalidRequest => INVALID_VALUE,
        ErrorCode::InvalidQuery => "42000",
        ErrorCode::QueryLimitExceeded => "53400",
        ErrorCode::QueryKilled => CANCELED,
        ErrorCode::Unauthenticated => "28P01",
        ErrorCode::Forbidden => "42501",
        ErrorCode::TableNotFound => "42P01",
        ErrorCode::StreamNotFound | ErrorCode::QueryNotFound => UNDEFINED_OBJECT,
        ErrorCode::IncompatibleSchema => "42P16",
        ErrorCode::TooLarge => "54000",
        ErrorCode::KeyUnavailable => "58P01",
        ErrorCode::Overloaded => "53000",
        ErrorCode::DataDamaged => "XX001",
        ErrorCode::Unavailable => "58000",
        _ => "XX000",
    }
}
