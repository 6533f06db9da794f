//! Parses the statements that create, change and drop tables and views.
//!
//! A table's definition is its spec, so CREATE TABLE and ALTER TABLE both become a list of [`Edit`]s to a spec, and
//! are then checked like a PUT. [`types`] parses a column's type, and [`show`] writes a spec as SQL.

mod edit;
mod show;
mod types;

pub use edit::{Edit, edited};
use edit::{constant, option};
use serde_json::{Value as Json, json};
pub use show::{create_table_text, create_view_text, default_text};
use sqlparser::ast::Query;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::words::{Parsed, column_list, identifier, in_parentheses, refuse, table_name, take_word, take_words};
use super::{Offsets, Statement};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Table,
    View,
}

pub struct CreateTable {
    pub name: String,
    pub if_not_exists: bool,
    pub edits: Vec<Edit>,
    /// For `AS SELECT`: the names that replace those of its first columns, and the query.
    pub rows: Option<(Vec<String>, Box<Query>)>,
}

pub struct CreateView {
    pub name: String,
    pub or_replace: bool,
    pub columns: Vec<String>,
    pub query: Box<Query>,
    pub text: String,
}

#[derive(Debug, Clone)]
pub struct Alter {
    pub name: String,
    pub if_exists: bool,
    pub edits: Vec<Edit>,
}

#[derive(Debug, Clone)]
pub struct Removal {
    pub kind: Kind,
    pub names: Vec<String>,
    pub if_exists: bool,
    /// Whether the views that read them go too.
    pub cascades: bool,
}

/// Parses what follows `CREATE`. `text` is that of the whole statement.
pub fn parse_create(parser: &mut Parser<'_>, text: &str) -> Parsed<Statement> {
    let or_replace = take_words(parser, &["or", "replace"]);
    if take_word(parser, "view") {
        let (name, columns) = (table_name(parser)?, column_list(parser)?);
        parser.expect_keyword_is(Keyword::AS)?;
        let mut offsets = Offsets::new(text);
        let (start, query) = (offsets.of(parser.peek_token_ref().span.start), parser.parse_query()?);
        let text = text[start..offsets.of(parser.token_at(parser.index() - 1).span.end)].to_owned();
        return Ok(Statement::CreateView(CreateView { name, or_replace, columns, query, text }));
    }
    match parser.next_token().token.to_string().to_ascii_lowercase().as_str() {
        "table" if !or_replace => create_table(parser).map(Statement::CreateTable),
        "index" if !or_replace => create_index(parser).map(Statement::Alter),
        _ => refuse("CREATE takes TABLE, [OR REPLACE] VIEW or INDEX; nothing can be temporary, unique or materialized"),
    }
}

fn create_table(parser: &mut Parser<'_>) -> Parsed<CreateTable> {
    let (if_not_exists, name) = (take_words(parser, &["if", "not", "exists"]), table_name(parser)?);
    let has_only_names = matches!(parser.peek_nth_token_ref(2).token, Token::Comma | Token::RParen);
    let (mut edits, mut names) = (Vec::new(), Vec::new());
    match parser.peek_token_ref().token {
        Token::LParen if has_only_names => names = column_list(parser)?,
        Token::LParen => edits = in_parentheses(parser, table_element)?.concat(),
        _ => {}
    }
    let has_columns = !edits.is_empty();
    if take_word(parser, "with") {
        edits.extend(options(parser, None)?);
    }
    let rows = match has_columns {
        true => None,
        false if take_word(parser, "as") => Some((names, parser.parse_query()?)),
        false => return parser.expected_ref("columns with their types, or AS and a query", parser.peek_token_ref()),
    };
    if take_words(parser, &["with", "no", "data"]) {
        return refuse("WITH NO DATA is not supported; end the query with LIMIT 0");
    }
    take_words(parser, &["with", "data"]);
    Ok(CreateTable { name, if_not_exists, edits, rows })
}

fn table_element(parser: &mut Parser<'_>) -> Parsed<Vec<Edit>> {
    if take_word(parser, "constraint") {
        identifier(parser)?;
    }
    if take_words(parser, &["primary", "key"]) {
        return Ok(vec![Edit::PrimaryKey(in_parentheses(parser, identifier)?)]);
    }
    match ["unique", "check", "foreign", "like"].into_iter().find(|word| take_word(parser, word)) {
        Some(word) => refuse(format!("{} is not supported", word.to_uppercase())),
        None => column(parser, false),
    }
}

fn column(parser: &mut Parser<'_>, if_not_exists: bool) -> Parsed<Vec<Edit>> {
    let (name, column_type) = (identifier(parser)?, types::parse(parser)?);
    let (mut details, set) = (Vec::new(), |key: &str, value| Edit::set(Some(&name), key, Some(value)));
    while matches!(parser.peek_token_ref().token, Token::Word(_)) {
        match parser.next_token().token.to_string().to_ascii_lowercase().as_str() {
            "null" => {}
            "not" if take_word(parser, "null") => details.push(set("nullable", false.into())),
            "default" => details.push(Edit::Default { column: name.clone(), value: constant(parser)? }),
            "primary" if take_word(parser, "key") => details.push(Edit::PrimaryKey(vec![name.clone()])),
            "with" => details.extend(options(parser, Some(&name))?),
            other => return refuse(format!("{} is not supported for a column", other.to_uppercase())),
        }
    }
    Ok(vec![Edit::AddColumn { name, column_type, if_not_exists, details }])
}

/// `(key = value, …)`, for the table or for one of its columns.
fn options(parser: &mut Parser<'_>, column: Option<&str>) -> Parsed<Vec<Edit>> {
    in_parentheses(parser, |parser| {
        let key = option(parser)?;
        parser.expect_token(&Token::Eq)?;
        Ok(Edit::set(column, &key, Some(constant(parser)?)))
    })
}

fn resets(parser: &mut Parser<'_>, column: Option<&str>) -> Parsed<Vec<Edit>> {
    in_parentheses(parser, |parser| Ok(Edit::set(column, &option(parser)?, None)))
}

/// An index has no name in a spec, so one that is given is not kept.
fn create_index(parser: &mut Parser<'_>) -> Parsed<Alter> {
    take_words(parser, &["if", "not", "exists"]);
    if !take_word(parser, "on") {
        identifier(parser)?;
        parser.expect_keyword_is(Keyword::ON)?;
    }
    let name = table_name(parser)?;
    let method = if take_word(parser, "using") { identifier(parser)? } else { "bloom".to_owned() };
    let index = |column: String| Edit::AddIndex(json!({"column": column, "type": method}));
    Ok(Alter { name, if_exists: false, edits: in_parentheses(parser, identifier)?.into_iter().map(index).collect() })
}

/// Parses what follows `ALTER`.
pub fn parse_alter(parser: &mut Parser<'_>) -> Parsed<Statement> {
    parser.expect_keyword_is(Keyword::TABLE)?;
    let (if_exists, name) = (take_words(parser, &["if", "exists"]), table_name(parser)?);
    let mut edits = alteration(parser)?;
    while parser.consume_token(&Token::Comma) {
        edits.extend(alteration(parser)?);
    }
    Ok(Statement::Alter(Alter { name, if_exists, edits }))
}

fn alteration(parser: &mut Parser<'_>) -> Parsed<Vec<Edit>> {
    match parser.next_token().token.to_string().to_ascii_lowercase().as_str() {
        "add" => match (take_word(parser, "column"), take_words(parser, &["if", "not", "exists"])) {
            (false, false) => table_element(parser),
            (_, if_not_exists) => column(parser, if_not_exists),
        },
        "alter" => {
            take_word(parser, "column");
            let name = identifier(parser)?;
            column_alteration(parser, name)
        }
        "set" => options(parser, None),
        "reset" => resets(parser, None),
        "drop" if !take_word(parser, "constraint") => {
            take_word(parser, "column");
            let (if_exists, name) = (take_words(parser, &["if", "exists"]), identifier(parser)?);
            take_word(parser, "restrict");
            Ok(vec![Edit::DropColumn { name, if_exists }])
        }
        "rename" if take_word(parser, "to") => refuse("a table cannot be renamed; copy its rows to a new table"),
        "rename" => {
            take_word(parser, "column");
            let from = identifier(parser)?;
            parser.expect_keyword_is(Keyword::TO)?;
            Ok(vec![Edit::RenameColumn { from, to: identifier(parser)? }])
        }
        _ => refuse("ALTER TABLE takes ADD, DROP, RENAME and ALTER COLUMN, SET (…) and RESET (…)"),
    }
}

fn column_alteration(parser: &mut Parser<'_>, column: String) -> Parsed<Vec<Edit>> {
    let set = |key: &str, value: Json| Ok(vec![Edit::set(Some(&column), key, Some(value))]);
    if take_word(parser, "type") || take_words(parser, &["set", "data", "type"]) {
        set("type", types::parse(parser)?.to_string().into())
    } else if take_words(parser, &["drop", "not", "null"]) {
        set("nullable", true.into())
    } else if take_words(parser, &["set", "not", "null"]) {
        set("nullable", false.into())
    } else if take_words(parser, &["set", "default"]) {
        Ok(vec![Edit::Default { column, value: constant(parser)? }])
    } else if take_words(parser, &["drop", "default"]) {
        Ok(vec![Edit::Default { column, value: Json::Null }])
    } else if take_word(parser, "set") {
        options(parser, Some(&column))
    } else if take_word(parser, "reset") {
        resets(parser, Some(&column))
    } else {
        refuse("ALTER COLUMN takes TYPE, SET DEFAULT, DROP DEFAULT, DROP NOT NULL, SET (…) and RESET (…)")
    }
}

/// Parses what follows `DROP`.
pub fn parse_drop(parser: &mut Parser<'_>) -> Parsed<Statement> {
    let kind = match parser.parse_one_of_keywords(&[Keyword::TABLE, Keyword::VIEW]) {
        Some(Keyword::TABLE) => Kind::Table,
        Some(_) => Kind::View,
        None => return refuse("DROP takes TABLE or VIEW; to drop an index, set the table's option indexes"),
    };
    let (if_exists, names) = (take_words(parser, &["if", "exists"]), parser.parse_comma_separated(table_name)?);
    let cascades = parser.parse_one_of_keywords(&[Keyword::CASCADE, Keyword::RESTRICT]) == Some(Keyword::CASCADE);
    Ok(Statement::Drop(Removal { kind, names, if_exists, cascades }))
}

/// Parses what follows `TRUNCATE`. With no sequences and no foreign keys, its options make no difference.
pub fn parse_truncate(parser: &mut Parser<'_>) -> Parsed<Statement> {
    take_word(parser, "table");
    take_word(parser, "only");
    let name = table_name(parser)?;
    if parser.consume_token(&Token::Comma) {
        return refuse("TRUNCATE takes one table, since no transaction spans tables");
    }
    for option in [&["restart", "identity"][..], &["continue", "identity"], &["cascade"], &["restrict"]] {
        take_words(parser, option);
    }
    Ok(Statement::Truncate(name))
}
