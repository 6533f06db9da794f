//! The SQLSTATE codes by which PostgreSQL's clients tell errors apart.

/// Five letters and digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SqlState([u8; 5]);

impl SqlState {
    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

pub const PROTOCOL_VIOLATION: SqlState = SqlState(*b"08P01");
pub const NOT_SUPPORTED: SqlState = SqlState(*b"0A000");
pub const DATA_EXCEPTION: SqlState = SqlState(*b"22000");
pub const OUT_OF_RANGE: SqlState = SqlState(*b"22003");
pub const TIME_OUT_OF_RANGE: SqlState = SqlState(*b"22008");
pub const DIVISION_BY_ZERO: SqlState = SqlState(*b"22012");
pub const NOT_UTF8: SqlState = SqlState(*b"22021");
pub const INVALID_VALUE: SqlState = SqlState(*b"22023");
pub const INVALID_TEXT: SqlState = SqlState(*b"22P02");
pub const INVALID_BINARY: SqlState = SqlState(*b"22P03");
pub const BAD_COPY_FORMAT: SqlState = SqlState(*b"22P04");
pub const NOT_NULL_VIOLATION: SqlState = SqlState(*b"23502");
pub const INVALID_TRANSACTION_STATE: SqlState = SqlState(*b"25000");
pub const READ_ONLY_TRANSACTION: SqlState = SqlState(*b"25006");
pub const UNDEFINED_STATEMENT: SqlState = SqlState(*b"26000");
pub const INVALID_PASSWORD: SqlState = SqlState(*b"28P01");
pub const HAS_DEPENDENTS: SqlState = SqlState(*b"2BP01");
pub const UNDEFINED_PORTAL: SqlState = SqlState(*b"34000");
pub const UNDEFINED_SAVEPOINT: SqlState = SqlState(*b"3B001");
pub const UNDEFINED_DATABASE: SqlState = SqlState(*b"3D000");
pub const OUTCOME_UNKNOWN: SqlState = SqlState(*b"40003");
pub const INVALID_QUERY: SqlState = SqlState(*b"42000");
pub const FORBIDDEN: SqlState = SqlState(*b"42501");
pub const SYNTAX_ERROR: SqlState = SqlState(*b"42601");
pub const DUPLICATE_COLUMN: SqlState = SqlState(*b"42701");
pub const UNDEFINED_COLUMN: SqlState = SqlState(*b"42703");
pub const UNDEFINED_OBJECT: SqlState = SqlState(*b"42704");
pub const WRONG_OBJECT_TYPE: SqlState = SqlState(*b"42809");
pub const UNDEFINED_FUNCTION: SqlState = SqlState(*b"42883");
pub const UNDEFINED_TABLE: SqlState = SqlState(*b"42P01");
pub const DUPLICATE_STATEMENT: SqlState = SqlState(*b"42P05");
pub const DUPLICATE_TABLE: SqlState = SqlState(*b"42P07");
pub const INVALID_DEFINITION: SqlState = SqlState(*b"42P16");
pub const OUT_OF_RESOURCES: SqlState = SqlState(*b"53000");
pub const TOO_MANY_CONNECTIONS: SqlState = SqlState(*b"53300");
pub const LIMIT_EXCEEDED: SqlState = SqlState(*b"53400");
pub const TOO_LARGE: SqlState = SqlState(*b"54000");
pub const OBJECT_IN_USE: SqlState = SqlState(*b"55006");
pub const CANCELED: SqlState = SqlState(*b"57014");
pub const SHUTDOWN: SqlState = SqlState(*b"57P01");
pub const SYSTEM_ERROR: SqlState = SqlState(*b"58000");
pub const UNDEFINED_FILE: SqlState = SqlState(*b"58P01");
pub const INTERNAL_ERROR: SqlState = SqlState(*b"XX000");
pub const DATA_CORRUPTED: SqlState = SqlState(*b"XX001");
