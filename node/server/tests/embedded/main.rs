//! The real `eddyline` process in embedded mode, through HTTP.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod access;
mod http;
mod lazy;
mod queries;
mod server;
mod streams;
mod tables;
mod verify;
