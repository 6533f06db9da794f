//! The only caller of serde_yaml, which is archived upstream.

use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Parses one YAML document. The error names the key at fault.
pub fn from_yaml<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_yaml::from_slice(text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text)).map_err(Error::invalid_request)
}
