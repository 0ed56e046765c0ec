//! Histories: what clients of all three protocols saw while the real binary was killed, paused,
//! cut off or robbed of its power, and one checker that judges them.
//!
//! For a longer run, set `FAULT_ROUNDS` and `FAULT_SEED`, and pass `--nocapture` to see the counts.
//! A seed fixes the faults and the clients' choices, but not the timing.

mod bad_drives;
mod bad_histories;
mod checker;
mod clients;
mod drive;
mod faults;
mod fuse;
mod history;
mod kills;
mod power_cuts;
mod workload;
