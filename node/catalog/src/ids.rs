//! Typed ids. All kinds come from one counter, so an id is never reused, even for another kind of object.

use std::fmt;

use eddyline_api::Result;
use serde::{Deserialize, Serialize};

use crate::database::{Column, Row, Value};

macro_rules! ids {
    ($($name:ident),+) => {$(
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }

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

ids!(FileId, LeaseId, ServerId, StreamId, StreamletId, TableId);
