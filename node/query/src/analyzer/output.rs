//! The top of a statement's plan: the result columns of a query, and the rows that a DELETE or an UPDATE changes.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{LogicalPlan, lit};
use eddyline_api::{ColumnType, fold_case};
use eddyline_storage::arrow_field;
use sqlparser::ast::TableFactor;

use super::level::Level;
use super::relation::Operator;
use super::scope::{Scope, same_name};
use super::types::{Kind, Type, Typed};
use super::{Analyzer, ComputedColumns, Output, Table};
use crate::exec::provider::Provider;
use crate::sql::DmlStatement;

pub struct Analyzed {
    pub plan: LogicalPlan,
    /// For each column of the plan: the name that the client sees, and whether it is JSON.
    columns: Vec<(String, bool)>,
}

impl Analyzed {
    /// The schema that the client gets: the names from `self.columns`, with the types from `planned`, the plan's
    /// schema. A repeated name gets the suffix `_1`, `_2` and so on.
    pub fn result_schema(&self, planned: &Schema) -> SchemaRef {
        let mut taken: HashSet<_> = self.columns.iter().map(|(name, _)| fold_case(name)).collect();
        let mut seen = HashSet::new();
        let fields = planned.fields().iter().zip(&self.columns).map(|(field, (name, is_json))| {
            let numbered = (!seen.insert(fold_case(name))).then(|| {
                (1_u32..).map(|number| format!("{name}_{number}")).find(|numbered| taken.insert(fold_case(numbered)))
            });
            let name = numbered.flatten().unwrap_or_else(|| name.clone());
            if *is_json {
                arrow_field(&name, &ColumnType::Json, true)
            } else {
                Field::new(name, field.data_type().clone(), true)
            }
        });
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }
}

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
                    return plan_err!("{name:?} is not a column of the table");
                };
                values.push(Output { name: name.clone(), value: assigned(analyzer.expr(written)?, &column.value.ty)? });
            }
            let relation = analyzer.prepare(relation, values.iter_mut().map(|output| &mut output.value.expr), "SET")?;
            Ok(Table { relation, outputs: [outputs, values].concat(), order: Vec::new() })
        })
    }

    pub fn finish(&self, Table { mut relation, outputs, order }: Table) -> Result<Analyzed> {
        let is_sorted = matches!(&relation.operator, Operator::Order { keys, .. } if *keys == order);
        if !order.is_empty() && !is_sorted {
            relation = relation.then(Operator::Order { keys: order, skip: 0, fetch: None });
        }
        let (mut extension, mut definitions, mut columns) =
            (ComputedColumns::of(&relation, &self.names), Vec::new(), Vec::new());
        for Output { name, value } in outputs {
            let value = marked_as_json(value.or_text()?.into_sent_type()?)?;
            let column = value.expr.try_as_col().filter(|column| extension.available.remove(column)).cloned();
            columns.push((name.clone(), value.ty.is_json()));
            definitions.push((column.unwrap_or_else(|| self.names.column(&name)), value.expr));
        }
        Ok(Analyzed { plan: relation.then(Operator::Project(definitions)).into_plan()?, columns })
    }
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
        DataType::Timestamp(..) => value.ty.is_point_in_time(),
        DataType::List(_) => value.ty.is_list() && column.innermost().data.is_numeric(),
        _ => false,
    };
    if is_converted || value.ty.data.is_null() {
        value.cast(column, crate::functions::cast::Cast::Strict)
    } else {
        Ok(value)
    }
}

/// For a list of JSON, marks the element field as JSON in the Arrow type. Other values are unchanged.
fn marked_as_json(value: Typed) -> Result<Typed> {
    fn marked(data: &DataType) -> Field {
        match data {
            DataType::List(element) => Field::new_list_field(DataType::List(marked(element.data_type()).into()), true),
            _ => arrow_field("item", &ColumnType::Json, true),
        }
    }
    if !value.ty.holds_json() || !value.ty.is_list() {
        return Ok(value);
    }
    let ty = Type::from(marked(&value.ty.data).data_type().clone()).with(value.ty.kind);
    value.to(&ty)
}
