//! No bytes from a Remoting client may cause a panic, or a record that a consumer cannot decode.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    apogee_broker::remoting::fuzzing::decode(bytes);
});
