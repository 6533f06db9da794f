//! From SQL text to a statement for DataFusion: our additions to the syntax, parameters, and names in any case.

mod change;
mod clauses;
mod limits;
mod spelling;
mod tokens;

use std::collections::{BTreeSet, HashMap};

pub use change::ChangeStatement;
use datafusion::sql::parser::Statement;
use datafusion::sql::resolve::resolve_table_references;
use datafusion::sql::sqlparser::ast;
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};
use eddyline_api::wire::QueryRequest;
use eddyline_api::{Error, Result, SettingOverrides, fold_case};
pub use spelling::Spelling;
use tokens::keyword;

use crate::failure::from_datafusion;

/// Each may nest the syntax tree one level deeper, and even dropping that is recursive.
const MAX_OPERATORS: usize = 5_000;
/// Ends an alias that only keeps a repeated result column apart from the first.
pub const REPEAT_MARK: char = '\u{1}';

pub const SYSTEM_SCHEMA: &str = "system";
/// Where DELETE and UPDATE find their table with its hidden columns.
pub const TARGET_SCHEMA: &str = "_eddyline_target";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mode {
    Run,
    Explain,
    ExplainAnalyze,
    Describe,
    ShowTables,
}

pub struct Sql<'a> {
    request: &'a QueryRequest,
    tokens: Vec<TokenWithSpan>,
    pub mode: Mode,
    /// Each once, as written.
    pub tables: Vec<String>,
    pub system_tables: Vec<String>,
    /// All the names after which a dot leads to a column, folded.
    relations: Vec<String>,
    /// For a DELETE or an UPDATE. The statement is then the query for its rows.
    pub change: Option<ChangeStatement>,
    /// The request's, then those of the SETTINGS clause.
    pub settings: SettingOverrides,
    /// How the query spells the aliases of its result, by folded name.
    pub aliases: HashMap<String, String>,
}

impl<'a> Sql<'a> {
    pub fn parse(request: &'a QueryRequest) -> Result<Self> {
        let mut tokens = tokenize(request.sql.trim_start_matches('\u{feff}'))?;
        let mode = take_explain(&mut tokens)?;
        limits::mark(&mut tokens, &request.params)?;
        tokens::repair(&mut tokens);
        let (settings, aliases) = (request.settings.clone(), result_aliases(&tokens));
        let (tables, system_tables, relations) = Default::default();
        let mut sql = Self { request, tokens, mode, tables, system_tables, relations, change: None, settings, aliases };

        // The tables' own spellings are not known yet, but any one spelling tells WITH names from tables.
        let mut statement;
        (statement, sql.change) = parse_one(Spelling::default().respell(sql.tokens.clone()))?;
        if sql.change.is_some() && mode != Mode::Run {
            return Err(Error::invalid_query("EXPLAIN takes a SELECT; explain one with the same WHERE"));
        }
        let functions = match &mut statement {
            ast::Statement::Query(query) => clauses::rewrite(query, &request.params, &mut sql.settings)?,
            ast::Statement::ExplainTable { .. } => {
                sql.mode = Mode::Describe;
                Vec::new()
            }
            ast::Statement::ShowTables { .. } if sql.tokens.len() <= 3 => {
                return Ok(Self { mode: Mode::ShowTables, ..sql });
            }
            _ => {
                let advice = "change tables and append rows through /v1/tables";
                return Err(Error::invalid_query(format!(
                    "SQL takes SELECT, DELETE, UPDATE, EXPLAIN, DESCRIBE and SHOW TABLES; {advice}"
                )));
            }
        };
        sql.relations = spelling::relations(&statement);
        let (tables, _) =
            resolve_table_references(&Statement::Statement(Box::new(statement)), false).map_err(from_datafusion)?;
        let names = |in_system: bool| {
            let is_system = |schema: Option<&str>| schema.is_some_and(|schema| fold_case(schema) == SYSTEM_SCHEMA);
            let names = tables
                .iter()
                .filter(|table| is_system(table.schema()) == in_system)
                .map(|table| table.table().to_owned());
            BTreeSet::from_iter(names).into_iter().filter(|name| !functions.contains(name)).collect()
        };
        (sql.tables, sql.system_tables) = (names(false), names(true));
        Ok(sql)
    }

    /// The statement with each name in one spelling.
    pub fn statement(&self, spelling: &mut Spelling) -> Result<Statement> {
        spelling.add_relations(&self.relations);
        let (mut statement, _) = parse_one(spelling.respell(self.tokens.clone()))?;
        if let ast::Statement::Query(query) = &mut statement {
            clauses::rewrite(query, &self.request.params, &mut SettingOverrides::default())?;
            clauses::keep_repeats_apart(query);
        }
        Ok(Statement::Statement(Box::new(statement)))
    }
}

/// The tokens of `text` without its white space, unless they are too many.
pub fn tokenize(text: &str) -> Result<Vec<TokenWithSpan>> {
    let mut tokens = Tokenizer::new(&GenericDialect, text).tokenize_with_location().map_err(Error::invalid_query)?;
    tokens.retain(|token| !matches!(token.token, Token::Whitespace(_)));
    if tokens.iter().filter(|token| is_operator(token)).count() > MAX_OPERATORS {
        return Err(Error::invalid_query(format!(
            "the query has over {MAX_OPERATORS} operators; use IN for long lists"
        )));
    }
    Ok(tokens)
}

/// The words that follow AS outside all brackets, by folded name.
fn result_aliases(tokens: &[TokenWithSpan]) -> HashMap<String, String> {
    let (mut aliases, mut depth, mut is_select_list) = (HashMap::new(), 0, false);
    for pair in tokens.windows(2) {
        match (&pair[0].token, keyword(&pair[0]), &pair[1].token) {
            (Token::LParen, ..) => depth += 1,
            (Token::RParen, ..) => depth -= 1,
            _ if depth != 0 => {}
            (_, word @ (Keyword::SELECT | Keyword::FROM), _) => is_select_list = word == Keyword::SELECT,
            (_, Keyword::AS, Token::Word(alias)) if is_select_list => {
                aliases.entry(fold_case(&alias.value)).or_insert_with(|| alias.value.clone());
            }
            _ => {}
        }
    }
    aliases
}

fn is_operator(token: &TokenWithSpan) -> bool {
    match &token.token {
        Token::Word(word) => !matches!(word.keyword, Keyword::NoKeyword | Keyword::NULL | Keyword::AS),
        Token::Number(..) | Token::SingleQuotedString(_) | Token::Comma | Token::Placeholder(_) => false,
        other => !matches!(other, Token::LParen | Token::RParen),
    }
}

fn parse_one(tokens: Vec<TokenWithSpan>) -> Result<(ast::Statement, Option<ChangeStatement>)> {
    let mut parser = Parser::new(&GenericDialect).with_tokens_with_locations(tokens);
    let statement = change::as_query(parser.parse_statement().map_err(Error::invalid_query)?, &mut parser)?;
    while parser.consume_token(&Token::SemiColon) {}
    match parser.peek_token() {
        end if end.token == Token::EOF => Ok(statement),
        rest => {
            Err(Error::invalid_query(format!("unexpected {rest}{}; a request holds one statement", rest.span.start)))
        }
    }
}

fn take_explain(tokens: &mut Vec<TokenWithSpan>) -> Result<Mode> {
    let words: Vec<_> = tokens.iter().take(5).map(|token| token.to_string().to_ascii_lowercase()).collect();
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let (mode, length) = match words[..] {
        [] => return Err(Error::invalid_query("the query is empty")),
        ["explain", "analyze", ..] => (Mode::ExplainAnalyze, 2),
        ["explain", "plan", "actions", "=", "1"] => (Mode::Explain, 5),
        ["explain", "actions", "=", "1", ..] => (Mode::Explain, 4),
        ["explain", "plan" | "verbose", ..] => (Mode::Explain, 2),
        ["explain", ..] => (Mode::Explain, 1),
        _ => (Mode::Run, 0),
    };
    tokens.drain(..length);
    Ok(mode)
}

#[cfg(test)]
mod tests;
