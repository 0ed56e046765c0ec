//! Splits a SQL filter into tokens, each with its place.

use crate::engine::{Result, filter::invalid};

#[derive(Clone, Debug, PartialEq)]
pub enum Token<'a> {
    /// A name or a keyword.
    Word(&'a str),
    Symbol(&'static str),
    Text(String),
    Integer(i64),
    Float(f64),
    End,
}

/// Longest first.
const SYMBOLS: [&str; 11] = ["<>", "<=", ">=", "<", ">", "=", "(", ")", ",", "+", "-"];

/// The tokens of `text` with their byte offsets. The last is [`Token::End`].
pub fn tokens(text: &str) -> Result<Vec<(usize, Token<'_>)>> {
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let at = text.len() - rest.len();
        let (token, bytes) = next(rest).map_err(|cause| invalid(text, at, cause))?;
        tokens.extend(token.map(|token| (at, token)));
        rest = rest[bytes..].trim_start();
    }
    tokens.push((text.len(), Token::End));
    Ok(tokens)
}

/// The token that `rest` begins with, or `None` for a comment, and its length.
fn next(rest: &str) -> std::result::Result<(Option<Token<'_>>, usize), &'static str> {
    let in_name = |letter: char| letter.is_ascii_alphanumeric() || "_$".contains(letter);
    let token = match rest.as_bytes() {
        [b'-', b'-', ..] => return Ok((None, rest.find('\n').unwrap_or(rest.len()))),
        [b'/', b'*', ..] => {
            return Ok((
                None,
                rest[2..].find("*/").ok_or("the comment has no end; close it with */")? + 4,
            ));
        }
        [b'!', b'=', ..] => return Err("write <> for \"not equal\""),
        [b'=', b'=', ..] => return Err("write = for \"equal\""),
        [b'"' | b'`', ..] => return Err("put text in single quotes, and names in none"),
        [b'\'', ..] => text(rest)?,
        [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => number(rest)?,
        _ if rest.starts_with(in_name) => {
            let bytes = rest.find(|letter| !in_name(letter)).unwrap_or(rest.len());
            (Token::Word(&rest[..bytes]), bytes)
        }
        _ => {
            let symbol = SYMBOLS.into_iter().find(|symbol| rest.starts_with(symbol));
            let symbol = symbol.ok_or(
                "this character has no meaning here; a name holds only letters, digits, _ and $, \
                 text goes in plain single quotes, and there is no arithmetic",
            )?;
            (Token::Symbol(symbol), symbol.len())
        }
    };
    Ok((Some(token.0), token.1))
}

fn text(rest: &str) -> std::result::Result<(Token<'static>, usize), &'static str> {
    let mut end = 0;
    // Two quotes in a row stand for one.
    while rest[end..].starts_with('\'') {
        end += rest[end + 1..].find('\'').ok_or("the text has no end; close it with '")? + 2;
    }
    Ok((Token::Text(rest[1..end - 1].replace("''", "'")), end))
}

fn number(rest: &str) -> std::result::Result<(Token<'static>, usize), &'static str> {
    let mut previous = ' ';
    let ends = |letter: char| {
        let signed_exponent = "+-".contains(letter) && "eE".contains(previous);
        previous = letter;
        !(letter.is_ascii_alphanumeric() || letter == '.' || signed_exponent)
    };
    let written = &rest[..rest.find(ends).unwrap_or(rest.len())];
    let digits = written.strip_suffix(['l', 'L']).unwrap_or(written);
    let token = if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        let float = written.parse::<f64>().ok().filter(|float| float.is_finite());
        Token::Float(float.ok_or("this is not a number; write one as 12, 1.5 or 1e3")?)
    } else if digits.len() > 1 && digits.starts_with('0') {
        return Err("an integer has no leading zero; drop it, or put the text in single quotes");
    } else {
        Token::Integer(
            digits
                .parse()
                .map_err(|_| "the integer is too large; write it as a float, such as 1e20")?,
        )
    };
    Ok((token, written.len()))
}
