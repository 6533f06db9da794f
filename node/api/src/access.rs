//! Access tokens and their rights, as a token file lists them.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Error, Result, check_table_name};

/// What a token may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Rights {
    /// Append rows and manage streams, but read no row.
    Append,
    /// Query, and describe tables and streams.
    Read,
    /// All of `append` and `read`, and delete and update rows.
    Write,
    /// All of `write`, and create, change, optimize and drop tables.
    Admin,
}

impl Rights {
    pub fn includes(self, needed: Self) -> bool {
        self >= needed && (self, needed) != (Self::Read, Self::Append)
    }
}

impl fmt::Display for Rights {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// One entry of a token file.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// The token's name in error messages.
    pub name: String,
    pub token: String,
    pub rights: Rights,
    /// The tables that the token may access; `None` means all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tables: Option<Vec<String>>,
}

impl Token {
    pub fn validate(&self) -> Result<()> {
        if self.token.is_empty() || !self.token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid_request(format!("the token {:?} must be ASCII without spaces", self.name)));
        }
        self.tables.iter().flatten().try_for_each(|table| check_table_name(table))
    }
}
