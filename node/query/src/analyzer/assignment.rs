//! The queries of the statements that write: which rows they change or add, and the casts to the columns' types.

use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::error::Result;
use datafusion::logical_expr::lit;
use eddyline_api::{ColumnSpec, TableSpec, sqlstate};
use eddyline_formats::decode::default_value;
use eddyline_storage::arrow_field;
use sqlparser::ast::{self, SetExpr, TableFactor};

use super::level::Level;
use super::scope::{Scope, same_name};
use super::types::{Kind, Type, Typed};
use super::zone::session_zone;
use super::{Analyzer, Output, Table, refuse_any};
use crate::exec::provider::Provider;
use crate::failure::{external, from_datafusion, refused};
use crate::functions::cast::Cast;
use crate::functions::decimal::MAX_DIGITS;
use crate::sql::{DmlStatement, Insert};

impl Analyzer<'_> {
    /// The query for the rows to change. A DELETE selects their row ids. An UPDATE selects all their columns, including
    /// the hidden ones, followed by the new values.
    pub fn changed_rows(&mut self, change: &DmlStatement) -> Result<Table> {
        // Analyzing the target as a FROM item rejects unsupported clauses after the table's name.
        let visible = self.table_factor(&change.target, &Scope::default())?.scope.0.len();
        self.scans.clear();
        let (relation, mut outputs) = self.scan_table(&change.table, Provider::with_hidden_columns)?;
        let alias = if let TableFactor::Table { alias, .. } = &change.target { alias.as_ref() } else { None };
        let scope = Scope::of(Some(&change.table), outputs[..visible].to_vec()).renamed(alias)?;
        if change.assignments.is_empty() {
            outputs.drain(..outputs.len() - 1);
        }
        self.within(Level::of(scope), |analyzer| {
            let condition =
                change.condition.as_ref().map_or(Ok(lit(true)), |condition| analyzer.condition(condition))?;
            let relation = analyzer.filter(relation, condition, "WHERE")?;
            let mut values = Vec::new();
            for (name, written) in &change.assignments {
                let Some(column) = outputs[..visible].iter().find(|column| same_name(&column.name, name)) else {
                    return refused(sqlstate::UNDEFINED_COLUMN, format!("{name:?} is not a column of the table"));
                };
                refuse_any([(is_default(written), "DEFAULT in an UPDATE")])?;
                let value = assigned(analyzer.expr(written)?, &column.value.ty)?;
                values.push(Output { name: format!("new {name}"), value });
            }
            let relation = analyzer.prepare(relation, values.iter_mut().map(|output| &mut output.value.expr), "SET")?;
            Ok(Table { relation, outputs: [outputs, values].concat(), order: Vec::new() })
        })
    }

    /// The query for the rows of an INSERT. Each output is named after the column that it goes to.
    pub fn inserted_rows(&mut self, insert: &Insert, query: &ast::Query, spec: &TableSpec) -> Result<Table> {
        let columns = insert.columns_in(spec).map_err(external)?;
        let column = |position: usize| match columns.get(position) {
            Some(column) => Ok(column),
            None => {
                refused(sqlstate::SYNTAX_ERROR, format!("INSERT has more values than its {} columns", columns.len()))
            }
        };
        let has_clauses = query.with.is_some()
            || query.order_by.is_some()
            || query.limit_clause.is_some()
            || query.fetch.is_some()
            || !query.pipe_operators.is_empty();
        let mut table = match &*query.body {
            // Each value takes its column's type by itself, so the rows need no common type.
            SetExpr::Values(rows) if !has_clauses => {
                self.values(rows, &|analyzer, position, written| match written {
                    written if is_default(written) => default_of(column(position)?),
                    written => inserted(analyzer.expr(written)?, column(position)?),
                })?
            }
            _ => self.query(query)?,
        };
        if table.outputs.len() < insert.columns.len().max(1) {
            return refused(sqlstate::SYNTAX_ERROR, "INSERT has fewer values than columns");
        }
        for (position, output) in table.outputs.iter_mut().enumerate() {
            let column = column(position)?;
            *output = Output { name: column.name.clone(), value: inserted(output.value.clone(), column)? };
        }
        Ok(table)
    }

    /// The query of `CREATE TABLE … AS`. Every stored timestamp is an instant, and a number with a fixed scale stays
    /// exact.
    pub fn stored_rows(&mut self, query: &ast::Query) -> Result<Table> {
        let mut table = self.query(query)?;
        for Output { value, .. } in &mut table.outputs {
            let stored = match (value.ty.kind, value.ty.innermost().data) {
                (Kind::Local, _) => Type::instant(),
                (Kind::SentAsFloat, DataType::Decimal128(_, scale)) => DataType::Decimal128(MAX_DIGITS, scale).into(),
                _ => continue,
            };
            *value = value.clone().to(&value.ty.around(stored))?;
        }
        Ok(table)
    }
}

fn is_default(written: &ast::Expr) -> bool {
    matches!(written, ast::Expr::Identifier(word) if word.to_string().eq_ignore_ascii_case("default"))
}

fn type_of(column: &ColumnSpec) -> Type {
    Type::of_field(&arrow_field(&column.name, &column.column_type, true))
}

fn default_of(column: &ColumnSpec) -> Result<Typed> {
    let default = default_value(column).map_err(external)?.map(|values| ScalarValue::try_from_array(&values, 0));
    let ty = type_of(column);
    Ok(default.transpose()?.map_or_else(|| Typed::null(&ty), |value| Typed { expr: lit(value), ty: ty.clone() }))
}

/// Like [`assigned`], but text is always read by SQL's rules, and an error names the column.
fn inserted(value: Typed, column: &ColumnSpec) -> Result<Typed> {
    let ty = type_of(column);
    let takes_json = ty.is_json() || ty.element().unwrap_or_else(|| ty.clone()).data.is_nested();
    let is_json_array = ty.is_list() && value.literal_text().is_some_and(|text| text.trim_start().starts_with('['));
    let is_plain_text = value.ty.is_text() && !value.ty.is_json() && !is_json_array;
    let is_cast = !takes_json && (is_plain_text || value.ty.is_list() && ty.is_list() && !value.ty.holds_json());
    let outcome = match value.ty.data.is_null() {
        false if is_cast => value.to(&ty),
        false if takes_json && value.ty.kind == Kind::Unknown => Ok(value.with(Kind::Json)),
        false if takes_json && value.ty.data.is_nested() && value.ty.data != ty.data => value.into_json(),
        true if takes_json => value.to(&Type::JSON),
        _ => assigned(value, &ty),
    };
    outcome.map_err(|error| external(from_datafusion(error).within(format!("column {:?}", column.name))))
}

/// Casts the value of `SET column = value` toward the column's type. For example, a number is rounded to that type, and
/// a string literal is parsed by SQL's rules. A value that is not converted here, such as a string that does not parse,
/// is returned unchanged. The updated rows later pass the same validation as appended rows, which converts or rejects
/// such a value.
fn assigned(value: Typed, column: &Type) -> Result<Typed> {
    let is_json_array = column.is_list() && value.literal_text().is_some_and(|text| text.trim_start().starts_with('['));
    let is_read = value.ty.kind == Kind::Unknown && !column.holds_json() && !is_json_array;
    let value = match is_read.then(|| value.clone().to(column)) {
        Some(read) if read.is_ok() || column.data == DataType::Binary => return read,
        _ => value,
    };
    // Cast to `bigint` even if the column is a smaller integer. The updated rows are range-checked later, like appended
    // rows, and that check gives a better error than a cast would: it names the column.
    if column.data.is_integer() && column.data != DataType::UInt64 && value.ty.data.is_numeric() {
        return value.to(&Type::BIGINT);
    }
    let is_converted = match &column.data {
        _ if column.is_json() => value.ty.is_path(),
        data if data.is_numeric() => value.ty.data.is_numeric() || value.ty.is_path(),
        DataType::Utf8 => !value.ty.data.is_nested(),
        DataType::Date32 => value.ty.is_timestamp(),
        DataType::Timestamp(..) => value.ty.is_point_in_time() || value.ty.is_text() && session_zone().is_some(),
        DataType::List(_) => value.ty.is_list() && column.innermost().data.is_numeric(),
        _ => false,
    };
    if is_converted || value.ty.data.is_null() { value.cast(column, Cast::Strict) } else { Ok(value) }
}
