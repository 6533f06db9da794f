//! Encodes the binary records in catalog rows: a version byte, a postcard body, and a CRC-32 of both.

use eddyline_api::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::database::unreadable;

const VERSION: u8 = 1;

pub fn encode(record: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = postcard::to_extend(record, vec![VERSION]).map_err(Error::internal)?;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Ok(bytes)
}

/// `name` describes the record in error messages.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    let checked = bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
    match checked.and_then(|(body, _)| body.split_first()) {
        Some((&VERSION, body)) => postcard::from_bytes(body).map_err(|error| unreadable(name, error)),
        Some((version, _)) => {
            Err(Error::unavailable(format!("{name} has format version {version}; run a newer Eddyline")))
        }
        None => Err(unreadable(name, "it fails its checksum")),
    }
}
