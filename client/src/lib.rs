//! The Rust SDK for Apogee.
