//! Apogee.
