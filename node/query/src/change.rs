//! DELETE and UPDATE. Each runs as a query for the addresses of its rows and for their new values.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt64Array};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::UInt64Type;
use arrow::error::ArrowError;
use arrow::ipc::writer::StreamWriter;
use eddyline_api::wire::Format;
use eddyline_api::{Error, Result, TableSpec, fold_case};
use eddyline_compaction::Change;
use eddyline_ingest::input::{Decoder, ReadOptions, Source};

use crate::Execution;
use crate::scan::{OpenTable, RowId};
use crate::sql::ChangeStatement;

const MAX_BATCH_BYTES: u64 = 1 << 30;

/// Returns an execution whose one row has the number of rows changed.
pub async fn apply(statement: &ChangeStatement, mut change: Change, mut execution: Execution) -> Result<Execution> {
    let table = execution.tables.iter().find(|table| fold_case(table.name()) == fold_case(&statement.table)).cloned();
    let table = table.ok_or_else(|| Error::table_not_found(&statement.table))?;
    let (files, assigned, mut rows) = (&table.view.snapshot.files, assigned_columns(statement, &table)?, 0);
    let id_column = if assigned.is_empty() { 0 } else { table.row_id_column() };
    while let Some(batch) = execution.next_batch().await? {
        // The other rows arrived after the statement began, and count as coming after it.
        let ids = |batch: &RecordBatch| batch.column(id_column).as_primitive::<UInt64Type>().values().clone();
        let is_covered = |id: RowId| files.get(id.source()).is_some_and(|file| change.covers(file, id.row() as u32));
        let in_files = BooleanArray::from_iter(ids(&batch).iter().map(|id| is_covered(RowId(*id))));
        let batch = filter_record_batch(&batch, &in_files).map_err(Error::internal)?;
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        for id in ids(&batch).iter().copied().map(RowId) {
            by_file.entry(id.source()).or_default().push(id.row() as u32);
        }
        for (file, rows) in by_file {
            if assigned.is_empty() { change.delete(&files[file], rows) } else { change.replace(&files[file], rows)? }
        }
        if !assigned.is_empty() && batch.num_rows() > 0 {
            change.insert(&table.layout, updated_rows(&table, &assigned, &batch)?).await?;
        }
        rows += batch.num_rows() as u64;
    }
    change.commit().await?;
    // The change is made, so running out of time must not report a failure now.
    execution.without_deadline().of_arrays([("rows", Arc::new(UInt64Array::from(vec![rows])) as ArrayRef)])
}

fn assigned_columns(statement: &ChangeStatement, table: &OpenTable) -> Result<Vec<usize>> {
    let (spec, mut columns) = (&table.view.snapshot.table.definition.spec, Vec::new());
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

/// `batch` has the file's columns, the row's id, and the new values.
fn updated_rows(table: &OpenTable, assigned: &[usize], batch: &RecordBatch) -> Result<RecordBatch> {
    let spec = &table.view.snapshot.table.definition.spec;
    let spec = TableSpec::new(assigned.iter().map(|column| spec.columns[*column].clone()).collect());
    let mut columns = batch.columns()[..table.row_id_column()].to_vec();
    let appended = as_append(table, assigned, batch).map_err(Error::invalid_query)?;
    let given = &batch.columns()[table.row_id_column() + 1..];
    for ((column, values), given) in assigned.iter().zip(decode(appended, &spec)?.columns()).zip(given) {
        // An append takes JSON's null, and words such as NA, for NULL.
        if values.logical_null_count() > given.logical_null_count() {
            let name = table.layout.schema.field(*column).name();
            return Err(Error::invalid_query(format!(
                "a new value of {name:?} could only be stored as NULL; write NULL"
            )));
        }
        columns[*column] = values.clone();
    }
    for (column, source, _) in table.layout.hints().filter(|(_, source, _)| assigned.contains(source)) {
        columns[column] = table.layout.file_columns[column].extract(&columns[source])?;
    }
    RecordBatch::try_new(table.layout.file_schema.clone(), columns).map_err(Error::internal)
}

fn as_append(table: &OpenTable, assigned: &[usize], batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for (column, source) in assigned.iter().zip(table.row_id_column() + 1..) {
        let (target, values) = (table.layout.schema.field(*column), batch.column(source).clone());
        let field = batch.schema_ref().field(source).clone();
        fields.push(field.with_name(target.name()).with_data_type(values.data_type().clone()));
        columns.push(values);
    }
    let values = RecordBatch::try_new(Arc::new(arrow::datatypes::Schema::new(fields)), columns)?;
    let mut writer = StreamWriter::try_new(Vec::new(), values.schema_ref())?;
    writer.write(&values)?;
    writer.into_inner()
}

/// New values pass the checks of an append, so that no column ever holds what an append would refuse.
fn decode(arrow: Vec<u8>, spec: &TableSpec) -> Result<RecordBatch> {
    let refused = |error: Error| match error.row_errors.first() {
        Some(row) => Error::invalid_query(format!(
            "a new value of {:?} does not fit: {}",
            row.column.as_deref().unwrap_or_default(),
            row.message
        )),
        None => Error::invalid_query(error),
    };
    let (options, mut batches) = (ReadOptions::of_format(Some(Format::Arrow)), Vec::new());
    let mut decoder =
        Decoder::new(Source::Bytes(arrow.into()), &options, spec, false, MAX_BATCH_BYTES).map_err(refused)?;
    while let Some((batch, _)) = decoder.next_batch().map_err(refused)? {
        batches.push(batch);
    }
    let first = batches.first().ok_or_else(|| Error::internal("the new values are missing"))?;
    concat_batches(first.schema_ref(), &batches).map_err(Error::internal)
}
