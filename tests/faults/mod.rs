//! What a lone broker keeps through kills, failing disks and steps of the clock.

mod clock_steps;
mod crashes;
pub mod disk_faults;
mod restarts;
