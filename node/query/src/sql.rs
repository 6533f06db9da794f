//! Parses SQL text into a syntax tree. The text is parsed once, and the tree is never rewritten.
//!
//! [`Sql::parse`] tokenizes the text, and runs sqlparser under our [`dialect`]. [`references`] then collects the
//! statement's tables and settings, which the engine needs before analysis. [`dml`] checks the form of a DELETE or an
//! UPDATE.
//!
//! sqlparser's tree cannot represent two of our clauses: the extended [`limit`], and a window frame's [`exclusion`].
//! They are kept beside the tree in [`Extensions`], keyed by their position in the text.

mod dialect;
mod dml;
mod exclusion;
mod limit;
mod references;

use std::collections::HashMap;

use dialect::Eddyline;
pub use dml::DmlStatement;
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, Result, SettingOverrides};
pub use limit::{PerGroup, RowLimit};
pub use references::{TableName, times_named};
use sqlparser::ast::{self, Ident};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use crate::functions::frame::Exclusion;

/// Limits the number of operator tokens in a statement, to prevent a stack overflow. Each operator can make the syntax
/// tree one level deeper, and code that walks the tree is recursive, as is Rust's `Drop` for it.
const MAX_OPERATORS: usize = 5_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Run,
    Explain,
    ExplainAnalyze,
}

pub enum Statement {
    Query(Box<ast::Query>),
    Dml(Box<DmlStatement>),
    Describe,
    ShowTables,
}

pub struct Sql<'a> {
    pub request: &'a QueryRequest,
    pub mode: Mode,
    pub statement: Statement,
    pub extensions: Extensions,
    /// The user tables that the statement names, without duplicates, each spelled as it was first written.
    pub tables: Vec<String>,
    pub system_tables: Vec<String>,
    /// The request's settings, overridden by any SETTINGS clauses.
    pub settings: SettingOverrides,
}

/// The clauses that sqlparser's tree cannot hold, keyed by their position in the text.
#[derive(Default)]
pub struct Extensions {
    limits: HashMap<Location, RowLimit>,
    exclusions: HashMap<Location, Exclusion>,
}

impl Extensions {
    /// Returns the full LIMIT clause for `stand_in`, the placeholder that the parser left in the syntax tree as the
    /// LIMIT's count.
    pub fn limit(&self, stand_in: &ast::Expr) -> Option<&RowLimit> {
        if let ast::Expr::Value(value) = stand_in { self.limits.get(&value.span.start) } else { None }
    }

    /// The EXCLUDE option of a window frame. `name` is the identifier of the window function or of the named window.
    pub fn exclusion(&self, name: &Ident) -> Exclusion {
        self.exclusions.get(&name.span.start).copied().unwrap_or_default()
    }
}

impl<'a> Sql<'a> {
    pub fn parse(request: &'a QueryRequest) -> Result<Self> {
        let dialect = Eddyline::default();
        let (tokens, exclusions) = exclusion::take(tokenize(&dialect, &request.sql)?);
        if tokens.is_empty() {
            return Err(Error::invalid_query("the query is empty"));
        }
        let mut parser = Parser::new(&dialect).with_tokens_with_locations(tokens);
        let mode = parse_mode(&mut parser);
        let (tree, last_settings) = parse_rest(&mut parser).map_err(syntax_error)?;
        let mut found = references::find(&tree, &exclusions, request.settings.clone())?;
        found.apply_settings(&last_settings)?;
        let statement = match (tree, mode) {
            (ast::Statement::Query(query), _) => Statement::Query(query),
            (_, Mode::Explain | Mode::ExplainAnalyze) => {
                return Err(Error::invalid_query("EXPLAIN takes a SELECT; explain one with the same WHERE"));
            }
            (tree, Mode::Run) => other_statement(tree, &mut found)?,
        };
        let references::Found { tables, system_tables, settings } = found;
        let extensions = Extensions { limits: dialect.limits.take(), exclusions };
        Ok(Self { request, mode, statement, extensions, tables, system_tables, settings })
    }

    /// How many times the statement's FROM clauses and `TABLE` queries name `table` without a schema.
    pub fn times_named(&self, table: &str) -> usize {
        match &self.statement {
            Statement::Query(query) => times_named(query, table),
            Statement::Dml(change) => {
                let values = change.assignments.iter().map(|(_, value)| value);
                values.chain(&change.condition).map(|expr| times_named(expr, table)).sum()
            }
            Statement::Describe | Statement::ShowTables => 0,
        }
    }

    pub fn dml(&self) -> Option<&DmlStatement> {
        if let Statement::Dml(change) = &self.statement { Some(change) } else { None }
    }
}

/// The id in `KILL QUERY 'id'` or `KILL QUERY $parameter`. `None` if the statement is not a KILL.
pub fn query_to_kill(request: &QueryRequest) -> Result<Option<String>> {
    if !request.begins_with("kill") {
        return Ok(None);
    }
    let tokens = tokenize(&Eddyline::default(), &request.sql)?;
    let id = match Vec::from_iter(tokens.iter().filter(|token| token.token != Token::SemiColon))[..] {
        [kill, query, id] if [kill, query].map(keyword) == [Keyword::KILL, Keyword::QUERY] => match &id.token {
            Token::SingleQuotedString(id) => Some(id.as_str()),
            Token::Placeholder(name) => request.params.get(name.trim_start_matches('$')).and_then(|id| id.as_str()),
            _ => None,
        },
        _ => None,
    };
    let usage = || Error::invalid_query("write KILL QUERY 'id', with an id from system.queries");
    id.map(|id| Some(id.to_owned())).ok_or_else(usage)
}

/// Fails unless `text` is exactly one expression. A caller can then safely paste `(text)` into a query: input such as
/// `a) OR (b`, which would break out of the parentheses, is rejected.
pub fn check_is_one_condition(text: &str) -> Result<()> {
    let dialect = Eddyline::default();
    let mut parser = Parser::new(&dialect).with_tokens_with_locations(tokenize(&dialect, text)?);
    parser.parse_expr().map_err(syntax_error)?;
    match parser.peek_token().token {
        Token::EOF => Ok(()),
        rest => Err(Error::invalid_query(format!("unexpected {rest}; give one condition"))),
    }
}

fn syntax_error(error: ParserError) -> Error {
    match error {
        ParserError::ParserError(fault) | ParserError::TokenizerError(fault) => {
            Error::invalid_query(format!("syntax error: {fault:.2000}"))
        }
        ParserError::RecursionLimitExceeded => {
            Error::invalid_query("the query is nested beyond the parser's recursion limit")
        }
    }
}

/// Tokenizes `text`, without white space and comments. Fails if it has over [`MAX_OPERATORS`] operators.
fn tokenize(dialect: &Eddyline, text: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokens = Tokenizer::new(dialect, text).tokenize_with_location().map_err(Error::invalid_query)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    if tokens.iter().filter(|token| is_operator(token)).count() > MAX_OPERATORS {
        return Err(Error::invalid_query(format!(
            "the query has over {MAX_OPERATORS} operators; use IN for long lists"
        )));
    }
    tokens.windows(2).try_for_each(check_number_ends)?;
    Ok(tokens)
}

/// Rejects a word directly after a number, as in `1x`, which the parser would read as a number and its alias.
fn check_number_ends(pair: &[TokenWithSpan]) -> Result<()> {
    match (&pair[0].token, &pair[1].token) {
        (Token::Number(digits, _), Token::Word(word)) if pair[0].span.end == pair[1].span.start => {
            Err(Error::invalid_query(format!("{digits}{word} is not a number")))
        }
        _ => Ok(()),
    }
}

fn is_operator(token: &TokenWithSpan) -> bool {
    match &token.token {
        Token::Word(word) => !matches!(word.keyword, Keyword::NoKeyword | Keyword::NULL | Keyword::AS),
        Token::Number(..) | Token::SingleQuotedString(_) | Token::Comma | Token::Placeholder(_) => false,
        other => !matches!(other, Token::LParen | Token::RParen),
    }
}

fn keyword(token: &TokenWithSpan) -> Keyword {
    if let Token::Word(word) = &token.token { word.keyword } else { Keyword::NoKeyword }
}

fn parse_mode(parser: &mut Parser<'_>) -> Mode {
    let words = parser.peek_tokens::<5>().map(|token| token.to_string().to_ascii_lowercase());
    let (mode, length) = match words.each_ref().map(String::as_str) {
        ["explain", "analyze", ..] => (Mode::ExplainAnalyze, 2),
        ["explain", "plan", "actions", "=", "1"] => (Mode::Explain, 5),
        ["explain", "actions", "=", "1", ..] => (Mode::Explain, 4),
        ["explain", "plan" | "verbose", ..] => (Mode::Explain, 2),
        ["explain", ..] => (Mode::Explain, 1),
        _ => (Mode::Run, 0),
    };
    (0..length).for_each(|_| parser.advance_token());
    mode
}

/// Parses the statement and a trailing SETTINGS clause, which sqlparser does not accept after every kind of statement.
fn parse_rest(parser: &mut Parser<'_>) -> Result<(ast::Statement, Vec<ast::Setting>), ParserError> {
    let statement = parser.parse_statement()?;
    let setting = |parser: &mut Parser<'_>| {
        let key = parser.parse_identifier()?;
        parser.expect_token(&Token::Eq)?;
        parser.parse_expr().map(|value| ast::Setting { key, value })
    };
    let settings =
        parser.parse_keyword(Keyword::SETTINGS).then(|| parser.parse_comma_separated(setting)).transpose()?;
    while parser.consume_token(&Token::SemiColon) {}
    match parser.peek_token() {
        end if end.token == Token::EOF => Ok((statement, settings.unwrap_or_default())),
        rest => Err(ParserError::ParserError(format!(
            "unexpected {rest}{}; a request holds one statement",
            rest.span.start
        ))),
    }
}

fn other_statement(tree: ast::Statement, found: &mut references::Found) -> Result<Statement> {
    let (change, settings) = match tree {
        ast::Statement::Delete(delete) => DmlStatement::of_delete(delete)?,
        ast::Statement::Update(update) => DmlStatement::of_update(update)?,
        ast::Statement::ExplainTable { describe_alias: _, hive_format: None, has_table_keyword: _, table_name } => {
            found.add(TableName::of(&table_name)?);
            return Ok(Statement::Describe);
        }
        show @ ast::Statement::ShowTables { .. } if show.to_string() == "SHOW TABLES" => {
            return Ok(Statement::ShowTables);
        }
        _ => {
            let advice = "change tables and append rows through /v1/tables";
            return Err(Error::invalid_query(format!(
                "SQL takes SELECT, DELETE, UPDATE, EXPLAIN, DESCRIBE, SHOW TABLES and KILL QUERY; {advice}"
            )));
        }
    };
    found.apply_settings(&settings)?;
    Ok(Statement::Dml(Box::new(change)))
}

#[cfg(test)]
mod tests;
