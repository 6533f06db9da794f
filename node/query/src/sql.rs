//! From SQL text to a syntax tree. The text is parsed once, and the tree is not rewritten.
//!
//! [`dialect`] tells sqlparser our syntax. Two clauses have no place in its tree, and lie beside it in [`Extensions`].

mod change;
mod dialect;
mod exclusion;
mod limit;
mod references;

use std::collections::HashMap;

pub use change::ChangeStatement;
use dialect::Eddyline;
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, Result, SettingOverrides};
pub use limit::{PerGroup, RowLimit};
pub use references::{TableName, times_named};
use sqlparser::ast::{self, Ident};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};

use crate::functions::frame::Exclusion;

/// Each may nest the syntax tree one level deeper, and even dropping that is recursive.
const MAX_OPERATORS: usize = 5_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Run,
    Explain,
    ExplainAnalyze,
}

pub enum Statement {
    Query(Box<ast::Query>),
    Change(Box<ChangeStatement>),
    Describe,
    ShowTables,
}

pub struct Sql<'a> {
    pub request: &'a QueryRequest,
    pub mode: Mode,
    pub statement: Statement,
    pub extensions: Extensions,
    /// Each once, as written.
    pub tables: Vec<String>,
    pub system_tables: Vec<String>,
    /// The request's, then those of the SETTINGS clauses.
    pub settings: SettingOverrides,
}

/// Clauses by their place in the text.
#[derive(Default)]
pub struct Extensions {
    limits: HashMap<Location, RowLimit>,
    exclusions: HashMap<Location, Exclusion>,
}

impl Extensions {
    /// All that follows a LIMIT, for which the tree has `stand_in`.
    pub fn limit(&self, stand_in: &ast::Expr) -> Option<&RowLimit> {
        if let ast::Expr::Value(value) = stand_in { self.limits.get(&value.span.start) } else { None }
    }

    /// What the frame leaves out, by the name of its function or its window.
    pub fn exclusion(&self, name: &Ident) -> Exclusion {
        self.exclusions.get(&name.span.start).copied().unwrap_or_default()
    }
}

impl<'a> Sql<'a> {
    pub fn parse(request: &'a QueryRequest) -> Result<Self> {
        let dialect = Eddyline::default();
        let (tokens, exclusions) = exclusion::take(tokenize(&dialect, request.sql.trim_start_matches('\u{feff}'))?);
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

    /// How often a FROM names `table`.
    pub fn times_named(&self, table: &str) -> usize {
        match &self.statement {
            Statement::Query(query) => times_named(query, table),
            Statement::Change(change) => {
                let values = change.assignments.iter().map(|(_, value)| value);
                values.chain(&change.condition).map(|expr| times_named(expr, table)).sum()
            }
            Statement::Describe | Statement::ShowTables => 0,
        }
    }

    pub fn change(&self) -> Option<&ChangeStatement> {
        if let Statement::Change(change) = &self.statement { Some(change) } else { None }
    }
}

/// Fails unless `text` is one expression, so that it cannot reach beyond the brackets that it is put in.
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

/// The tokens of `text` without its white space and comments, unless they are too many.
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

/// The parser would read `1x` and `0b11` as a number and its alias.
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

/// The statement, and the settings at its very end, where sqlparser does not always look for them.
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
        ast::Statement::Delete(delete) => ChangeStatement::of_delete(delete)?,
        ast::Statement::Update(update) => ChangeStatement::of_update(update)?,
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
                "SQL takes SELECT, DELETE, UPDATE, EXPLAIN, DESCRIBE and SHOW TABLES; {advice}"
            )));
        }
    };
    found.apply_settings(&settings)?;
    Ok(Statement::Change(Box::new(change)))
}

#[cfg(test)]
mod tests;
