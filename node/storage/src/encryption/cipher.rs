//! AES-256-GCM, and the derivation of one key per streamlet and file from a table's data key.

use eddyline_api::{Error, Result};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf;
use ring::rand::{SecureRandom, SystemRandom};

pub const KEY_BYTES: usize = 32;

#[derive(Clone)]
pub struct Key(pub [u8; KEY_BYTES]);

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).map_err(|_| Error::internal("the system has no random numbers"))?;
    Ok(bytes)
}

impl Key {
    pub fn random() -> Result<Self> {
        random().map(Self)
    }

    /// Derives the key for one streamlet or file. Separate keys keep the number of random nonces per key far below
    /// GCM's limit.
    pub fn derive(&self, purpose: &str, id: u64) -> Self {
        let mut key = [0; KEY_BYTES];
        (hkdf::Salt::new(hkdf::HKDF_SHA256, b"eddyline").extract(&self.0))
            .expand(&[purpose.as_bytes(), &id.to_le_bytes()], hkdf::HKDF_SHA256)
            .and_then(|output| output.fill(&mut key))
            .expect("a key is as long as a SHA-256 digest");
        Self(key)
    }

    pub fn cipher(&self) -> Cipher {
        Cipher(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.0).expect("a key has the length for AES-256")))
    }
}

pub struct Cipher(LessSafeKey);

impl Cipher {
    /// Returns the nonce, the ciphertext and the tag, concatenated. `context` is the associated data; `decrypt` needs
    /// the same bytes.
    pub fn encrypt(&self, context: &[u8], plain: &[u8]) -> Result<Vec<u8>> {
        let nonce = random::<NONCE_LEN>()?;
        let mut sealed = Vec::with_capacity(NONCE_LEN + plain.len() + AES_256_GCM.tag_len());
        sealed.extend_from_slice(&nonce);
        sealed.extend_from_slice(plain);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let tag = self.0.seal_in_place_separate_tag(nonce, Aad::from(context), &mut sealed[NONCE_LEN..]);
        sealed.extend_from_slice(tag.map_err(|_| Error::internal("encryption failed"))?.as_ref());
        Ok(sealed)
    }

    /// `None` if the key or `context` is wrong, or if `sealed` was altered.
    pub fn decrypt(&self, context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk::<NONCE_LEN>()?;
        let mut plain = rest.to_vec();
        let length =
            self.0.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), &mut plain).ok()?.len();
        plain.truncate(length);
        Some(plain)
    }
}
