#![no_main]

apogee_fuzz::target!(INDEXES);
