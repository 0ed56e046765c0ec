//! The store as its caller sees it, on a faulty disk and on real files.

mod cleaning;
mod crashes;
mod damage;
mod every_harm;
mod failures;
mod files;
mod harm;
mod model;
mod queries;
mod replication;
mod rig;
mod snapshots;
