//! Parses SQL text into a syntax tree. The text is parsed once, and the tree is never rewritten.
//!
//! [`Sql::parse`] tokenizes the text, and runs sqlparser under our [`dialect`]. [`references`] then collects the
//! statement's tables and settings, which the engine needs before analysis. [`dml`] checks the form of a DELETE or an
//! UPDATE. [`insert`] and [`ddl`] have a grammar of their own around the queries and constants in their statements.
//!
//! For a protocol with sessions, [`script`] first splits a text into statements, and picks out those that [`control`]
//! the session.
//!
//! sqlparser's tree cannot represent two of our clauses: the extended [`limit`], and a window frame's [`exclusion`].
//! They are kept beside the tree in [`Extensions`], keyed by their position in the text.

mod control;
pub mod ddl;
mod dialect;
mod dml;
mod exclusion;
mod insert;
mod limit;
mod references;
mod script;
mod shape;
mod words;

use std::collections::HashMap;
use std::iter::Peekable;
use std::str::CharIndices;

pub use control::Control;
use dialect::Eddyline;
pub use dml::DmlStatement;
use eddyline_api::{Error, Result, SettingOverrides, sqlstate};
pub use insert::{Insert, Source};
pub use limit::{PerGroup, RowLimit};
pub use references::{OBJECTS, Schema, SystemName, TableName, times_named};
pub use script::{Action, Piece, split};
pub use shape::shape;
use sqlparser::ast::{self, Ident};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan, Tokenizer};
pub use words::folded;
use words::{Parsed, REFUSED, refuse, table_name, take_word, take_words};

use crate::functions::frame::Exclusion;
use crate::request::{Protocol, Request};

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
    Insert(Insert),
    Truncate(String),
    CreateTable(ddl::CreateTable),
    CreateView(ddl::CreateView),
    Alter(ddl::Alter),
    Drop(ddl::Removal),
    Undrop(String),
    /// Has the id of a mutation.
    Undo(String),
    Describe,
    Show(Show),
}

pub enum Show {
    Tables,
    Functions,
    /// The statement that would create this table or view.
    Create(String),
    /// A variable or a setting, or with `None` all of them.
    Setting(Option<String>),
}

impl Statement {
    /// The query whose rows the statement returns, stores or names.
    pub fn query(&self) -> Option<&ast::Query> {
        match self {
            Self::Query(query)
            | Self::Insert(Insert { source: Source::Query(query), .. })
            | Self::CreateTable(ddl::CreateTable { rows: Some((_, query)), .. })
            | Self::CreateView(ddl::CreateView { query, .. }) => Some(query),
            _ => None,
        }
    }
}

pub struct Sql {
    pub mode: Mode,
    pub statement: Statement,
    pub extensions: Extensions,
    /// The tables and views that the statement names, without duplicates, each spelled as it was first written.
    pub tables: Vec<String>,
    pub system_tables: Vec<SystemName>,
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

/// A statement as the parser leaves it.
enum Tree {
    Theirs(Box<ast::Statement>),
    Ours(Statement),
}

impl Sql {
    pub fn parse(request: &Request) -> Result<Self> {
        let (dialect, text) = (Eddyline::default(), &request.query.sql);
        let (tokens, exclusions) = exclusion::take(dialect::mark_asof_joins(tokenize(&dialect, text)?)?);
        if tokens.is_empty() {
            return Err(Error::invalid_query("the query is empty"));
        }
        let mut parser = Parser::new(&dialect).with_tokens_with_locations(tokens);
        let mode = parse_mode(&mut parser);
        let tree = parse_statement(&mut parser, request).map_err(syntax_error)?;
        let last_settings = parse_end(&mut parser).map_err(syntax_error)?;
        let settings = request.query.settings.clone();
        let mut found = match &tree {
            Tree::Theirs(statement) => references::find(Some(statement), &exclusions, settings)?,
            Tree::Ours(statement) => references::find(statement.query(), &exclusions, settings)?,
        };
        found.apply_settings(&last_settings)?;
        let statement = match tree {
            Tree::Theirs(statement) => of_tree(*statement, &mut found)?,
            Tree::Ours(statement) => statement,
        };
        if mode != Mode::Run && !matches!(statement, Statement::Query(_)) {
            return Err(Error::invalid_query("EXPLAIN takes a SELECT; explain one with the same WHERE"));
        }
        let references::Found { tables, system_tables, settings } = found;
        let extensions = Extensions { limits: dialect.limits.take(), exclusions };
        Ok(Self { mode, statement, extensions, tables, system_tables, settings })
    }

    /// How many times the statement's FROM clauses and `TABLE` queries name `table` without a schema.
    pub fn times_named(&self, table: &str) -> usize {
        let Some(change) = self.dml() else { return self.statement.query().map_or(0, |it| times_named(it, table)) };
        let values = change.assignments.iter().map(|(_, value)| value);
        values.chain(&change.condition).map(|expr| times_named(expr, table)).sum()
    }

    pub fn dml(&self) -> Option<&DmlStatement> {
        if let Statement::Dml(change) = &self.statement { Some(change) } else { None }
    }
}

/// The id in `KILL QUERY 'id'` or `KILL QUERY $parameter`. `None` if the statement is not a KILL.
pub fn query_to_kill(request: &Request) -> Result<Option<String>> {
    if !request.query.begins_with("kill") {
        return Ok(None);
    }
    let tokens = tokenize(&Eddyline::default(), &request.query.sql)?;
    let id = match Vec::from_iter(tokens.iter().filter(|token| token.token != Token::SemiColon))[..] {
        [kill, query, id] if [kill, query].map(keyword) == [Keyword::KILL, Keyword::QUERY] => id_in(&id.token, request),
        _ => None,
    };
    id.map(Some).ok_or_else(|| Error::invalid_query("write KILL QUERY 'id', with an id from system.queries"))
}

/// The id that a string or a parameter gives.
fn id_in(token: &Token, Request { query, parameters, .. }: &Request) -> Option<String> {
    match token {
        Token::SingleQuotedString(id) => Some(id.clone()),
        Token::Placeholder(name) if name == "$1" && !parameters.is_empty() => {
            Some(parameters[0].value.clone().unwrap_or_default())
        }
        Token::Placeholder(name) => query.params.get(name.trim_start_matches('$'))?.as_str().map(str::to_owned),
        _ => None,
    }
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
        ParserError::ParserError(fault) | ParserError::TokenizerError(fault) => match fault.strip_prefix(REFUSED) {
            Some(fault) => Error::sql(sqlstate::NOT_SUPPORTED, format!("{fault:.2000}")),
            None => Error::sql(sqlstate::SYNTAX_ERROR, format!("syntax error: {fault:.2000}")),
        },
        ParserError::RecursionLimitExceeded => {
            Error::invalid_query("the query is nested beyond the parser's recursion limit")
        }
    }
}

/// Tokenizes `text`, without white space and comments.
fn all_tokens(dialect: &Eddyline, text: &str) -> Result<Vec<TokenWithSpan>> {
    let tokens = Tokenizer::new(dialect, text).tokenize_with_location();
    let mut tokens = tokens.map_err(|fault| Error::sql(sqlstate::SYNTAX_ERROR, fault))?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    Ok(tokens)
}

/// Like [`all_tokens`], but fails if the statement has over [`MAX_OPERATORS`] operators.
fn tokenize(dialect: &Eddyline, text: &str) -> Result<Vec<TokenWithSpan>> {
    let tokens = all_tokens(dialect, text)?;
    if operators(&tokens) > MAX_OPERATORS {
        return Err(Error::invalid_query(format!(
            "the query has over {MAX_OPERATORS} operators; use IN for long lists"
        )));
    }
    tokens.windows(2).try_for_each(check_number_ends)?;
    Ok(tokens)
}

/// The number of operators. Of the rows of `INSERT … VALUES`, which do not nest, only the largest counts.
fn operators(tokens: &[TokenWithSpan]) -> usize {
    let is_insert = tokens.first().is_some_and(|first| keyword(first) == Keyword::INSERT);
    let (mut depth, mut in_values, mut outside, mut in_row, mut most) = (0, false, 0, 0, 0);
    for token in tokens {
        depth += i32::from(token.token == Token::LParen) - i32::from(token.token == Token::RParen);
        if depth == 0 && matches!(token.token, Token::Word(_)) {
            in_values = is_insert && keyword(token) == Keyword::VALUES;
        }
        match depth > 0 && in_values {
            true => in_row += usize::from(is_operator(token)),
            false => (outside, in_row) = (outside + usize::from(is_operator(token)), 0),
        }
        most = in_row.max(most);
    }
    outside + most
}

/// Turns the tokenizer's lines and columns into byte offsets. They must be asked for in ascending order.
struct Offsets<'a> {
    chars: Peekable<CharIndices<'a>>,
    location: Location,
    length: usize,
}

impl<'a> Offsets<'a> {
    fn new(text: &'a str) -> Self {
        Self { chars: text.char_indices().peekable(), location: Location::new(1, 1), length: text.len() }
    }

    fn of(&mut self, wanted: Location) -> usize {
        while let Some((_, char)) = self.chars.next_if(|_| self.location < wanted) {
            let Location { line, column } = self.location;
            self.location = if char == '\n' { Location::new(line + 1, 1) } else { Location::new(line, column + 1) };
        }
        self.chars.peek().map_or(self.length, |(offset, _)| *offset)
    }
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

fn parse_statement(parser: &mut Parser<'_>, request: &Request) -> Parsed<Tree> {
    use Keyword::{ALTER, BEGIN, COMMIT, COPY, CREATE, DROP, INSERT, ROLLBACK, SET, SHOW, TRUNCATE};
    let ours = [ALTER, BEGIN, COMMIT, COPY, CREATE, DROP, INSERT, ROLLBACK, SET, SHOW, TRUNCATE];
    let has_session = request.session.protocol == Protocol::Postgres;
    let statement = match parser.parse_one_of_keywords(&ours) {
        None if take_words(parser, &["undrop", "table"]) => table_name(parser).map(Statement::Undrop),
        None if take_words(parser, &["undo", "mutation"]) => parse_undo(parser, request),
        None if take_word(parser, "comment") => refuse("COMMENT is not supported"),
        None if take_word(parser, "table") => refuse("TABLE is not supported as a statement; write SELECT * FROM"),
        None => return parser.parse_statement().map(|statement| Tree::Theirs(statement.into())),
        Some(INSERT) => insert::parse_insert(parser),
        Some(COPY) if has_session => insert::parse_copy(parser),
        Some(COPY) => refuse("COPY needs PostgreSQL's protocol; over HTTP, post rows to /v1/tables/{table}/rows"),
        Some(CREATE) => ddl::parse_create(parser, &request.query.sql),
        Some(ALTER) => ddl::parse_alter(parser),
        Some(DROP) => ddl::parse_drop(parser),
        Some(TRUNCATE) => ddl::parse_truncate(parser),
        Some(SHOW) => parse_show(parser).map(Statement::Show),
        Some(_) if has_session => refuse("this form of the statement is not supported"),
        Some(_) => refuse("HTTP has no sessions: each statement commits alone, and takes its own SETTINGS"),
    };
    statement.map(Tree::Ours)
}

fn parse_undo(parser: &mut Parser<'_>, request: &Request) -> Parsed<Statement> {
    match id_in(&parser.next_token().token, request) {
        Some(id) => Ok(Statement::Undo(id)),
        None => refuse("write UNDO MUTATION 'id', with an id from system.mutations"),
    }
}

fn parse_show(parser: &mut Parser<'_>) -> Parsed<Show> {
    let named = |name: &str| Show::Setting(Some(name.to_owned()));
    Ok(match words::identifier(parser)?.as_str() {
        "tables" => Show::Tables,
        "functions" => Show::Functions,
        "create" if take_word(parser, "table") || take_word(parser, "view") => Show::Create(table_name(parser)?),
        "all" => Show::Setting(None),
        "time" if take_word(parser, "zone") => named("TimeZone"),
        "transaction" if take_words(parser, &["isolation", "level"]) => named("transaction_isolation"),
        name => named(name),
    })
}

/// Parses a trailing SETTINGS clause, which sqlparser does not accept after every kind of statement.
fn parse_end(parser: &mut Parser<'_>) -> Parsed<Vec<ast::Setting>> {
    let setting = |parser: &mut Parser<'_>| {
        let key = parser.parse_identifier()?;
        parser.expect_token(&Token::Eq)?;
        parser.parse_expr().map(|value| ast::Setting { key, value })
    };
    let settings =
        parser.parse_keyword(Keyword::SETTINGS).then(|| parser.parse_comma_separated(setting)).transpose()?;
    while parser.consume_token(&Token::SemiColon) {}
    match parser.peek_token() {
        end if end.token == Token::EOF => Ok(settings.unwrap_or_default()),
        rest => Err(ParserError::ParserError(format!(
            "unexpected {rest}{}; a request holds one statement",
            rest.span.start
        ))),
    }
}

fn of_tree(tree: ast::Statement, found: &mut references::Found) -> Result<Statement> {
    let (change, settings) = match tree {
        ast::Statement::Query(query) => return Ok(Statement::Query(query)),
        ast::Statement::Delete(delete) => DmlStatement::of_delete(delete)?,
        ast::Statement::Update(update) => DmlStatement::of_update(update)?,
        ast::Statement::ExplainTable { describe_alias: _, hive_format: None, has_table_keyword: _, table_name } => {
            found.add(TableName::of(&table_name)?);
            return Ok(Statement::Describe);
        }
        _ => {
            let known = "SELECT, INSERT, DELETE, UPDATE, TRUNCATE, COPY, CREATE, ALTER, DROP, UNDO, UNDROP, EXPLAIN, \
                         DESCRIBE, SHOW";
            return Err(Error::sql(sqlstate::NOT_SUPPORTED, format!("SQL takes {known} and KILL QUERY")));
        }
    };
    found.apply_settings(&settings)?;
    Ok(Statement::Dml(Box::new(change)))
}

#[cfg(test)]
mod tests;
