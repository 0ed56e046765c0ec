//! The Rust SDK.

mod pool;
mod read;
mod send;
mod subscribe;
mod transactions;
