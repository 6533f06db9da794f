//! Reads and writes YAML. serde_yaml is archived upstream, so only this module calls it.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, decode_text};

/// Parses one YAML document. The error names the key at fault.
pub fn from_yaml<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_yaml::from_str(&decode_text(text)?).map_err(Error::invalid_request)
}

/// Like [`from_yaml`], but for a file that holds secrets, so the error never quotes the input. The error gives only the
/// line, the column and the text `expected`, which should say what a valid file looks like.
pub fn from_secret_yaml<T: DeserializeOwned>(text: &[u8], expected: &str) -> Result<T> {
    serde_yaml::from_str(&decode_text(text)?).map_err(|error| {
        let place = error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
        Error::invalid_request(format!("it is malformed{}; write {expected}", place.unwrap_or_default()))
    })
}

/// Parses every document of a multi-document file.
pub fn documents<T: DeserializeOwned>(text: &[u8]) -> Result<Vec<T>> {
    let parse = |document| T::deserialize(document).map_err(Error::invalid_request);
    serde_yaml::Deserializer::from_str(&decode_text(text)?).map(parse).collect()
}

pub fn to_yaml(value: &impl Serialize) -> Result<String> {
    serde_yaml::to_string(value).map_err(Error::internal)
}
