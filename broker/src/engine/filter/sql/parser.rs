//! Parses a SQL filter by recursive descent. `docs/filters.md` gives the grammar.

use std::cmp::Ordering;

use super::{
    Expr, Search,
    lexer::{Token, tokens},
};
use crate::engine::{Error, Result, filter::invalid};

/// Bounds the recursion of parsing, evaluating and dropping a filter.
const DEPTH_MAX: usize = 64;
const KEYWORDS: [&str; 12] = [
    "and",
    "or",
    "not",
    "is",
    "null",
    "true",
    "false",
    "between",
    "in",
    "contains",
    "startswith",
    "endswith",
];

pub fn parse(text: &str) -> Result<Expr> {
    let mut parser = Parser { text, tokens: tokens(text)?, next: 0, depth: 0 };
    let expr = parser.or()?;
    match parser.peek() {
        Token::End => parser.condition(expr, 0),
        Token::Word(word) if word.eq_ignore_ascii_case("like") => {
            Err(parser.error("there is no LIKE; use CONTAINS, STARTSWITH or ENDSWITH"))
        }
        _ => Err(parser.error("expected AND, OR, a comparison or the end")),
    }
}

struct Parser<'a> {
    text: &'a str,
    tokens: Vec<(usize, Token<'a>)>,
    next: usize,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn or(&mut self) -> Result<Expr> {
        self.series("or", Self::and, Expr::Any)
    }

    fn and(&mut self) -> Result<Expr> {
        self.series("and", Self::equality, Expr::All)
    }

    fn series(
        &mut self,
        joint: &str,
        term: fn(&mut Self) -> Result<Expr>,
        join: fn(Vec<Expr>) -> Expr,
    ) -> Result<Expr> {
        let mut terms = vec![(self.next, term(self)?)];
        while self.eat(joint) {
            terms.push((self.next, term(self)?));
        }
        if terms.len() == 1 {
            return Ok(terms.remove(0).1);
        }
        terms
            .into_iter()
            .map(|(at, term)| self.condition(term, at))
            .collect::<Result<_>>()
            .map(join)
    }

    fn equality(&mut self) -> Result<Expr> {
        let depth = self.depth;
        let mut left = self.comparison()?;
        loop {
            let at = self.next;
            left = if self.eat("is") {
                let negated = self.eat("not");
                self.expect("null", "expected NULL or NOT NULL after IS")?;
                not_if(negated, Expr::IsNull(left.into()))
            } else if self.eat("=") || self.eat("<>") {
                let sides = [left, self.comparison()?];
                if sides.contains(&Expr::Null) {
                    return Err(
                        self.error_at(at, "nothing equals NULL; write IS NULL or IS NOT NULL")
                    );
                }
                not_if(self.tokens[at].1 == Token::Symbol("<>"), Expr::Equal(sides.into()))
            } else {
                self.depth = depth;
                return Ok(left);
            };
            self.descend()?;
        }
    }

    fn comparison(&mut self) -> Result<Expr> {
        use Ordering::{Greater, Less};
        let (start, depth) = (self.next, self.depth);
        let mut left = self.unary()?;
        loop {
            let orders = [
                (">", Greater, false),
                ("<", Less, false),
                (">=", Less, true),
                ("<=", Greater, true),
            ];
            let searches = [
                ("contains", Search::Contains),
                ("startswith", Search::StartsWith),
                ("endswith", Search::EndsWith),
            ];
            left = if let Some((_, order, negated)) =
                orders.into_iter().find(|(symbol, ..)| self.eat(symbol))
            {
                Expr::Ordered([self.orderable(left, start)?, self.bound()?].into(), order, negated)
            } else {
                let negated = self.eat("not");
                if self.eat("between") {
                    not_if(negated, self.between(left, start)?)
                } else if self.eat("in") {
                    not_if(negated, self.within(left, start)?)
                } else if let Some((_, search)) =
                    searches.into_iter().find(|(word, _)| self.eat(word))
                {
                    Expr::Search(left.into(), search, self.text()?, negated)
                } else if negated {
                    return Err(self.error(
                        "expected BETWEEN, IN, CONTAINS, STARTSWITH or ENDSWITH after NOT",
                    ));
                } else {
                    self.depth = depth;
                    return Ok(left);
                }
            };
            self.descend()?;
        }
    }

    fn between(&mut self, subject: Expr, start: usize) -> Result<Expr> {
        let subject = self.orderable(subject, start)?;
        let (at, low) = (self.next, self.bound()?);
        self.expect("and", "expected AND between the two bounds")?;
        let high = self.bound()?;
        let number = |bound: &Expr| match *bound {
            Expr::Int(number) => Some(f64::from(number)),
            Expr::Long(number) => Some(number as f64),
            Expr::Float(number) => Some(number),
            _ => None,
        };
        if number(&low).zip(number(&high)).is_some_and(|(low, high)| low > high) {
            return Err(self.error_at(at, "the bounds are reversed; put the lower one first"));
        }
        Ok(Expr::Between([subject, low, high].into()))
    }

    fn within(&mut self, subject: Expr, start: usize) -> Result<Expr> {
        if !matches!(subject, Expr::Tag | Expr::Keys | Expr::Property(_)) {
            return Err(self.error_at(start, "expected a property's name before IN"));
        }
        self.expect("(", "expected ( after IN")?;
        let mut texts = std::collections::BTreeSet::from([self.text()?]);
        while self.eat(",") {
            texts.insert(self.text()?);
        }
        self.expect(")", "expected , or )")?;
        Ok(Expr::In(subject.into(), texts))
    }

    fn bound(&mut self) -> Result<Expr> {
        let (at, bound) = (self.next, self.unary()?);
        self.orderable(bound, at)
    }

    fn unary(&mut self) -> Result<Expr> {
        self.descend()?;
        let expr = if self.eat("+") {
            self.unary()?
        } else if self.eat("-") {
            match self.unary()? {
                Expr::Int(number) => Expr::Int(-number),
                Expr::Long(number) => Expr::Long(-number),
                Expr::Float(number) => Expr::Float(-number),
                _ => Expr::Negated,
            }
        } else if self.eat("not") {
            let (at, inner) = (self.next, self.unary()?);
            Expr::Not(self.condition(inner, at)?.into())
        } else if self.eat("(") {
            let inner = self.or()?;
            self.expect(")", "expected AND, OR, a comparison or )")?;
            inner
        } else {
            self.atom()?
        };
        self.depth -= 1;
        Ok(expr)
    }

    fn atom(&mut self) -> Result<Expr> {
        let expr = match *self.peek() {
            Token::Text(ref text) => Expr::Text(text.clone()),
            Token::Integer(number) => i32::try_from(number).map_or(Expr::Long(number), Expr::Int),
            Token::Float(number) => Expr::Float(number),
            Token::Word("TAGS") => Expr::Tag,
            Token::Word("KEYS") => Expr::Keys,
            Token::Word(word) => match &*word.to_ascii_lowercase() {
                "true" => Expr::Bool(true),
                "false" => Expr::Bool(false),
                "null" => Expr::Null,
                keyword if KEYWORDS.contains(&keyword) => {
                    return Err(self.error("expected a name or a value, not a keyword"));
                }
                _ => Expr::Property(word.into()),
            },
            Token::Symbol(_) | Token::End => {
                return Err(self.error("expected a name or a value, as in region = 'eu'"));
            }
        };
        self.next += 1;
        Ok(expr)
    }

    fn text(&mut self) -> Result<String> {
        let Token::Text(text) = self.peek().clone() else {
            return Err(self.error("expected text in single quotes"));
        };
        self.next += 1;
        Ok(text)
    }

    /// Checks that `expr`, which began at token `at`, can be true or false.
    fn condition(&self, expr: Expr, at: usize) -> Result<Expr> {
        match expr {
            Expr::Int(_) | Expr::Long(_) | Expr::Float(_) | Expr::Text(_) | Expr::Negated => {
                Err(self.error_at(at, "expected a condition, such as qty > 10"))
            }
            _ => Ok(expr),
        }
    }

    fn orderable(&self, expr: Expr, at: usize) -> Result<Expr> {
        match expr {
            Expr::Text(_) | Expr::Bool(_) | Expr::Null => {
                Err(self.error_at(at, "only numbers have an order; write a number, without quotes"))
            }
            _ => Ok(expr),
        }
    }

    fn descend(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > DEPTH_MAX {
            return Err(self.error(&format!("it is nested more than {DEPTH_MAX} deep; flatten it")));
        }
        Ok(())
    }

    fn peek(&self) -> &Token<'a> {
        &self.tokens[self.next].1
    }

    /// Takes the next token if it is this symbol or keyword.
    fn eat(&mut self, wanted: &str) -> bool {
        let found = matches!(self.peek(), Token::Word(own) | Token::Symbol(own) if own.eq_ignore_ascii_case(wanted));
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, wanted: &str, otherwise: &str) -> Result<()> {
        if self.eat(wanted) { Ok(()) } else { Err(self.error(otherwise)) }
    }

    fn error(&self, cause: &str) -> Error {
        self.error_at(self.next, cause)
    }

    fn error_at(&self, token: usize, cause: &str) -> Error {
        invalid(self.text, self.tokens[token].0, cause)
    }
}

fn not_if(negated: bool, expr: Expr) -> Expr {
    if negated { Expr::Not(expr.into()) } else { expr }
}
