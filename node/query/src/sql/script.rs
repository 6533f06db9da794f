//! Splits a text into its statements, and tells what each does from its first words. No expression is parsed here.

use eddyline_api::{Error, Result, sqlstate};
use eddyline_formats::postgres::CopyFormat;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, TokenWithSpan};

use super::control::Control;
use super::{Eddyline, Offsets, all_tokens, insert, keyword, syntax_error};

/// PostgreSQL's protocol counts parameters in 16 bits.
const MAX_PARAMETERS: usize = u16::MAX as usize;

#[derive(Debug, Clone)]
pub struct Piece {
    pub text: String,
    pub action: Action,
    /// The highest `n` of any `$n`.
    pub parameters: usize,
}

/// A tag is the start of what PostgreSQL replies when the statement is complete.
#[derive(Debug, Clone)]
pub enum Action {
    /// It returns rows, and changes none.
    Query,
    /// It changes rows, and its result is their number.
    Change {
        tag: &'static str,
    },
    Define {
        tag: String,
    },
    /// `CREATE TABLE … AS`. Its result is the number of rows.
    DefineWithRows,
    CopyIn,
    CopyOut(CopyFormat),
    /// It concerns only the session, and is not for the engine.
    Control(Control),
}

impl Action {
    pub fn writes(&self) -> bool {
        matches!(self, Self::Change { .. } | Self::Define { .. } | Self::DefineWithRows | Self::CopyIn)
    }
}

/// The statements of `text`. Comments and empty statements are left out.
pub fn split(text: &str) -> Result<Vec<Piece>> {
    let (dialect, mut offsets) = (Eddyline::default(), Offsets::new(text));
    let tokens = all_tokens(&dialect, text)?;
    let (mut pieces, mut start) = (Vec::new(), 0);
    for tokens in tokens.split_inclusive(|token| token.token == Token::SemiColon) {
        let end = tokens.last().filter(|last| last.token == Token::SemiColon);
        let tokens = &tokens[..tokens.len() - usize::from(end.is_some())];
        let end = end.map_or(text.len(), |semicolon| offsets.of(semicolon.span.start));
        if !tokens.is_empty() {
            let (action, parameters) = (action(&dialect, tokens)?, highest_parameter(tokens)?);
            pieces.push(Piece { text: text[start..end].trim().to_owned(), action, parameters });
        }
        start = end + 1;
    }
    Ok(pieces)
}

fn highest_parameter(tokens: &[TokenWithSpan]) -> Result<usize> {
    let number = |token: &TokenWithSpan| match &token.token {
        Token::Placeholder(name) => name.strip_prefix('$')?.parse::<usize>().ok(),
        _ => None,
    };
    match tokens.iter().filter_map(number).max().unwrap_or(0) {
        highest @ ..=MAX_PARAMETERS => Ok(highest),
        highest => Err(Error::sql(sqlstate::SYNTAX_ERROR, format!("there is no parameter ${highest}"))),
    }
}

/// Whether the word `AS` comes outside all parentheses.
fn has_outer_as(tokens: &[TokenWithSpan]) -> bool {
    let mut depth = 0;
    tokens.iter().any(|token| {
        depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
        depth == 0 && keyword(token) == Keyword::AS
    })
}

fn action(dialect: &Eddyline, tokens: &[TokenWithSpan]) -> Result<Action> {
    Ok(match keyword(&tokens[0]) {
        Keyword::INSERT => Action::Change { tag: "INSERT 0" },
        Keyword::UPDATE => Action::Change { tag: "UPDATE" },
        Keyword::DELETE => Action::Change { tag: "DELETE" },
        Keyword::TRUNCATE => Action::Define { tag: "TRUNCATE TABLE".to_owned() },
        verb @ (Keyword::CREATE | Keyword::ALTER | Keyword::DROP) => {
            let is_noun = |word: &Keyword| [Keyword::TABLE, Keyword::VIEW, Keyword::INDEX].contains(word);
            let noun = tokens.iter().map(keyword).find(is_noun).unwrap_or(Keyword::TABLE);
            match verb == Keyword::CREATE && noun == Keyword::TABLE && has_outer_as(tokens) {
                true => Action::DefineWithRows,
                false => Action::Define { tag: format!("{verb:?} {noun:?}") },
            }
        }
        Keyword::COPY => {
            let is_output =
                |pair: &[TokenWithSpan]| [&pair[0], &pair[1]].map(keyword) == [Keyword::TO, Keyword::STDOUT];
            let Some(position) = tokens.windows(2).rposition(is_output) else { return Ok(Action::CopyIn) };
            let mut parser = Parser::new(dialect).with_tokens_with_locations(tokens[position + 2..].to_vec());
            Action::CopyOut(insert::parse_format(&mut parser).map_err(syntax_error)?)
        }
        _ if tokens[0].to_string().eq_ignore_ascii_case("undo") => Action::Change { tag: "UNDO MUTATION" },
        _ if tokens[0].to_string().eq_ignore_ascii_case("undrop") => Action::Define { tag: "UNDROP TABLE".to_owned() },
        _ => Control::parse(tokens)?.map_or(Action::Query, Action::Control),
    })
}
