//! Small changes to an input. Most of ours are protobuf, where a blind change of length spoils
//! every field around it, so those are also changed field by field.

use fastrand::Rng;
use prost::encoding::{
    DecodeContext, WireType, decode_key, decode_varint, encode_varint, skip_field,
};

/// Makes one change. The first byte, which chooses the parser, stays.
pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    let (choice, rest) = input.split_at(input.len().min(1));
    let random = &mut Rng::with_seed(seed);
    let changed = if random.u8(..8) > 0 { change_field(rest, random) } else { None };
    [choice, &changed.unwrap_or_else(|| change_bytes(rest, random))].concat()
}

/// A number near `old`, or near some limit.
fn edge(old: u64, random: &mut Rng) -> u64 {
    let limit =
        1u128 << random.choice([6, 12, 28, 31, 32, 62, 63, 64, 64]).expect("there are some");
    let near = [old, old, 2, limit as u64][random.usize(..4)];
    near.wrapping_add_signed(random.i64(-2..=2) * random.choice([1, 1, 8]).expect("as above"))
}

fn change_bytes(bytes: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let at = random.usize(..=bytes.len());
    let stretch = at..bytes.len().min(at + random.usize(1..24));
    match random.u8(..8) {
        0 => _ = bytes.drain(stretch),
        1 => {
            let (copy, to) = (bytes[stretch].to_vec(), random.usize(..=bytes.len()));
            bytes.splice(to..to, copy);
        }
        2 => bytes.insert(at, random.u8(..)),
        3 | 4 => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
        _ => {
            let width = if random.bool() { 4 } else { 8 };
            if let Some(field) = bytes.chunks_exact_mut(width).nth(at / width) {
                let old = field.iter().rev().fold(0, |old, &byte| old << 8 | u64::from(byte));
                field.copy_from_slice(&edge(old, random).to_le_bytes()[..width]);
            }
        }
    }
    bytes
}

/// `None` unless `message` is protobuf with a field or more.
fn change_field(mut message: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut fields = Vec::new();
    while !message.is_empty() {
        let field = message;
        let (number, kind) = decode_key(&mut message).ok()?;
        skip_field(kind, number, &mut message, DecodeContext::default()).ok()?;
        fields.push(field[..field.len() - message.len()].to_vec());
    }
    let (at, to) = (random.choice(0..fields.len())?, random.usize(..fields.len()));
    match random.u8(..16) {
        0 => _ = fields.remove(at),
        1 => fields.swap(at, to),
        2 => fields.insert(to, fields[at].clone()),
        3 => fields.insert(to + 1, change_value(&fields[at], random)?),
        4 => {
            // A number that is zero is left out, and can only come about in this way.
            let mut added = vec![random.u8(1..16) << 3];
            encode_varint(edge(0, random), &mut added);
            fields.push(added);
        }
        _ => fields[at] = change_value(&fields[at], random)?,
    }
    Some(fields.concat())
}

fn change_value(field: &[u8], random: &mut Rng) -> Option<Vec<u8>> {
    let mut value = field;
    let (_, kind) = decode_key(&mut value).ok()?;
    let mut changed = field[..field.len() - value.len()].to_vec();
    match kind {
        WireType::Varint => {
            encode_varint(edge(decode_varint(&mut value).ok()?, random), &mut changed)
        }
        WireType::LengthDelimited => {
            decode_varint(&mut value).ok()?;
            let value = change_field(value, random).unwrap_or_else(|| match random.bool() {
                true => change_packed(value, random),
                false => change_bytes(value, random),
            });
            encode_varint(value.len() as u64, &mut changed);
            changed.extend(value);
        }
        WireType::SixtyFourBit => {
            changed.extend(edge(u64::from_le_bytes(value.try_into().ok()?), random).to_le_bytes())
        }
        _ => changed.extend(change_bytes(value, random)),
    }
    Some(changed)
}

fn change_packed(mut numbers: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut changed = Vec::new();
    while let Ok(number) = decode_varint(&mut numbers) {
        encode_varint(
            if random.u8(..3) == 0 { edge(number, random) } else { number },
            &mut changed,
        );
    }
    changed
}
