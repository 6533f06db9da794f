//! The only caller of serde_yaml, which is archived upstream.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// Parses one YAML document. The error names the key at fault.
pub fn from_yaml<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_yaml::from_slice(without_mark(text)).map_err(Error::invalid_request)
}

/// Likewise, but the error quotes nothing. It gives the place, and what was `expected`.
pub fn from_secret_yaml<T: DeserializeOwned>(text: &[u8], expected: &str) -> Result<T> {
    serde_yaml::from_slice(without_mark(text)).map_err(|error| {
        let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
        Error::invalid_request(format!("it is malformed{}; write {expected}", place.unwrap_or_default()))
    })
}

/// Parses each document of a file.
pub fn documents<T: DeserializeOwned>(text: &[u8]) -> Result<Vec<T>> {
    let parse = |document| T::deserialize(document).map_err(Error::invalid_request);
    serde_yaml::Deserializer::from_slice(without_mark(text)).map(parse).collect()
}

pub fn to_yaml(value: &impl Serialize) -> Result<String> {
    serde_yaml::to_string(value).map_err(Error::internal)
}

fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text)
}
