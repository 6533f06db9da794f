//! Encrypts the short texts that belong to a table but are not rows: column defaults, checkpoints, and the SQL of bulk
//! reads, views and mutations.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use eddyline_api::{Error, Result};
use eddyline_catalog::{ENCRYPTED_PREFIX, Position, Purpose, StreamId, TextCipher};

use super::cipher::{Cipher, Key};

/// The [`TextCipher`] of an encrypted table.
pub struct TextKey(pub(crate) Key);

impl TextKey {
    fn cipher(&self, purpose: Purpose) -> Cipher {
        match purpose {
            Purpose::Defaults => self.0.derive("defaults", 0),
            Purpose::Read => self.0.derive("read", 0),
            Purpose::View => self.0.derive("view", 0),
            Purpose::Mutation => self.0.derive("mutation", 0),
            Purpose::Checkpoint(stream) => self.0.derive("checkpoint", stream.0),
        }
        .cipher()
    }

    pub fn encrypt_checkpoint(&self, stream: StreamId, position: &mut Position) -> Result<()> {
        let encrypted = position.checkpoint.as_ref().map(|text| self.encrypt(Purpose::Checkpoint(stream), text));
        encrypted.transpose().map(|checkpoint| position.checkpoint = checkpoint)
    }

    pub fn decrypt_checkpoint(&self, stream: StreamId, position: &mut Position) -> Result<()> {
        let decrypted = position.checkpoint.as_ref().map(|text| self.decrypt(Purpose::Checkpoint(stream), text));
        decrypted.transpose().map(|checkpoint| position.checkpoint = checkpoint)
    }
}

impl TextCipher for TextKey {
    fn encrypt(&self, purpose: Purpose, text: &str) -> Result<String> {
        Ok(format!("{ENCRYPTED_PREFIX}{}", STANDARD.encode(self.cipher(purpose).encrypt(&[], text.as_bytes())?)))
    }

    fn decrypt(&self, purpose: Purpose, text: &str) -> Result<String> {
        let Some(encoded) = text.strip_prefix(ENCRYPTED_PREFIX) else { return Ok(text.to_owned()) };
        let plain = STANDARD.decode(encoded).ok().and_then(|sealed| self.cipher(purpose).decrypt(&[], &sealed));
        let plain = plain.and_then(|plain| String::from_utf8(plain).ok());
        plain.ok_or_else(|| Error::damaged("the catalog", "an encrypted value cannot be decrypted"))
    }
}
