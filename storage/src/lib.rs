//! The storage of Apogee.
