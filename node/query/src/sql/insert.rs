//! Parses INSERT and COPY.

use eddyline_api::{ColumnSpec, Error, TableSpec, sqlstate};
use eddyline_formats::postgres::{CopyFormat, Header, Layout};
use sqlparser::ast::Query;
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::words::{Parsed, column_list, quote_identifier, refuse, table_name, take_word, take_words};
use super::{Eddyline, Statement, keyword};

pub struct Insert {
    pub table: String,
    /// Empty for the table's columns, in their order.
    pub columns: Vec<String>,
    pub source: Source,
}

pub enum Source {
    Query(Box<Query>),
    Client(CopyFormat),
}

impl Insert {
    /// The columns that the values go to.
    pub fn columns_in(&self, spec: &TableSpec) -> Result<Vec<ColumnSpec>, Error> {
        let column = |(index, name): (usize, &String)| match spec.position(name) {
            None => Err(Error::sql(sqlstate::UNDEFINED_COLUMN, format!("{name:?} is not a column of the table"))),
            Some(position) if spec.positions(&self.columns[..index]).contains(&position) => {
                Err(Error::sql(sqlstate::DUPLICATE_COLUMN, format!("the column {name:?} is named twice")))
            }
            Some(position) => Ok(spec.columns[position].clone()),
        };
        if self.columns.is_empty() {
            Ok(spec.columns.clone())
        } else {
            self.columns.iter().enumerate().map(column).collect()
        }
    }
}

/// Parses what follows `INSERT`.
pub fn parse_insert(parser: &mut Parser<'_>) -> Parsed<Statement> {
    parser.expect_keyword_is(Keyword::INTO)?;
    let table = table_name(parser)?;
    if take_words(parser, &["default", "values"]) {
        return refuse("DEFAULT VALUES is not supported; write VALUES (DEFAULT)");
    }
    let is_query = [Keyword::SELECT, Keyword::WITH].contains(&keyword(parser.peek_nth_token_ref(1)))
        || parser.peek_nth_token_ref(1).token == Token::LParen;
    let columns = if is_query { Vec::new() } else { column_list(parser)? };
    let query = parser.parse_query()?;
    match keyword(parser.peek_token_ref()) {
        Keyword::ON => refuse("ON CONFLICT is not supported; a row always replaces the one with its primary key"),
        Keyword::RETURNING => refuse("RETURNING is not supported"),
        _ => Ok(Statement::Insert(Insert { table, columns, source: Source::Query(query) })),
    }
}

/// Parses what follows `COPY`. `COPY … TO` becomes its query, since the protocol applies the format.
pub fn parse_copy(parser: &mut Parser<'_>) -> Parsed<Statement> {
    let query = if parser.consume_token(&Token::LParen) {
        let query = parser.parse_query()?;
        parser.expect_token(&Token::RParen)?;
        query
    } else {
        let (table, columns) = (table_name(parser)?, column_list(parser)?);
        if parser.parse_keywords(&[Keyword::FROM, Keyword::STDIN]) {
            return Ok(Statement::Insert(Insert { table, columns, source: Source::Client(parse_format(parser)?) }));
        }
        let names = Vec::from_iter(columns.iter().map(|name| format!("\"{}\"", name.replace('"', "\"\""))));
        let list = if names.is_empty() { "*".to_owned() } else { names.join(", ") };
        let select = format!("SELECT {list} FROM public.{}", quote_identifier(&table));
        Parser::new(&Eddyline::default()).try_with_sql(&select)?.parse_query()?
    };
    if !parser.parse_keywords(&[Keyword::TO, Keyword::STDOUT]) {
        return refuse("COPY takes FROM STDIN or TO STDOUT; for a file, use \\copy in psql");
    }
    parse_format(parser).map(|_| Statement::Query(query))
}

/// Parses the options of a COPY, in parentheses or in the older form without them.
pub fn parse_format(parser: &mut Parser<'_>) -> Parsed<CopyFormat> {
    take_word(parser, "with");
    let in_parentheses = parser.consume_token(&Token::LParen);
    let (mut layout, mut options) = (Layout::Text, Vec::new());
    while let Token::Word(word) = parser.peek_token().token {
        parser.advance_token();
        let name = word.value.to_ascii_lowercase();
        if name == "where" || name.starts_with("force") {
            return refuse(format!("{} is not supported in COPY", name.to_ascii_uppercase()));
        }
        take_word(parser, "as");
        let value = match parser.peek_token().token {
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) | Token::Number(text, _) => Some(text),
            Token::Word(word) if in_parentheses => Some(word.value),
            _ => None,
        };
        value.iter().for_each(|_| parser.advance_token());
        match (name.as_str(), value.as_deref().map(str::to_ascii_lowercase).as_deref()) {
            ("format", Some("text")) => layout = Layout::Text,
            ("format", Some("csv")) | ("csv", None) => layout = Layout::Csv,
            ("format", Some("binary")) | ("binary", None) => layout = Layout::Binary,
            _ => options.push((name, value)),
        }
        if in_parentheses && !parser.consume_token(&Token::Comma) {
            break;
        }
    }
    if in_parentheses {
        parser.expect_token(&Token::RParen)?;
    }
    with_options(layout, options)
}

fn with_options(layout: Layout, options: Vec<(String, Option<String>)>) -> Result<CopyFormat, ParserError> {
    let (mut format, mut escape) = (CopyFormat::new(layout), None);
    for (name, value) in options {
        let (word, text) = (value.as_deref().unwrap_or("true").to_ascii_lowercase(), value.unwrap_or_default());
        match (name.as_str(), word.as_str(), text.as_bytes()) {
            ("encoding", "utf8" | "utf-8", _) | ("freeze", ..) | ("header", "false" | "off" | "0", _) => {}
            _ if layout == Layout::Binary => return refuse(format!("a binary COPY has no option {name}")),
            ("header", "true" | "on" | "1", _) => format.header = Header::Present,
            ("header", "match", _) => format.header = Header::Match,
            ("null", ..) => format.null = text,
            ("delimiter", _, [byte]) => format.delimiter = *byte,
            ("quote", _, [byte]) if layout == Layout::Csv => format.quote = *byte,
            ("escape", _, [byte]) if layout == Layout::Csv => escape = Some(*byte),
            _ => return refuse(format!("the option {name} '{text:.60}' of COPY is not supported")),
        }
    }
    format.escape = escape.unwrap_or(format.quote);
    let is_special = |byte: u8| {
        let in_layout = if layout == Layout::Csv { byte == format.quote } else { byte == b'\\' || byte == b'.' };
        in_layout || byte == b'\n' || byte == b'\r'
    };
    let is_escape_letter = layout == Layout::Text && format.delimiter.is_ascii_alphanumeric();
    let splits_null = format.null.bytes().any(|byte| [format.delimiter, b'\n', b'\r'].contains(&byte));
    if is_special(format.delimiter) || is_escape_letter || splits_null {
        return refuse("the delimiter of COPY must differ from its quote, its escapes, its NULL and the line ends");
    }
    Ok(format)
}
