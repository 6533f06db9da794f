//! Small parsers that the statements without a query's grammar share.

use sqlparser::ast::Ident;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::references::TableName;
pub use crate::functions::catalog::quote_identifier;

pub type Parsed<T> = Result<T, ParserError>;

/// Marks the message of a statement that is well formed, but not supported.
pub const REFUSED: char = '\u{1}';

pub fn refuse<T>(fault: impl std::fmt::Display) -> Parsed<T> {
    Err(ParserError::ParserError(format!("{REFUSED}{fault}")))
}

/// Consumes the next token if it is `word`, which need not be one of sqlparser's keywords.
pub fn take_word(parser: &mut Parser<'_>, word: &str) -> bool {
    take_words(parser, &[word])
}

pub fn take_words(parser: &mut Parser<'_>, words: &[&str]) -> bool {
    let is_at = |(distance, word): (usize, &&str)| {
        matches!(&parser.peek_nth_token_ref(distance).token,
            Token::Word(next) if next.quote_style.is_none() && next.value.eq_ignore_ascii_case(word))
    };
    let is_found = words.iter().enumerate().all(is_at);
    words.iter().filter(|_| is_found).for_each(|_| parser.advance_token());
    is_found
}

/// The name as PostgreSQL keeps it: in lower case, unless it is quoted.
pub fn folded(name: &Ident) -> String {
    if name.quote_style.is_some() { name.value.clone() } else { name.value.to_ascii_lowercase() }
}

pub fn identifier(parser: &mut Parser<'_>) -> Parsed<String> {
    parser.parse_identifier().map(|name| folded(&name))
}

/// The name of a table or a view of the schema `public`.
pub fn table_name(parser: &mut Parser<'_>) -> Parsed<String> {
    let name = parser.parse_object_name(false)?;
    match (TableName::of(&name), name.0.last().and_then(|last| last.as_ident())) {
        (Ok(TableName::Plain(_) | TableName::Public(_)), Some(last)) => Ok(folded(last)),
        _ => refuse(format!("{name} cannot be changed or created; tables and views are in the schema public")),
    }
}

/// `(a, b)`, or nothing.
pub fn column_list(parser: &mut Parser<'_>) -> Parsed<Vec<String>> {
    if parser.peek_token_ref().token == Token::LParen { in_parentheses(parser, identifier) } else { Ok(Vec::new()) }
}

pub fn in_parentheses<T>(
    parser: &mut Parser<'_>,
    mut item: impl FnMut(&mut Parser<'_>) -> Parsed<T>,
) -> Parsed<Vec<T>> {
    parser.expect_token(&Token::LParen)?;
    let mut items = vec![item(parser)?];
    while parser.consume_token(&Token::Comma) {
        items.push(item(parser)?);
    }
    parser.expect_token(&Token::RParen).map(|_| items)
}
