//! The top of a statement's plan: the names and types of its result columns.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use eddyline_api::{ColumnType, fold_case};
use eddyline_storage::arrow_field;

use super::cast::NO_ZONE;
use super::relation::Operator;
use super::types::{Kind, Type, Typed};
use super::{Analyzer, ComputedColumns, Output, Table};
use crate::functions::cast::Cast;

pub struct Analyzed {
    pub plan: LogicalPlan,
    /// For each column of the plan: the name that the client sees, and its type if that is `json` or `uuid`.
    columns: Vec<(String, Option<ColumnType>)>,
    may_repeat_names: bool,
}

impl Analyzed {
    /// The schema that the client gets: the names from `self.columns`, with the types from `planned`, the plan's
    /// schema. Unless names may repeat, a repeated one gets the suffix `_1`, `_2` and so on.
    pub fn result_schema(&self, planned: &Schema) -> SchemaRef {
        let mut taken: HashSet<_> = self.columns.iter().map(|(name, _)| fold_case(name)).collect();
        let mut seen = HashSet::new();
        let fields = planned.fields().iter().zip(&self.columns).map(|(field, (name, marked))| {
            let numbered = (!seen.insert(fold_case(name)) && !self.may_repeat_names).then(|| {
                (1_u32..).map(|number| format!("{name}_{number}")).find(|numbered| taken.insert(fold_case(numbered)))
            });
            let name = numbered.flatten().unwrap_or_else(|| name.clone());
            match marked {
                Some(marked) => arrow_field(&name, marked, true),
                None => Field::new(name, field.data_type().clone(), true),
            }
        });
        Arc::new(Schema::new(fields.collect::<Vec<_>>()))
    }
}

impl Analyzer<'_> {
    pub fn finish(&self, Table { mut relation, outputs, order }: Table, is_for_postgres: bool) -> Result<Analyzed> {
        let is_sorted = matches!(&relation.operator, Operator::Order { keys, .. } if *keys == order);
        if !order.is_empty() && !is_sorted {
            relation = relation.then(Operator::Order { keys: order, skip: 0, fetch: None });
        }
        let (mut extension, mut definitions, mut columns) =
            (ComputedColumns::of(&relation, &self.names), Vec::new(), Vec::new());
        for Output { name, value } in outputs {
            let value = self.named_if_object(value)?.or_text()?.into_sent_type()?;
            let value = with_marked_elements(if is_for_postgres { for_postgres(value)? } else { value })?;
            let column = value.expr.try_as_col().filter(|column| extension.available.remove(column)).cloned();
            columns.push((name.clone(), mark_of(&value.ty).filter(|_| value.ty.is_text())));
            definitions.push((column.unwrap_or_else(|| self.names.column(&name)), value.expr));
        }
        let plan = relation.then(Operator::Project(definitions)).into_plan()?;
        Ok(Analyzed { plan, columns, may_repeat_names: self.has_postgres_names })
    }
}

/// Casts to a type that PostgreSQL's protocol has, and that [`PgType::of`](eddyline_formats::postgres::PgType::of)
/// can tell from the Arrow type.
fn for_postgres(value: Typed) -> Result<Typed> {
    match value.ty.element().unwrap_or_else(|| value.ty.clone()) {
        element if element.data.is_nested() => value.into_json(),
        element if element.kind == Kind::Local => {
            let without_zone = value.ty.around(NO_ZONE.into());
            value.convert(&without_zone.data, Cast::Strict)
        }
        _ => Ok(value),
    }
}

/// The type of a value or its elements, if Arrow has only text for it.
fn mark_of(ty: &Type) -> Option<ColumnType> {
    let is_uuid = ty.kind == Kind::Uuid && ty.innermost().is_text();
    ty.holds_json().then_some(ColumnType::Json).or(is_uuid.then_some(ColumnType::Uuid))
}

/// For a list of JSON or of UUIDs, marks the element field as such in the Arrow type. Other values are unchanged.
fn with_marked_elements(value: Typed) -> Result<Typed> {
    fn marked(data: &DataType, mark: &ColumnType) -> Field {
        match data {
            DataType::List(it) => Field::new_list_field(DataType::List(marked(it.data_type(), mark).into()), true),
            _ => arrow_field("item", mark, true),
        }
    }
    let Some(mark) = mark_of(&value.ty).filter(|_| value.ty.is_list()) else { return Ok(value) };
    let ty = Type::from(marked(&value.ty.data, &mark).data_type().clone()).with(value.ty.kind);
    value.to(&ty)
}
