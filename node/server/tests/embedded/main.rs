//! End-to-end tests of a real `eddyline` process in embedded mode, through HTTP.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod access;
mod changes;
mod differential;
mod dynamic_filters;
mod fast_paths;
mod http;
mod keys;
mod layers;
mod lazy;
mod logs;
mod model;
mod queries;
mod reads;
mod server;
mod shapes;
mod shippers;
mod streams;
mod system;
mod tables;
mod tail;
mod verify;
