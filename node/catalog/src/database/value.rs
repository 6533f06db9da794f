//! The parameters and result rows of statements, and their Rust types.

use std::fmt::Display;

use eddyline_api::{Error, Result};
use serde::{Deserialize, Serialize};
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Column as _, Decode, Postgres, Row as _, Sqlite, Type};

use crate::{FileId, LeaseId, MutationId, ServerId, StreamId, StreamletId, TableId};

/// A statement's parameter, or a value of a stored row. The journal stores this type.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Value {
    Integer(Option<i64>),
    Text(String),
    Bytes(Option<Vec<u8>>),
    /// A NULL that fits a column of any type.
    Null,
}

macro_rules! values {
    ($($value:expr),* $(,)?) => { vec![$($crate::database::Value::from($value)),*] };
}
pub(crate) use values;

impl From<Option<u64>> for Value {
    fn from(number: Option<u64>) -> Self {
        Self::Integer(number.map(|number| i64::try_from(number).unwrap_or(i64::MAX)))
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Some(number).into()
    }
}

impl From<bool> for Value {
    fn from(flag: bool) -> Self {
        u64::from(flag).into()
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        // PostgreSQL rejects text that contains NUL, so replace each NUL with U+FFFD. No stored name contains a NUL, so
        // such text can only be a name that is being looked up. The lookup then finds nothing instead of failing.
        Self::Text(text.replace('\0', "\u{fffd}"))
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<Option<Vec<u8>>> for Value {
    fn from(bytes: Option<Vec<u8>>) -> Self {
        Self::Bytes(bytes)
    }
}

pub(crate) enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

/// Returns the first of `rows`. Use this for a query that always returns a row: an empty result is reported as damage
/// to the catalog.
pub(crate) fn first_row(rows: Vec<Row>) -> Result<Row> {
    rows.into_iter().next().ok_or_else(|| Error::damaged("the catalog", "a row is missing"))
}

impl Row {
    fn decode<T>(&self, name: &str) -> Result<Option<T>>
    where
        T: Type<Sqlite> + Type<Postgres> + for<'a> Decode<'a, Sqlite> + for<'a> Decode<'a, Postgres>,
    {
        let value = match self {
            Self::Sqlite(row) => row.try_get(name),
            Self::Postgres(row) => row.try_get(name),
        };
        value.map_err(|error| unreadable(name, error))
    }

    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Sqlite(row) => row.columns().iter().map(|column| column.name().to_owned()).collect(),
            Self::Postgres(row) => row.columns().iter().map(|column| column.name().to_owned()).collect(),
        }
    }

    /// The column's value, whatever its type.
    pub fn value(&self, name: &str) -> Result<Value> {
        let integer = self.decode(name).map(|integer| integer.map(|integer| Value::Integer(Some(integer))));
        let text = integer.or_else(|_| self.decode(name).map(|text| text.map(Value::Text)));
        Ok(text.or_else(|_| self.decode(name).map(|bytes| Some(Value::Bytes(bytes))))?.unwrap_or(Value::Null))
    }

    pub fn optional<T: Column>(&self, name: &str) -> Result<Option<T>> {
        T::read(self, name)
    }

    pub fn get<T: Column>(&self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| unreadable(name, "it is NULL"))
    }
}

/// A type that a result column can be read as.
pub(crate) trait Column: Sized {
    fn read(row: &Row, name: &str) -> Result<Option<Self>>;
}

pub(crate) fn unreadable(column: &str, fault: impl Display) -> Error {
    Error::damaged("the catalog", format!("cannot read {column}: {fault}"))
}

/// The one of `all` whose name the column holds.
pub(crate) fn named<T: ToString>(row: &Row, column: &str, all: impl IntoIterator<Item = T>) -> Result<T> {
    let name: String = row.get(column)?;
    all.into_iter().find(|value| value.to_string() == name).ok_or_else(|| unreadable(column, name))
}

impl Column for u64 {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        let number: Option<i64> = row.decode(name)?;
        number.map(Self::try_from).transpose().map_err(|error| unreadable(name, error))
    }
}

impl Column for bool {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        Ok(u64::read(row, name)?.map(|flag| flag != 0))
    }
}

impl Column for String {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        row.decode(name)
    }
}

impl Column for Vec<u8> {
    fn read(row: &Row, name: &str) -> Result<Option<Self>> {
        row.decode(name)
    }
}

/// Lets ids be bound to statements and read from rows.
macro_rules! id_columns {
    ($($name:ident),+) => {$(
        impl From<$name> for Value {
            fn from(id: $name) -> Self {
                id.0.into()
            }
        }

        impl From<Option<$name>> for Value {
            fn from(id: Option<$name>) -> Self {
                id.map(|id| id.0).into()
            }
        }

        impl Column for $name {
            fn read(row: &Row, name: &str) -> Result<Option<Self>> {
                Ok(u64::read(row, name)?.map(Self))
            }
        }
    )+};
}

id_columns!(FileId, LeaseId, MutationId, ServerId, StreamId, StreamletId, TableId);
