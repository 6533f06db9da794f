//! Applies DELETE and UPDATE. Each runs as a query that returns the ids of the affected rows and, for an UPDATE, their
//! old and new values. [`insert`] adds rows.

mod insert;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{Schema, UInt64Type};
use eddyline_api::{BadRows, ColumnSpec, Error, Result, TableSpec, fold_case, sqlstate};
use eddyline_catalog::{Author, MutationKind};
use eddyline_compaction::Mutation;
use eddyline_formats::decode::Rows;
use eddyline_storage::versions::patch;
pub use insert::Destination;

use crate::exec::table::OpenTable;
use crate::exec::table::part::RowId;
use crate::execution::Execution;
use crate::sql::DmlStatement;

/// The table that a statement changes.
pub struct Target {
    table: Arc<OpenTable>,
    /// The positions of the columns that an UPDATE sets. Empty for a DELETE.
    assigned: Vec<usize>,
}

impl Target {
    pub fn of(statement: &DmlStatement, tables: &[Arc<OpenTable>]) -> Result<Self> {
        let table = tables.iter().find(|table| fold_case(table.name()) == fold_case(&statement.table));
        let table = table.ok_or_else(|| Error::table_not_found(&statement.table))?;
        Ok(Self { table: table.clone(), assigned: assigned_columns(statement, table)? })
    }
}

/// Deletes or updates the rows that `execution` returns, and commits. The result is one row: the number of rows
/// changed.
pub async fn apply(
    Target { table, assigned }: Target,
    mut mutation: Mutation,
    author: Author,
    mut execution: Execution,
) -> Result<Execution> {
    let files = &table.snapshot.state.files;
    let mut rows = 0;
    let id_column = if assigned.is_empty() { 0 } else { table.row_id_column() };
    while let Some(batch) = execution.next_batch().await? {
        // Skip the rows that arrived after the mutation began. They count as written after this statement.
        let ids = |batch: &RecordBatch| batch.column(id_column).as_primitive::<UInt64Type>().values().clone();
        let is_covered = |id: RowId| files.get(id.source()).is_some_and(|file| mutation.covers(file, id.row() as u32));
        let in_files = BooleanArray::from_iter(ids(&batch).iter().map(|id| is_covered(RowId(*id))));
        let batch = filter_record_batch(&batch, &in_files).map_err(Error::internal)?;
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for id in ids(&batch).iter().copied().map(RowId) {
            by_file.entry(id.source()).or_default().push(id.row() as u32);
        }
        for (file, rows) in by_file {
            if assigned.is_empty() {
                mutation.delete(&files[file], rows)
            } else {
                mutation.replace(&files[file], rows)?
            }
        }
        if !assigned.is_empty() && batch.num_rows() > 0 {
            mutation.insert(updated_rows(&table, &assigned, &batch)?).await?;
        }
        rows += batch.num_rows() as u64;
    }
    mutation.remove_expired(table.now).await?;
    mutation.commit(if assigned.is_empty() { MutationKind::Delete } else { MutationKind::Update }, author).await?;
    counted(execution, rows)
}

/// The result of a change that is committed. The deadline must not turn it into a failure now.
pub fn counted(execution: Execution, rows: u64) -> Result<Execution> {
    execution.without_deadline().with_arrays([("rows", Arc::new(UInt64Array::from(vec![rows])) as ArrayRef)])
}

fn assigned_columns(statement: &DmlStatement, table: &OpenTable) -> Result<Vec<usize>> {
    let (spec, mut columns) = (&table.snapshot.state.table.definition.spec, Vec::new());
    for (name, _) in &statement.assignments {
        let fault = match spec.position(name) {
            None => "is not a column of the table",
            Some(column) if columns.contains(&column) => "is set twice",
            Some(column) if spec.key_and_version().contains(&column) => {
                "belongs to the primary key or is its version; append a new version instead"
            }
            Some(column) => {
                columns.push(column);
                continue;
            }
        };
        return Err(Error::invalid_query(format!("{name:?} {fault}")));
    }
    Ok(columns)
}

/// Builds the updated rows, with the columns that the table's files have. If a `json` column was assigned, the columns
/// of its hints are recomputed. The columns of `batch` are the old row's file columns, then its row id, then one new
/// value for each of `assigned`.
fn updated_rows(table: &OpenTable, assigned: &[usize], batch: &RecordBatch) -> Result<RecordBatch> {
    let spec = &table.snapshot.state.table.definition.spec;
    let specs = Vec::from_iter(assigned.iter().map(|column| spec.columns[*column].clone()));
    let mut columns = batch.columns()[..table.row_id_column()].to_vec();
    let new_values = batch.project(&Vec::from_iter(table.row_id_column() + 1..batch.num_columns()));
    for (column, values) in assigned.iter().zip(checked(&new_values.map_err(Error::internal)?, &specs)?.columns()) {
        columns[*column] = values.clone();
    }
    for (column, source, _) in table.layout.hints().filter(|(_, source, _)| assigned.contains(source)) {
        columns[column] = table.layout.file_columns[column].extract(&columns[source])?;
    }
    if let Some(key) = &table.layout.primary_key {
        columns[key.patch] = patch::after_update(&table.layout, key, &columns[key.patch], assigned)?;
    }
    RecordBatch::try_new(table.layout.file_schema.clone(), columns).map_err(Error::internal)
}

/// Validates and converts new values as an append would, so that SQL cannot store what an append refuses. `given` has
/// values for the first of `columns`, and must have a row.
fn checked(given: &RecordBatch, columns: &[ColumnSpec]) -> Result<RecordBatch> {
    let spec = TableSpec::new(columns[..given.num_columns()].to_vec());
    let fields = given.schema_ref().fields().iter().zip(columns);
    let schema = Schema::new(Vec::from_iter(fields.map(|(field, it)| field.as_ref().clone().with_name(&it.name))));
    let given = RecordBatch::try_new(Arc::new(schema), given.columns().to_vec()).map_err(Error::internal)?;
    let refused = |error: Error| match error.row_errors.first() {
        Some(row) => {
            let column = row.column.as_deref().unwrap_or_default();
            let nulls = given.column_by_name(column).and_then(|values| values.logical_nulls());
            let is_null = nulls.is_some_and(|nulls| nulls.is_null(row.row as usize));
            let state = if is_null { sqlstate::NOT_NULL_VIOLATION } else { sqlstate::DATA_EXCEPTION };
            Error::sql(state, format!("a new value of {column:?} does not fit: {}", row.message))
        }
        None => Error::invalid_query(error),
    };
    let batches = given.decode(&spec, BadRows::Error, &mut |_| Ok(())).map_err(refused)?.batches;
    let first = batches.first().ok_or_else(|| Error::internal("the new values are missing"))?;
    let values = concat_batches(first.schema_ref(), &batches).map_err(Error::internal)?;
    // An append turns JSON `null` and words such as `NA` into NULL. Fail rather than store a NULL that was not asked for.
    let gains_nulls =
        |column: &usize| values.column(*column).logical_null_count() > given.column(*column).logical_null_count();
    match (0..values.num_columns()).find(gains_nulls).map(|column| &columns[column].name) {
        Some(name) => Err(Error::invalid_query(format!(
            "a new value of {name:?} could only be stored as NULL, as JSON's null is; write NULL"
        ))),
        None => Ok(values),
    }
}
