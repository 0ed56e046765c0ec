//! A share of each fuzz target, from a fixed seed. `FUZZ_ROUNDS` multiplies it.

use std::panic::catch_unwind;

use fastrand::Rng;

use super::*;

/// Mutates the seeds of each parser, and whatever came of them that it accepted.
fn fuzz(target: &Target, rounds: usize) {
    let rounds = rounds * std::env::var("FUZZ_ROUNDS").map_or(1, |times| times.parse().unwrap());
    let mut failures = Vec::new();
    for (nth, Parser { name, .. }) in target.0.iter().enumerate() {
        let (mut inputs, mut random) = (target.seeds_of(nth), Rng::with_seed(nth as u64));
        inputs.iter().for_each(|seed| assert!(target.check(seed), "{name}: {seed:?} is refused"));
        let (mut accepted, mut refused) = (0, 0);
        for _ in 0..rounds {
            let input = mutate(&inputs[random.usize(..inputs.len())], random.u64(..));
            match catch_unwind(|| target.check(&input)) {
                Ok(true) => {
                    accepted += 1;
                    inputs.extend((random.u8(..4) == 0).then_some(input));
                }
                Ok(false) => refused += 1,
                Err(_) => failures.push(format!("{name}: b\"{}\"", input.escape_ascii())),
            }
        }
        assert!(accepted > 0 && refused > 0, "{name}: {accepted} accepted, {refused} refused");
    }
    let shortest = failures.iter().min_by_key(|input| input.len());
    assert!(shortest.is_none(), "{} inputs failed, such as {}", failures.len(), shortest.unwrap());
}

#[test]
fn any_log_is_read_or_refused() {
    fuzz(&ENTRIES, 300);
}

#[test]
fn any_index_is_used_or_rebuilt() {
    fuzz(&INDEXES, 500);
}

#[test]
fn any_checkpoint_is_restored_or_refused() {
    fuzz(&CHECKPOINTS, 300);
}

#[test]
fn any_batch_is_refused_or_reaches_every_consumer() {
    fuzz(&BATCHES, 1000);
}

#[test]
fn any_remoting_frame_is_refused_or_makes_a_sound_record() {
    fuzz(&REMOTING, 5000);
}

#[test]
fn any_filter_is_refused_at_a_place_or_keeps_the_laws_of_logic() {
    fuzz(&FILTERS, 3000);
}

#[test]
fn any_receipt_is_unknown_or_the_one_that_was_given_out() {
    fuzz(&RECEIPTS, 2000);
}
