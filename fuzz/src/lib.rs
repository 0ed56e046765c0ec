//! Joins the checks of `apogee_broker::fuzzing` to libFuzzer.

use std::{fs, path::Path};

use apogee_broker::fuzzing::{self, Target};

/// Defines the entry points of one target.
#[macro_export]
macro_rules! target {
    ($target:ident) => {
        use apogee_broker::fuzzing::$target;

        libfuzzer_sys::fuzz_target!(
            init: $crate::sow(&$target, env!("CARGO_BIN_NAME")),
            |input: &[u8]| {
                $target.check(input);
            }
        );
        libfuzzer_sys::fuzz_mutator!(|input: &mut [u8], size: usize, size_max: usize, seed: u32| {
            $crate::mutate(input, size, size_max, seed)
        });
    };
}

/// Writes the seeds to the corpus, which libFuzzer reads next.
pub fn sow(target: &Target, name: &str) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    fs::create_dir_all(&corpus).expect("the corpus can be written");
    for (nth, seed) in target.seeds().iter().enumerate() {
        fs::write(corpus.join(format!("seed-{nth}")), seed).expect("the corpus can be written");
    }
}

/// Takes turns with libFuzzer's own mutations.
pub fn mutate(input: &mut [u8], size: usize, size_max: usize, seed: u32) -> usize {
    if seed.is_multiple_of(2) {
        return libfuzzer_sys::fuzzer_mutate(input, size, size_max);
    }
    let changed = fuzzing::mutate(&input[..size], seed.into());
    let size = changed.len().min(size_max);
    input[..size].copy_from_slice(&changed[..size]);
    size
}
