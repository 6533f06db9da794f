//! `LIMIT n BY` and `WITH TIES`, which DataFusion refuses. Each becomes a call at the end of the ORDER BY, where its
//! names are resolved like those of a sort key. `markers::expand` takes it from there.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use eddyline_api::{Error, Result};
use serde_json::{Map, Value};

use super::tokens::{keyword, last_of};
use crate::markers::{self, LIMIT_BY, WITH_TIES};

/// A clause that was recognized.
struct Clause {
    marker: &'static str,
    count: Token,
    offset: Token,
    /// Where the expressions after BY begin, and where the clause ends.
    keys_from: usize,
    end: usize,
}

pub fn mark(tokens: &mut Vec<TokenWithSpan>, params: &Map<String, Value>) -> Result<()> {
    let mut position = 0;
    while position < tokens.len() {
        if let Some(clause) = (Cursor { tokens, position }).clause() {
            let keys = &tokens[clause.keys_from..clause.end];
            let is_sorted = last_of(&tokens[..position], &[Keyword::SELECT, Keyword::ORDER]) == Some(Keyword::ORDER);
            if clause.marker == WITH_TIES && !is_sorted {
                return Err(Error::invalid_query("WITH TIES needs an ORDER BY"));
            }
            if keys.iter().any(|token| keyword(token) == Keyword::SELECT) {
                return Err(Error::invalid_query("LIMIT BY takes no subquery; select it under a name first"));
            }
            let lead = if is_sorted {
                vec![Token::Comma]
            } else {
                vec![Token::make_keyword("ORDER"), Token::make_keyword("BY")]
            };
            let bounds =
                markers::bounds_text(whole_number(&clause.count, params)?, whole_number(&clause.offset, params)?);
            let call = [Token::make_word(clause.marker, None), Token::LParen, Token::SingleQuotedString(bounds)];
            let start = lead.into_iter().chain(call).chain((clause.marker == LIMIT_BY).then_some(Token::Comma));
            let mut marked: Vec<_> = start.map(TokenWithSpan::wrap).chain(keys.iter().cloned()).collect();
            marked.push(TokenWithSpan::wrap(Token::RParen));
            tokens.splice(position..clause.end, marked);
        }
        position += 1;
    }
    Ok(())
}

fn whole_number(token: &Token, params: &Map<String, Value>) -> Result<u64> {
    let text = token.to_string();
    let number = text.strip_prefix('$').map_or_else(|| text.parse().ok(), |name| params.get(name)?.as_i64());
    let number = number.and_then(|number| u64::try_from(number).ok());
    number.ok_or_else(|| {
        Error::invalid_query(format!("LIMIT and OFFSET take a whole number, 0 or more, which {text} is not"))
    })
}

struct Cursor<'a> {
    tokens: &'a [TokenWithSpan],
    position: usize,
}

impl Cursor<'_> {
    fn take(&mut self, any_of: &[Keyword]) -> bool {
        let is_next = self.tokens.get(self.position).is_some_and(|token| any_of.contains(&keyword(token)));
        self.position += usize::from(is_next);
        is_next
    }

    fn take_if(&mut self, is_wanted: fn(&Token) -> bool) -> Option<Token> {
        let token = self.tokens.get(self.position).map(|token| token.token.clone()).filter(is_wanted)?;
        self.position += 1;
        Some(token)
    }

    fn number(&mut self) -> Option<Token> {
        self.take_if(|token| matches!(token, Token::Number(..) | Token::Placeholder(_)))
    }

    fn offset(&mut self) -> Option<Token> {
        let offset = self.take(&[Keyword::OFFSET]).then(|| self.number())??;
        self.take(&[Keyword::ROW, Keyword::ROWS]);
        Some(offset)
    }

    fn clause(mut self) -> Option<Clause> {
        let (mut offset, mut count) = (self.offset(), Token::Number("1".into(), false));
        if self.take(&[Keyword::LIMIT]) {
            count = self.number()?;
            if offset.is_none() && self.take_if(|token| *token == Token::Comma).is_some() {
                offset = Some(std::mem::replace(&mut count, self.number()?));
            }
            offset = offset.or_else(|| self.offset());
        } else if self.take(&[Keyword::FETCH]) && self.take(&[Keyword::FIRST, Keyword::NEXT]) {
            count = self.number().unwrap_or(count);
            self.take(&[Keyword::ROW, Keyword::ROWS]);
        } else {
            return None;
        }
        let marker = if self.take(&[Keyword::BY]) {
            LIMIT_BY
        } else if self.take(&[Keyword::WITH]) && self.take(&[Keyword::TIES]) {
            WITH_TIES
        } else {
            return None;
        };
        offset = offset.or_else(|| (marker == WITH_TIES).then(|| self.offset())?);
        let (offset, keys_from) = (offset.unwrap_or(Token::Number("0".into(), false)), self.position);
        Some(Clause {
            marker,
            count,
            offset,
            keys_from,
            end: if marker == LIMIT_BY { self.end_of_keys() } else { keys_from },
        })
    }

    fn end_of_keys(&self) -> usize {
        use Keyword::{EXCEPT, FETCH, INTERSECT, LIMIT, OFFSET, SETTINGS, UNION};
        let mut depth = 0;
        let ends = |token: &TokenWithSpan| {
            depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
            let is_clause = [EXCEPT, FETCH, INTERSECT, LIMIT, OFFSET, SETTINGS, UNION].contains(&keyword(token));
            depth < 0 || (depth == 0 && (is_clause || token.token == Token::SemiColon))
        };
        self.tokens[self.position..].iter().position(ends).map_or(self.tokens.len(), |length| self.position + length)
    }
}
