//! A table's present columns, and how data written under an earlier spec is read as them.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{CastOptions, cast_with_options, take};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use eddyline_api::{ColumnType, Error, Result};
use eddyline_catalog::{Table, TableId};

use crate::arrow_field;
use crate::cipher::Key;

/// A row's identity, which files keep after the table's columns: its stream's id and its offset there.
const IDENTITY_COLUMNS: [(u32, &str); 2] = [(u32::MAX, "_eddyline_stream"), (u32::MAX - 1, "_eddyline_offset")];

#[derive(Debug, Clone)]
pub struct Column {
    pub id: u32,
    pub column_type: ColumnType,
    pub field: FieldRef,
    fill: Option<ArrayRef>,
}

pub struct Layout {
    pub table: TableId,
    pub schema_version: u64,
    /// The table's columns. `schema` has the same order.
    pub columns: Vec<Column>,
    pub schema: SchemaRef,
    /// Positions in `columns`.
    pub cluster_by: Vec<usize>,
    pub(crate) key: Option<Key>,
}

impl Column {
    fn new(id: u32, name: &str, column_type: ColumnType, nullable: bool) -> Self {
        Self { id, field: Arc::new(arrow_field(name, &column_type, nullable)), column_type, fill: None }
    }

    /// Stored values as this column's present type.
    pub fn widen(&self, stored: &ArrayRef) -> Result<ArrayRef> {
        let options = CastOptions { safe: false, ..CastOptions::default() };
        cast_with_options(stored, self.field.data_type(), &options).map_err(Error::internal)
    }

    /// The values in rows from before the column was added.
    pub fn fill(&self, rows: usize) -> Result<ArrayRef> {
        match &self.fill {
            Some(value) => take(&self.widen(value)?, &UInt32Array::from_value(0, rows), None).map_err(Error::internal),
            None => Ok(new_null_array(self.field.data_type(), rows)),
        }
    }
}

impl Layout {
    pub(crate) fn new(table: &Table, key: Option<Key>) -> Result<Self> {
        let definition = &table.definition;
        let mut columns = Vec::new();
        for (spec, stored) in definition.spec.columns.iter().zip(&definition.columns) {
            let fill = stored.fill.as_deref().map(decode_fill).transpose()?;
            columns
                .push(Column { fill, ..Column::new(stored.id, &spec.name, spec.column_type.clone(), spec.nullable) });
        }
        Ok(Self {
            table: table.id,
            schema_version: definition.schema_version,
            schema: schema_of(&columns),
            columns,
            cluster_by: definition.spec.cluster_by.iter().filter_map(|name| definition.spec.position(name)).collect(),
            key,
        })
    }

    pub fn is_encrypted(&self) -> bool {
        self.key.is_some()
    }

    /// The columns of a file: the table's, then each row's stream and offset.
    pub fn file_columns(&self) -> Vec<Column> {
        let identity = IDENTITY_COLUMNS.map(|(id, name)| Column::new(id, name, ColumnType::UInt64, false));
        self.columns.iter().cloned().chain(identity).collect()
    }

    /// The schema of a log block, in which a column's name is its id.
    pub(crate) fn block_schema(&self) -> SchemaRef {
        let field = |column: &Column| column.field.as_ref().clone().with_name(column.id.to_string());
        Arc::new(Schema::new(self.columns.iter().map(field).collect::<Vec<_>>()))
    }
}

pub(crate) fn schema_of(columns: &[Column]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|column| column.field.clone()).collect::<Vec<_>>()))
}

/// Encodes one value as a column's `fill`.
pub fn encode_fill(value: ArrayRef) -> Result<String> {
    let schema = Schema::new(vec![Field::new("fill", DataType::clone(value.data_type()), true)]);
    let batch = RecordBatch::try_new(Arc::new(schema), vec![value]);
    Ok(STANDARD.encode(batch.and_then(|batch| to_ipc(&batch)).map_err(Error::internal)?))
}

fn decode_fill(text: &str) -> Result<ArrayRef> {
    let batch = STANDARD.decode(text).ok().and_then(|bytes| from_ipc(&bytes).ok());
    let value = batch.and_then(|batch| batch.columns().first().cloned());
    value.ok_or_else(|| Error::damaged("the catalog", "a column's fill value cannot be read"))
}

pub(crate) fn to_ipc(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let options = IpcWriteOptions::try_new(16, false, arrow::ipc::MetadataVersion::V5)?;
    let mut writer = StreamWriter::try_new_with_options(Vec::new(), batch.schema_ref(), options)?;
    writer.write(batch)?;
    writer.into_inner()
}

pub(crate) fn from_ipc(bytes: &[u8]) -> Result<RecordBatch, ArrowError> {
    StreamReader::try_new(bytes, None)?.next().unwrap_or_else(|| Err(ArrowError::IpcError("no batch".into())))
}
