//! Takes any bytes through each parser that is our own, and checks what must hold of the result.
//!
//! `fuzz/run` drives these checks with libFuzzer, and the tests with a fixed seed. No other build
//! has them. Checksums are made to fit before a parser sees the bytes, so that they hide nothing.

mod batches;
mod filters;
#[cfg(test)]
mod findings;
mod heap;
mod ledger;
mod mutation;
mod receipts;
mod sealing;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use batches::{check_stored, in_pieces};
pub use mutation::mutate;

use crate::{remoting::fuzzing as remoting, rocketmq::fuzzing as rocketmq};

/// Parsers that are fuzzed together. An input's first byte chooses one, and its variant.
#[derive(Debug)]
pub struct Target(&'static [Parser]);

pub const ENTRIES: Target =
    Target(&[store::PACKED_ENTRIES, store::SEGMENTS, store::MANIFEST, ledger::RECORDS]);
pub const INDEXES: Target = Target(&[store::INDEXES]);
pub const CHECKPOINTS: Target = Target(&[store::CHECKPOINTS, store::CATALOGS, ledger::STATE]);
pub const BATCHES: Target = Target(&[
    batches::MESSAGES,
    batches::INTAKE,
    batches::STREAMS,
    batches::IMPORTS,
    batches::LINES,
    rocketmq::FRAMING,
    rocketmq::MESSAGES,
]);
pub const REMOTING: Target = Target(&[remoting::HEADERS, remoting::SENDS]);
pub const FILTERS: Target = Target(&[filters::SQL, filters::TAGS, filters::PATTERNS]);
pub const RECEIPTS: Target = Target(&[
    receipts::RECEIPTS,
    receipts::BASIC,
    receipts::ADDRESSES,
    rocketmq::HANDLES,
    rocketmq::SIGNATURES,
]);

#[derive(Debug)]
pub(crate) struct Parser {
    pub name: &'static str,
    /// Sound inputs, each with its variant.
    pub seeds: fn() -> Vec<(u8, Vec<u8>)>,
    /// Whether the input was accepted. Panics if a promise is broken.
    pub check: fn(variant: u8, input: &[u8]) -> bool,
    /// How much heap it may take besides a multiple of its input.
    pub heap_bytes: usize,
}

/// Enough for any parser that inflates nothing.
pub(crate) const SMALL_HEAP_BYTES: usize = 2 << 20;
/// A body of 16 MiB as it grows, with its copies and the decoder's window.
pub(crate) const INFLATING_HEAP_BYTES: usize = 96 << 20;
/// Two bytes of protobuf can be an empty message of some hundred, in a vector that doubles.
const HEAP_BYTES_PER_INPUT_BYTE: usize = 1024;

impl Target {
    pub fn seeds(&self) -> Vec<Vec<u8>> {
        (0..self.0.len()).flat_map(|nth| self.seeds_of(nth)).collect()
    }

    fn seeds_of(&self, nth: usize) -> Vec<Vec<u8>> {
        let choice = |variant| u8::try_from(usize::from(variant) * self.0.len() + nth).unwrap();
        let seeds = (self.0[nth].seeds)().into_iter();
        seeds.map(|(variant, seed)| [vec![choice(variant)], seed].concat()).collect()
    }

    /// Whether the input was accepted.
    ///
    /// # Panics
    ///
    /// If its parser breaks a promise.
    pub fn check(&self, input: &[u8]) -> bool {
        let Some((&choice, input)) = input.split_first() else { return false };
        let count = self.0.len() as u8;
        self.0[usize::from(choice % count)].accepts(choice / count, input)
    }
}

impl Parser {
    fn accepts(&self, variant: u8, input: &[u8]) -> bool {
        let Self { name, check, heap_bytes, .. } = *self;
        let (is_accepted, peak_bytes) = heap::peak_of(|| check(variant, input));
        assert!(
            peak_bytes <= heap_bytes + HEAP_BYTES_PER_INPUT_BYTE * input.len(),
            "{name}: {} bytes took {peak_bytes} of heap",
            input.len()
        );
        is_accepted
    }
}

/// Seeds of the first variant.
pub(crate) fn plain_seeds<T: AsRef<[u8]>>(
    seeds: impl IntoIterator<Item = T>,
) -> Vec<(u8, Vec<u8>)> {
    seeds.into_iter().map(|seed| (0, seed.as_ref().to_vec())).collect()
}

/// Each seed in each of `count` variants.
pub(crate) fn in_variants(count: u8, seeds: &[Vec<u8>]) -> Vec<(u8, Vec<u8>)> {
    (0..count).flat_map(|variant| seeds.iter().map(move |seed| (variant, seed.clone()))).collect()
}
