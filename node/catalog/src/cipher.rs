//! What the catalog needs of a table's key.

use eddyline_api::Result;

use crate::StreamId;

/// The prefix of all encrypted text. Text without it is read as plain text, because version 2 of the catalog's format
/// did not encrypt these values.
pub const ENCRYPTED_PREFIX: &str = "\u{1}eddyline-encrypted:";

/// The kind of value that is encrypted. Each kind is encrypted with a different key.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Defaults,
    Read,
    View,
    Mutation,
    Checkpoint(StreamId),
}

/// Encrypts text with one table's data key.
pub trait TextCipher: Sync {
    /// The result starts with [`ENCRYPTED_PREFIX`].
    fn encrypt(&self, purpose: Purpose, text: &str) -> Result<String>;
    /// Text without [`ENCRYPTED_PREFIX`] is returned unchanged.
    fn decrypt(&self, purpose: Purpose, text: &str) -> Result<String>;
}
