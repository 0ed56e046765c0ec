//! Tools to tamper with the files of a folder, real or not. The end-to-end tests use them too.

use apogee_storage::Disk;

/// What befalls one file.
#[derive(Clone, Debug)]
pub enum Harm {
    Flip(usize),
    Shorten(usize),
    Delete,
    /// It trades names with this one.
    Swap(String),
}

/// Every harm to every file: each byte is flipped, but for most of those amid zeros.
pub fn harms(disk: &dyn Disk) -> Vec<(String, Harm)> {
    let (all, mut harms) = (names(disk, ""), Vec::new());
    for name in &all {
        let bytes = contents(disk, name);
        let (length, mut positions) = (bytes.len(), Vec::new());
        for (nth, words) in bytes.chunks(64).enumerate() {
            let end = if words == &[0; 64][..words.len()] {
                usize::from(nth.is_power_of_two())
            } else {
                words.len()
            };
            positions.extend(nth * 64..nth * 64 + end);
        }
        let mut lengths =
            vec![0, 8, 4096, length / 2, length.wrapping_sub(4096), length.wrapping_sub(1)];
        lengths.retain(|&shorter| shorter < length);
        lengths.sort_unstable();
        lengths.dedup();
        let swaps = all.iter().filter(|other| *other > name).cloned().map(Harm::Swap);
        let own = (positions.into_iter().map(Harm::Flip))
            .chain(lengths.into_iter().map(Harm::Shorten))
            .chain(swaps)
            .chain([Harm::Delete]);
        harms.extend(own.map(|harm| (name.clone(), harm)));
    }
    harms
}

impl Harm {
    /// Returns the names of the files that it touched.
    pub fn inflict(&self, disk: &dyn Disk, name: &str) -> Vec<String> {
        let mut touched = vec![name.to_owned()];
        match self {
            Harm::Flip(position) => flip(disk, name, *position),
            Harm::Shorten(length) => {
                let file = disk.open(name).unwrap();
                file.truncate(*length as u64).and_then(|()| file.sync()).unwrap();
            }
            Harm::Delete => disk.remove(name).unwrap(),
            Harm::Swap(other) => {
                for (from, to) in [(name, "aside"), (other, name), ("aside", other)] {
                    disk.rename(from, to).unwrap();
                }
                touched.push(other.clone());
            }
        }
        disk.sync_names().unwrap();
        touched
    }
}

pub fn names(disk: &dyn Disk, ending: &str) -> Vec<String> {
    let mut names = disk.list().unwrap();
    names.retain(|name| name.ends_with(ending));
    names.sort();
    names
}

pub fn contents(disk: &dyn Disk, name: &str) -> Vec<u8> {
    let file = disk.open(name).unwrap();
    let mut bytes = vec![0; file.length().unwrap() as usize];
    file.read(0, &mut bytes).unwrap();
    bytes
}

pub fn overwrite(disk: &dyn Disk, name: &str, position: usize, bytes: &[u8]) {
    let file = disk.open(name).unwrap();
    file.write(position as u64, bytes).unwrap();
    file.sync().unwrap();
}

pub fn flip(disk: &dyn Disk, name: &str, position: usize) {
    let mut byte = [0];
    disk.open(name).unwrap().read(position as u64, &mut byte).unwrap();
    overwrite(disk, name, position, &[byte[0] ^ 1 << (position % 8)]);
}

pub fn position_of(disk: &dyn Disk, name: &str, text: &[u8]) -> usize {
    contents(disk, name).windows(text.len()).position(|window| window == text).unwrap()
}
