//! Encodes the binary records of the catalog, its journal and its backups: a version byte, a postcard body, and a CRC-32 of both.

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
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    decode_or(bytes, name, |fault| unreadable(name, fault))
}

/// Decodes a record that is the whole of the object `name`.
pub fn decode_object<T: DeserializeOwned>(bytes: &[u8], name: &str) -> Result<T> {
    decode_or(bytes, name, |fault| Error::damaged(name, fault))
}

fn decode_or<T: DeserializeOwned>(bytes: &[u8], name: &str, damage: impl Fn(String) -> Error) -> Result<T> {
    let checked = bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
    match checked.and_then(|(body, _)| body.split_first()) {
        Some((&VERSION, body)) => postcard::from_bytes(body).map_err(|error| damage(error.to_string())),
        Some((version, _)) => {
            Err(Error::unavailable(format!("{name} has format version {version}; run a newer Eddyline")))
        }
        None => Err(damage("it fails its checksum".into())),
    }
}
