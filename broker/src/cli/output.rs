//! Tables for people, JSON for programs and names for shell loops.
//!
//! Text that users wrote never reaches a terminal raw: a control character in a tag or a body could
//! move the cursor or forge a row, so it is shown as an escape.

use std::{
    fmt::{Display, Write as _},
    io::{self, Write},
    time::Duration,
};

use anyhow::Result;
use apogee_broker::engine::limits::spelled;
use serde_json::Value;
use tabwriter::TabWriter;

/// The reader of standard output has gone.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub struct OutputClosed;

/// Explains a failed write to standard output.
pub fn write_error(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => OutputClosed.into(),
        _ => anyhow::Error::new(error).context("cannot write to standard output"),
    }
}

/// Prints one line on standard output.
pub fn line(text: impl Display) -> Result<()> {
    writeln!(io::stdout(), "{}", escape(text.to_string())).map_err(write_error)
}

/// Prints one line on standard error, where a failure has nowhere to be reported.
pub fn note(text: impl Display) {
    writeln!(io::stderr(), "{}", escape(text.to_string())).ok();
}

pub fn json(value: &Value) -> Result<()> {
    format!("{value:#}").lines().try_for_each(line)
}

/// Writes control characters as JSON does, so that escaped JSON keeps its meaning, and bytes that
/// are not UTF-8 as `\xNN`.
pub fn escape(text: impl AsRef<[u8]>) -> String {
    let mut escaped = String::new();
    for chunk in text.as_ref().utf8_chunks() {
        for character in chunk.valid().chars() {
            let reorders_text =
                matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
            match character {
                '\n' | '\r' | '\t' => escaped.extend(character.escape_default()),
                _ if character.is_control() || reorders_text => {
                    write!(escaped, "\\u{:04x}", u32::from(character)).ok();
                }
                _ => escaped.push(character),
            }
        }
        escaped.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    escaped
}

/// Rows of cells, printed in aligned columns.
#[derive(Debug, Default)]
pub struct Table {
    text: String,
}

impl Table {
    pub fn with_header(header: &[&str]) -> Self {
        Self { text: header.join("\t") + "\n" }
    }

    /// An empty cell is shown as `-`.
    pub fn row(&mut self, cells: &[&dyn Display]) {
        let cells = cells.iter().map(|cell| escape(cell.to_string()));
        let cells = cells.map(|cell| if cell.is_empty() { "-".into() } else { cell });
        self.text += &cells.collect::<Vec<_>>().join("\t");
        self.text.push('\n');
    }

    /// Adds the row `name: value`, unless the value is empty.
    pub fn field(&mut self, name: &str, value: impl Display) {
        let value = value.to_string();
        if !value.is_empty() {
            self.row(&[&format_args!("{name}:"), &value]);
        }
    }

    pub fn print(&self) -> Result<()> {
        let mut columns = TabWriter::new(io::stdout().lock());
        columns.write_all(self.text.as_bytes()).and_then(|()| columns.flush()).map_err(write_error)
    }

    /// Prints it after a blank line, unless it has nothing but a header.
    pub fn print_section(&self) -> Result<()> {
        if self.text.lines().nth(1).is_none() {
            return Ok(());
        }
        line("")?;
        self.print()
    }
}

/// How a command prints one result.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Reports what a command did.
    pub fn report(self, sentence: impl Display, value: Value) -> Result<()> {
        if self.json { json(&value) } else { line(sentence) }
    }
}

/// Something that an `ls` lists.
pub trait Listed {
    const HEADER: &[&str];
    /// What other commands call it.
    fn name(&self) -> String;
    fn add_row(&self, table: &mut Table);
    fn to_json(&self) -> Value;
}

/// How an `ls` prints its list.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct ListFormat {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print only names or ids, one a line
    #[arg(long, conflicts_with = "json")]
    names: bool,
}

impl ListFormat {
    /// Prints `items`, and says so if there are more than these in all.
    pub fn print<T: Listed>(self, items: &[T], total: u64) -> Result<()> {
        if self.json {
            json(&items.iter().map(T::to_json).collect())?;
        } else if self.names {
            items.iter().map(T::name).try_for_each(line)?;
        } else {
            let mut table = Table::with_header(T::HEADER);
            items.iter().for_each(|item| item.add_row(&mut table));
            table.print()?;
        }
        if total > items.len() as u64 {
            note(format_args!("listed {} of {total}; see --limit", items.len()));
        }
        Ok(())
    }
}

/// "1 message", "2 messages".
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn duration(length_ms: u64) -> String {
    spelled(Duration::from_millis(length_ms))
}

/// RFC 3339 in UTC, which every TIME flag accepts.
pub fn time(epoch_ms: u64) -> String {
    match epoch_ms.try_into().map(jiff::Timestamp::from_millisecond) {
        Ok(Ok(timestamp)) => format!("{timestamp:.3}"),
        _ => format!("{epoch_ms} ms after 1970"),
    }
}

/// Turns the name of a protobuf enum's value, such as `FATE_DEAD_LETTERED`, into `dead_lettered`.
pub fn word(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escaping_keeps_text_and_shows_everything_else() {
        assert_eq!(escape("café 訂單 \\ \"7\""), "café 訂單 \\ \"7\"");
        assert_eq!(escape("a\tb\r\n\x1b[2J\u{9b}\u{202e}"), r"a\tb\r\n\u001b[2J\u009b\u202e");
        assert_eq!(escape(b"caf\xe9"), r"caf\xe9");
    }

    #[test]
    fn escaped_json_has_the_same_value() {
        let value = Value::from("\x1b \x7f \u{9b} \u{202e} \\ \n");
        assert_eq!(escape(value.to_string()).parse::<Value>().unwrap(), value);
    }
}
