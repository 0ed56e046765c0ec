//! Gives any bytes the checksums that `docs/storage-format.md` asks for.

use crc32fast::hash;

pub const BLOCK_BYTES: usize = 4096;
const SEGMENT_HEADER_BYTES: usize = 72;
const FRAME_HEADER_BYTES: usize = 64;
const RUN_HEADER_BYTES: usize = 34;
const FOOTER_BYTES: usize = 72;

fn number(bytes: &[u8], at: usize, width: usize) -> Option<usize> {
    Some(bytes.get(at..at + width)?.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

fn put_crc(bytes: &mut [u8], at: usize, crc: u32) {
    bytes[at..at + 4].copy_from_slice(&crc.to_le_bytes());
}

/// Frames in a segment with this salt, or else on their way to a replica.
pub fn frames(bytes: &mut [u8], salt: Option<u64>) {
    let mut start = 0;
    while let Some(frame) = bytes.get_mut(start..).filter(|rest| rest.len() >= FRAME_HEADER_BYTES) {
        let (header, payload) = frame.split_at_mut(FRAME_HEADER_BYTES);
        let [payload_bytes, preamble_bytes] = [48, 52].map(|at| number(header, at, 4).unwrap());
        if let Some((preamble, bodies)) = payload.split_at_mut_checked(preamble_bytes) {
            if header[60] == 4 {
                runs(preamble, bodies);
            }
            put_crc(header, 56, hash(preamble));
        }
        let site = salt.map_or([0, 0], |salt| [salt, (BLOCK_BYTES + start) as u64]);
        let crc = hash(&[site.map(u64::to_le_bytes).as_flattened(), &header[8..]].concat());
        put_crc(header, 4, crc);
        start += (FRAME_HEADER_BYTES + payload_bytes).next_multiple_of(8);
    }
}

fn runs(preamble: &mut [u8], mut bodies: &[u8]) -> Option<()> {
    let count = number(preamble, 4, 4)?;
    for run in preamble[8..].chunks_exact_mut(RUN_HEADER_BYTES).take(count) {
        put_crc(run, 28, hash(bodies.split_off(..number(run, 24, 4)?)?));
    }
    Some(())
}

/// From its header, and then its frames.
pub fn segment(content: &[u8]) -> Vec<u8> {
    let (header, rest) = content.split_at(content.len().min(SEGMENT_HEADER_BYTES));
    let mut file = header.to_vec();
    file.resize(BLOCK_BYTES, 0);
    let (crc, salt) = (hash(&file[..68]), number(&file, 52, 8).map(|salt| salt as u64));
    put_crc(&mut file, 68, crc);
    file.extend(rest);
    frames(&mut file[BLOCK_BYTES..], salt);
    file.resize(file.len().next_multiple_of(BLOCK_BYTES), 0);
    file
}

pub fn segment_content(file: &[u8]) -> Vec<u8> {
    let end = file.iter().rposition(|&byte| byte != 0).unwrap().next_multiple_of(8) + 8;
    [&file[..SEGMENT_HEADER_BYTES], &file[BLOCK_BYTES..end.min(file.len())]].concat()
}

/// A manifest, a checkpoint or a catalog, from its message.
pub fn document(magic: &[u8], message: &[u8]) -> Vec<u8> {
    let mut file = [magic, &1u32.to_le_bytes(), message].concat();
    file.extend(hash(&file).to_le_bytes());
    file
}

pub fn document_content(file: &[u8]) -> Vec<u8> {
    file[12..file.len() - 4].to_vec()
}

/// From its footer, and then its body. The two are apart by a multiple of 8, as the fields are.
pub fn index(content: &[u8]) -> Vec<u8> {
    let (footer, body) = content.split_at(content.len().min(FOOTER_BYTES));
    let mut footer = footer.to_vec();
    footer.resize(FOOTER_BYTES, 0);
    footer.rotate_left(4);
    let crc = hash(&footer[..68]);
    put_crc(&mut footer, 68, crc);
    let table = body.chunks(BLOCK_BYTES).flat_map(|page| hash(page).to_le_bytes());
    body.iter().copied().chain(table).chain(footer).collect()
}

pub fn index_content(file: &[u8]) -> Vec<u8> {
    let mut footer = file[file.len() - FOOTER_BYTES..].to_vec();
    let body = &file[..number(&footer, 60, 8).unwrap()];
    footer.rotate_right(4);
    [&footer, body].concat()
}
