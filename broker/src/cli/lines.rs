//! Splits input into lines, a whole read at a time.
//!
//! A line ends with LF or CRLF, or with the input. A UTF-8 byte order mark at the start is dropped,
//! and every other byte is kept. The buffer holds one read and one unfinished line, and no more.

use std::io::{self, Read};

const READ_BYTES: usize = 512 << 10;
const UTF8_MARK: &[u8] = b"\xEF\xBB\xBF";
const UTF16_MARKS: [&[u8]; 2] = [b"\xFF\xFE", b"\xFE\xFF"];

#[derive(Debug, thiserror::Error)]
pub enum LinesError {
    #[error(
        "line {number} is longer than the broker's limit of {limit_bytes} bytes; \
         split it, or start the broker with a larger --max-message-size"
    )]
    TooLong { number: u64, limit_bytes: usize },
    #[error("the input is UTF-16; convert it first, as with `iconv -f UTF-16 -t UTF-8`")]
    Utf16,
    #[error("cannot read standard input: {0}")]
    Read(io::Error),
}

#[derive(Debug)]
pub struct Lines<R> {
    input: R,
    limit_bytes: usize,
    /// Begins with the unfinished line.
    buffer: Vec<u8>,
    unfinished_bytes: usize,
    /// Of the unfinished line, counted from 1.
    number: u64,
}

impl<R: Read> Lines<R> {
    pub fn new(input: R, limit_bytes: usize) -> Self {
        Self { input, limit_bytes, buffer: Vec::new(), unfinished_bytes: 0, number: 1 }
    }

    /// Reads once, and passes `each` the number and bytes of every line that this finished, also
    /// of those before an error. Returns whether more input may follow.
    pub fn read(&mut self, mut each: impl FnMut(u64, &[u8])) -> Result<bool, LinesError> {
        let seen = self.unfinished_bytes;
        if self.buffer.len() < seen + READ_BYTES {
            self.buffer.resize(seen + READ_BYTES, 0);
        }
        let filled = match self.input.read(&mut self.buffer[seen..seen + READ_BYTES]) {
            Ok(read_bytes) => seen + read_bytes,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(true),
            Err(error) => return Err(LinesError::Read(error)),
        };
        if filled == seen {
            let last = self.check(&self.buffer[..filled])?;
            if !last.is_empty() {
                each(self.number, last);
            }
            return Ok(false);
        }

        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &self.buffer[seen..filled]).map(|at| seen + at) {
            each(self.number, self.check(without_return(&self.buffer[start..end]))?);
            self.number += 1;
            start = end + 1;
        }
        if filled - start > UTF8_MARK.len() {
            self.check(without_return(&self.buffer[start..filled]))?;
        }
        self.buffer.copy_within(start..filled, 0);
        self.unfinished_bytes = filled - start;
        Ok(true)
    }

    fn check<'a>(&self, mut line: &'a [u8]) -> Result<&'a [u8], LinesError> {
        if self.number == 1 {
            if UTF16_MARKS.iter().any(|mark| line.starts_with(mark)) {
                return Err(LinesError::Utf16);
            }
            line = line.strip_prefix(UTF8_MARK).unwrap_or(line);
        }
        if line.len() > self.limit_bytes {
            return Err(LinesError::TooLong { number: self.number, limit_bytes: self.limit_bytes });
        }
        Ok(line)
    }
}

fn without_return(line: &[u8]) -> &[u8] {
    line.strip_suffix(b"\r").unwrap_or(line)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives its bytes a few at a time, as a slow pipe does.
    struct Trickle<'a>(&'a [u8], fastrand::Rng);

    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut buffer[..self.1.usize(1..12)])
        }
    }

    fn split(input: impl Read, limit_bytes: usize) -> (Vec<String>, Option<LinesError>) {
        let (mut lines, mut found) = (Lines::new(input, limit_bytes), Vec::new());
        loop {
            let more = lines.read(|number, line| {
                found.push(line.escape_ascii().to_string());
                assert_eq!(number, found.len() as u64);
            });
            if !matches!(more, Ok(true)) {
                return (found, more.err());
            }
        }
    }

    #[test]
    fn lines_are_the_same_however_the_input_is_cut_marked_or_ended() {
        let inputs: [&[u8]; 4] = [
            b"12345\n\na\rb\n\xff 6\n",
            b"12345\n\na\rb\n\xff 6",
            b"12345\r\n\r\na\rb\r\n\xff 6\r\n",
            b"\xEF\xBB\xBF12345\r\n\na\rb\n\xff 6\n",
        ];
        for (input, seed) in inputs.into_iter().cycle().zip(0..100) {
            let (lines, error) = split(Trickle(input, fastrand::Rng::with_seed(seed)), 5);
            assert_eq!(lines, ["12345", "", r"a\rb", r"\xff 6"], "seed {seed}: {error:?}");
            assert!(error.is_none(), "seed {seed}: {error:?}");
        }
    }

    #[test]
    fn empty_input_has_no_lines_even_with_a_byte_order_mark() {
        for input in [&b""[..], UTF8_MARK] {
            assert!(matches!(split(input, 5), (lines, None) if lines.is_empty()));
        }
    }

    #[test]
    fn an_endless_line_is_refused_by_number_after_the_lines_before_it() {
        let (lines, error) = split(b"one\ntwo\n".chain(io::repeat(b'x')), 3 * READ_BYTES);
        assert_eq!(lines, ["one", "two"]);
        assert!(matches!(error, Some(LinesError::TooLong { number: 3, .. })), "{error:?}");
    }

    #[test]
    fn utf16_is_refused_before_any_line() {
        for input in [&b"\xFF\xFEa\0\n\0"[..], b"\xFE\xFF\0a\0\n", b"\xFF\xFE"] {
            assert!(
                matches!(split(input, 100), (lines, Some(LinesError::Utf16)) if lines.is_empty())
            );
        }
    }
}
