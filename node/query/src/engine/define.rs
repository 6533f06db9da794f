//! Works out the definition of a new table or view from its statement, and from the columns of its query.

use arrow::datatypes::{DataType, Field, Schema};
use eddyline_api::wire::QueryRequest;
use eddyline_api::{ColumnSpec, Error, Result, SettingOverrides, TableSpec, fold_case, sqlstate};
use eddyline_catalog::{ViewColumn, ViewDefinition};
use eddyline_formats::decode::column_type_of;
use eddyline_formats::postgres::PgType;

use super::Query;
use crate::Definition;
use crate::exec::table::OpenTable;
use crate::sql::Sql;
use crate::sql::ddl::{CreateTable, CreateView, edited};

const MAX_VIEW_BYTES: usize = 64 << 10;

/// The names of the query's columns, of which `given` replaces the first.
fn names(result: &Schema, given: &[String]) -> Result<Vec<String>> {
    if given.len() > result.fields().len() {
        return Err(Error::sql(sqlstate::SYNTAX_ERROR, "there are more names than the query has columns"));
    }
    let own = result.fields()[given.len()..].iter().map(|field| field.name());
    let (names, mut seen) = (Vec::from_iter(given.iter().chain(own).cloned()), std::collections::HashSet::new());
    match names.iter().find(|name| !seen.insert(fold_case(name))) {
        Some(twice) => Err(Error::sql(sqlstate::DUPLICATE_COLUMN, format!("two columns are named {twice:?}; use AS"))),
        None => Ok(names),
    }
}

fn is_storable(field: &Field) -> bool {
    match field.data_type() {
        DataType::List(element) => is_storable(element),
        DataType::Struct(fields) => fields.iter().all(|field| is_storable(field)),
        other => !matches!(other, DataType::Decimal256(..) | DataType::Interval(_) | DataType::Map(..)),
    }
}

/// `result` has the columns of `AS SELECT`.
pub fn table_spec(create: &CreateTable, result: Option<&Schema>, query: &Query<'_>) -> Result<TableSpec> {
    let mut columns = Vec::new();
    if let Some((result, (given, _))) = result.zip(create.rows.as_ref()) {
        for (name, field) in names(result, given)?.into_iter().zip(result.fields()) {
            if !is_storable(field) {
                let fault = format!("a table cannot keep the {} of {name:?}", PgType::of(field));
                return Err(Error::invalid_query(format!("{fault}; cast it, as to numeric(18,4) or text")));
            }
            columns.push(ColumnSpec::new(name, column_type_of(field)));
        }
    }
    edited(&TableSpec::new(columns), &create.edits, query.request.session.zone())
}

pub fn view(
    create: &CreateView,
    result: &Schema,
    query: &Query<'_>,
    tables: &[std::sync::Arc<OpenTable>],
) -> Result<Definition> {
    if create.text.len() > MAX_VIEW_BYTES {
        return Err(Error::too_large("the query of a view", MAX_VIEW_BYTES as u64, "split it into several views"));
    }
    let has_settings =
        Sql::parse(&QueryRequest::from(create.text.as_str()).into())?.settings != SettingOverrides::default();
    if has_settings || !query.request.parameters.is_empty() || !query.request.query.params.is_empty() {
        return Err(Error::sql(sqlstate::NOT_SUPPORTED, "a view takes no parameters and no SETTINGS"));
    }
    let views = query.relations.views.iter().map(|open| open.view.name.as_str());
    let reads = Vec::from_iter(tables.iter().map(|table| table.name()).chain(views).map(fold_case));
    if reads.contains(&fold_case(&create.name)) {
        return Err(Error::invalid_query(format!("the view {:?} would read itself", create.name)));
    }
    let column = |(name, field): (String, &arrow::datatypes::FieldRef)| {
        let ty = PgType::of(field);
        ViewColumn { name, source: field.name().clone(), type_oid: ty.oid(), type_modifier: ty.modifier }
    };
    let encrypted = tables.iter().find(|table| table.layout.is_encrypted());
    let definition = ViewDefinition {
        query: create.text.clone(),
        columns: names(result, &create.columns)?.into_iter().zip(result.fields()).map(column).collect(),
        reads,
        zone: query.request.session.zone().map(str::to_owned),
        encrypted_with: encrypted.map(|table| (table.layout.table, table.name().to_owned())),
    };
    Ok(Definition::View { name: create.name.clone(), definition, or_replace: create.or_replace })
}
