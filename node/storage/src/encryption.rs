//! Encryption at rest.
//!
//! An encrypted table has one random *data key*. The catalog stores it *wrapped*, that is, encrypted with one of the
//! user's keys from the [`Keyring`](keyring::Keyring). Each streamlet and each file is encrypted with its own key,
//! derived from the data key. Rotating the user's key therefore rewraps only the data key, and rewrites no data.

pub(crate) mod cipher;
pub(crate) mod keyring;
pub(crate) mod text;
