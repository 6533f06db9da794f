//! DELETE and UPDATE as queries for the rows that they change.

use datafusion::sql::sqlparser::ast::{
    Assignment, AssignmentTarget, Delete, Expr, FromTable, Ident, ObjectName, SelectItem, SetExpr, Setting, Statement,
    TableFactor, TableWithJoins, Update,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use eddyline_api::{Error, Result};

use super::TARGET_SCHEMA;
use crate::scan::ROW_ID;

pub struct ChangeStatement {
    pub table: String,
    /// The columns that an UPDATE sets; none for a DELETE.
    pub assigned: Vec<String>,
}

fn unsupported() -> Error {
    let forms = "DELETE FROM table [WHERE condition] and UPDATE table SET column = value, ... [WHERE condition]";
    Error::invalid_query(format!("the forms are {forms}; name other tables in subqueries"))
}

/// A DELETE selects its rows' ids. An UPDATE selects all their columns, hidden ones too, and then the new values.
/// `rest` stands after the statement. Other statements stay as they are.
pub fn as_query(statement: Statement, rest: &mut Parser<'_>) -> Result<(Statement, Option<ChangeStatement>)> {
    let (from, assignments, selection) = match statement {
        Statement::Delete(Delete {
            tables,
            from: FromTable::WithFromKeyword(from) | FromTable::WithoutKeyword(from),
            using: None,
            selection,
            returning: None,
            output: None,
            order_by,
            limit: None,
            ..
        }) if tables.is_empty() && order_by.is_empty() => (from, Vec::new(), selection),
        Statement::Update(Update {
            table,
            assignments,
            from: None,
            selection,
            returning: None,
            output: None,
            or: None,
            order_by,
            limit: None,
            ..
        }) if order_by.is_empty() => (vec![table], assignments, selection),
        Statement::Delete(_) | Statement::Update(_) => return Err(unsupported()),
        other => return Ok((other, None)),
    };
    let template = if assignments.is_empty() { format!("SELECT {ROW_ID}") } else { "SELECT *".to_owned() };
    let mut query = Parser::new(&GenericDialect)
        .try_with_sql(&template)
        .and_then(|mut parser| parser.parse_query())
        .map_err(Error::internal)?;
    query.settings = settings(rest).map_err(Error::invalid_query)?;
    let SetExpr::Select(select) = &mut *query.body else { return Err(Error::internal("the template is no SELECT")) };
    (select.from, select.selection) = (from, selection);
    let mut change = ChangeStatement { table: retarget(&mut select.from)?, assigned: Vec::new() };
    for (position, Assignment { target, value }) in assignments.into_iter().enumerate() {
        let AssignmentTarget::ColumnName(name) = target else { return Err(unsupported()) };
        change.assigned.push(single_name(&name)?.value.clone());
        select
            .projection
            .push(SelectItem::ExprWithAlias { expr: value, alias: Ident::new(format!("_eddyline_new_{position}")) });
    }
    Ok((Statement::Query(query), Some(change)))
}

fn settings(parser: &mut Parser<'_>) -> Result<Option<Vec<Setting>>, ParserError> {
    let setting = |parser: &mut Parser<'_>| {
        let key = parser.parse_identifier()?;
        parser.expect_token(&Token::Eq)?;
        parser.parse_expr().map(|value: Expr| Setting { key, value })
    };
    parser.parse_keyword(Keyword::SETTINGS).then(|| parser.parse_comma_separated(setting)).transpose()
}

fn single_name(name: &ObjectName) -> Result<&Ident> {
    if let [only] = &name.0[..] { only.as_ident().ok_or_else(unsupported) } else { Err(unsupported()) }
}

/// Returns the table's name.
fn retarget(from: &mut [TableWithJoins]) -> Result<String> {
    match from {
        [
            TableWithJoins {
                relation: TableFactor::Table { name, args: None, alias, partitions, version: None, .. },
                joins,
            },
        ] if joins.is_empty()
            && partitions.is_empty()
            && alias.as_ref().is_none_or(|alias| alias.columns.is_empty()) =>
        {
            let table = single_name(name)?.clone();
            *name = vec![Ident::new(TARGET_SCHEMA), table.clone()].into();
            Ok(table.value)
        }
        _ => Err(unsupported()),
    }
}
