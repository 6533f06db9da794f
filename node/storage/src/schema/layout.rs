//! A table's layout: its current and hidden columns, and how data written under an earlier spec maps to them.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::{SortOptions, take};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::{IpcWriteOptions, StreamWriter};
use arrow::row::{RowConverter, SortField};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use eddyline_api::{ColumnType, Error, IndexType, Period, Result, TableSpec};
use eddyline_catalog::{Mutation, Table, TableId};

use crate::arrow_field;
use crate::encryption::cipher::Key;
use crate::encryption::text::TextKey;
use crate::schema::hints;
use crate::schema::types::widen;

/// The ids of the two hidden columns that identify a row: its stream id and its offset.
pub(crate) const STREAM_ID: u32 = u32::MAX;
pub(crate) const OFFSET_ID: u32 = u32::MAX - 1;
/// The id of the hidden column `deleted_at`, which holds the time of deletion in a tombstone, and NULL in other rows.
/// Only tables with a primary key have it.
const DELETED_AT_ID: u32 = u32::MAX - 2;
/// The ids of the two hidden columns that order rows by arrival. The writer epoch grows when the table gets a new
/// writer, and the sequence number grows with each row of one writer. A table has these columns only if it has a
/// primary key but no version column.
const WRITER_EPOCH_ID: u32 = u32::MAX - 3;
const SEQUENCE_ID: u32 = u32::MAX - 4;
/// The id of the hidden column `is_final`, which is true in the tombstones that DELETE writes. Such a tombstone wins
/// over a row with the same key and version, so that sending the deleted row again does not bring it back. Only tables
/// with a version column have this column.
const IS_FINAL_ID: u32 = u32::MAX - 5;
/// The id of the hidden column `patch`, which says which values a patch sets. It is NULL in a row that sets them all.
const PATCH_ID: u32 = u32::MAX - 6;
/// Hint columns are numbered from here in each file, so the same hint can have different ids in different files.
pub(crate) const FIRST_HINT_ID: u32 = 1 << 31;

#[derive(Debug, Clone)]
pub struct Column {
    pub id: u32,
    pub column_type: ColumnType,
    /// Whether the spec allows NULL. `field` may be nullable even if this is false, because a tombstone has NULL in
    /// every column of the spec except the primary key and the version column.
    pub nullable: bool,
    pub field: FieldRef,
    /// Set if the column's values are extracted from a JSON column.
    pub hint: Option<Arc<Hint>>,
    fill: Option<ArrayRef>,
}

/// The JSON column that a hint's values are extracted from, and the path to them within each document.
#[derive(Debug)]
pub struct Hint {
    pub source: Column,
    /// Keys joined by dots. Within an array, a numeric key is an index.
    pub path: String,
}

/// Everything needed to read and write a table's data under its current spec. Columns are referred to by their position
/// in `file_columns`.
pub struct Layout {
    pub table: TableId,
    /// With its defaults decrypted.
    pub spec: TableSpec,
    pub schema_version: u64,
    spec_version: u64,
    /// The table's columns. `schema` has the same order.
    pub columns: Vec<Column>,
    pub schema: SchemaRef,
    /// The columns of a file: `columns`, then stream id and offset, the hidden primary key columns, the hint
    /// columns, and any dropped columns. `file_schema` has the same order.
    pub file_columns: Vec<Column>,
    pub file_schema: SchemaRef,
    pub cluster_by: Vec<usize>,
    /// The columns that have a bloom index.
    pub blooms: Vec<usize>,
    /// The columns that have a text index.
    pub texts: Vec<usize>,
    pub projections: Vec<Projection>,
    pub primary_key: Option<PrimaryKey>,
    /// The column and the period of the table's `retention`.
    pub(crate) retention: Option<(usize, Period)>,
    /// The table's data key, if the table is encrypted.
    pub(crate) key: Option<Key>,
}

/// Tells a table's schemas apart, for caches. The schema version alone can recur after a catalog was mended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SchemaKey(u64, u64);

pub struct Projection {
    pub name: String,
    pub columns: Vec<usize>,
}

pub struct PrimaryKey {
    pub columns: Vec<usize>,
    /// The columns that order the versions of a key; the greatest is the newest. They are
    /// `(version, is_final, stream, offset)`, or `(writer epoch, sequence)` if there is no version column.
    pub order: Vec<usize>,
    pub deleted_at: usize,
    pub patch: usize,
    /// `None` if there is no version column.
    pub is_final: Option<usize>,
}

impl Column {
    fn new(id: u32, name: &str, column_type: ColumnType, nullable: bool) -> Self {
        Self {
            id,
            field: Arc::new(arrow_field(name, &column_type, nullable)),
            column_type,
            nullable,
            hint: None,
            fill: None,
        }
    }

    /// Casts stored values to this column's current type.
    pub fn widen(&self, stored: &ArrayRef) -> Result<ArrayRef> {
        widen(stored, self.field.data_type()).map_err(Error::internal)
    }

    /// Computes a hint column's values from `documents`, the values of its source column.
    pub fn extract(&self, documents: &ArrayRef) -> Result<ArrayRef> {
        hints::extract(documents, self.hint.as_ref().map_or("", |hint| &hint.path), &self.column_type)
    }

    /// The bytes per row of the array that [`Self::fill`] returns.
    pub fn fill_bytes(&self) -> u64 {
        self.fill.as_ref().and_then(|value| value.to_data().get_slice_memory_size().ok()).unwrap_or(8) as u64
    }

    /// The column's values for `rows` rows that were written before the column was added.
    pub fn fill(&self, rows: usize) -> Result<ArrayRef> {
        let _claim = eddyline_memory::claim(self.fill_bytes() * rows as u64)?;
        match &self.fill {
            Some(value) => take(&self.widen(value)?, &UInt32Array::from_value(0, rows), None).map_err(Error::internal),
            None => Ok(new_null_array(self.field.data_type(), rows)),
        }
    }
}

impl Layout {
    /// Keeps the columns that `spec_changes` dropped.
    pub(crate) fn new(table: &Table, spec_changes: &[Mutation], key: Option<Key>) -> Result<Self> {
        let definition = match key.clone().filter(|_| table.definition.needs_key()) {
            Some(key) => &table.definition.clone().decrypted(&TextKey(key))?,
            None => &table.definition,
        };
        let spec = &definition.spec;
        let (mut columns, key_and_version) = (Vec::new(), spec.key_and_version());
        for (position, (column, stored)) in spec.columns.iter().zip(&definition.columns).enumerate() {
            let may_be_null = column.nullable || !(key_and_version.is_empty() || key_and_version.contains(&position));
            columns.push(Column {
                fill: stored.fill.as_deref().map(decode_fill).transpose()?,
                nullable: column.nullable,
                ..Column::new(stored.id, &column.name, column.column_type.clone(), may_be_null)
            });
        }
        let (mut file_columns, primary_key) = with_hidden_columns(spec, columns.clone());
        let hints = spec
            .columns
            .iter()
            .zip(&columns)
            .flat_map(|(column, source)| column.hints.iter().map(move |hint| (source, hint)));
        for (id, (source, (path, column_type))) in (FIRST_HINT_ID..).zip(hints) {
            let column = Column::new(id, &format!("_eddyline_hint:{}:{path}", source.id), column_type.clone(), true);
            file_columns
                .push(Column { hint: Some(Arc::new(Hint { source: source.clone(), path: path.clone() })), ..column });
        }
        for change in spec_changes {
            for dropped in change.spec_change(key.clone().map(TextKey).as_ref())?.dropped {
                let (id, fill) = (dropped.stored.id, dropped.stored.fill.as_deref().map(decode_fill).transpose()?);
                let column = Column::new(id, &format!("_eddyline_dropped:{id}"), dropped.spec.column_type, true);
                file_columns.push(Column { fill, ..column });
            }
        }
        let projection = |projection: &eddyline_api::Projection| Projection {
            name: projection.name.clone(),
            columns: spec.positions(&projection.cluster_by),
        };
        Ok(Self {
            table: table.id,
            spec: spec.clone(),
            schema_version: definition.schema_version,
            spec_version: table.spec_version,
            schema: schema_of(&columns),
            columns,
            file_schema: schema_of(&file_columns),
            file_columns,
            cluster_by: spec.positions(if spec.cluster_by.is_empty() { &spec.primary_key } else { &spec.cluster_by }),
            blooms: spec.positions(spec.indexed(IndexType::Bloom)),
            texts: spec.positions(spec.indexed(IndexType::Text)),
            projections: spec.projections.iter().map(projection).collect(),
            primary_key,
            retention: spec.retention.as_ref().and_then(|kept| Some((spec.position(&kept.column)?, kept.period))),
            key,
        })
    }

    pub fn schema_key(&self) -> SchemaKey {
        SchemaKey(self.schema_version, self.spec_version)
    }

    pub fn is_encrypted(&self) -> bool {
        self.key.is_some()
    }

    pub fn text_key(&self) -> Option<TextKey> {
        self.key.clone().map(TextKey)
    }

    /// The positions of the stream id and offset columns.
    pub fn identity(&self) -> [usize; 2] {
        [self.columns.len(), self.columns.len() + 1]
    }

    /// For each hint column: its position, the position of its source column, and the hint.
    pub fn hints(&self) -> impl Iterator<Item = (usize, usize, &Hint)> {
        self.file_columns.iter().enumerate().filter_map(|(position, column)| {
            let hint = column.hint.as_deref()?;
            Some((position, self.columns.iter().position(|source| source.id == hint.source.id)?, hint))
        })
    }

    /// `cluster_by` in the form of a file's `sorted_by`: column ids joined by commas.
    pub fn sorted_by(&self) -> String {
        self.cluster_by.iter().map(|column| self.columns[*column].id.to_string()).collect::<Vec<_>>().join(",")
    }

    /// A converter from these columns to byte strings that sort in the same ascending order, NULLs last.
    pub fn ascending(&self, columns: &[usize]) -> Result<RowConverter> {
        let options = SortOptions { descending: false, nulls_first: false };
        let field =
            |column: &usize| SortField::new_with_options(self.file_schema.field(*column).data_type().clone(), options);
        RowConverter::new(columns.iter().map(field).collect()).map_err(Error::internal)
    }

    /// The schema of a log block: `file_columns` without the hint columns, `is_final`, the stream id and the offset. A
    /// row's stream id and offset come from the entry's header instead. Each field is named by its column id.
    pub(crate) fn block_schema(&self) -> SchemaRef {
        let columns = self
            .file_columns
            .iter()
            .filter(|column| column.hint.is_none() && ![STREAM_ID, OFFSET_ID, IS_FINAL_ID].contains(&column.id));
        let field = |column: &Column| column.field.as_ref().clone().with_name(column.id.to_string());
        Arc::new(Schema::new(columns.map(field).collect::<Vec<_>>()))
    }
}

fn with_hidden_columns(spec: &TableSpec, mut columns: Vec<Column>) -> (Vec<Column>, Option<PrimaryKey>) {
    let mut add = |id, name, column_type| {
        let fill = (id == IS_FINAL_ID).then(|| Arc::new(BooleanArray::from(vec![false])) as ArrayRef);
        columns.push(Column { fill, ..Column::new(id, name, column_type, [DELETED_AT_ID, PATCH_ID].contains(&id)) });
        columns.len() - 1
    };
    let stream = add(STREAM_ID, "_eddyline_stream", ColumnType::UInt64);
    let offset = add(OFFSET_ID, "_eddyline_offset", ColumnType::UInt64);
    let primary_key = (!spec.primary_key.is_empty()).then(|| {
        let deleted_at = add(DELETED_AT_ID, "_eddyline_deleted_at", ColumnType::Timestamp);
        let (order, is_final) = match spec.positions(&spec.version_column).pop() {
            Some(version) => {
                let is_final = add(IS_FINAL_ID, "_eddyline_final", ColumnType::Bool);
                (vec![version, is_final, stream, offset], Some(is_final))
            }
            None => {
                let epoch = add(WRITER_EPOCH_ID, "_eddyline_tenure", ColumnType::UInt64);
                (vec![epoch, add(SEQUENCE_ID, "_eddyline_sequence", ColumnType::UInt64)], None)
            }
        };
        let patch = add(PATCH_ID, "_eddyline_patch", ColumnType::Bytes);
        PrimaryKey { columns: spec.positions(&spec.primary_key), order, deleted_at, patch, is_final }
    });
    (columns, primary_key)
}

fn schema_of(columns: &[Column]) -> SchemaRef {
    Arc::new(Schema::new(columns.iter().map(|column| column.field.clone()).collect::<Vec<_>>()))
}

/// Encodes the value that a newly added column has in the existing rows, for the catalog to store as the column's
/// `fill`.
pub fn encode_fill(value: ArrayRef) -> Result<String> {
    let schema = Schema::new(vec![Field::new("fill", DataType::clone(value.data_type()), true)]);
    let batch = RecordBatch::try_new(Arc::new(schema), vec![value]);
    Ok(STANDARD.encode(batch.and_then(|batch| to_ipc(&batch)).map_err(Error::internal)?))
}

fn decode_fill(text: &str) -> Result<ArrayRef> {
    let batch = STANDARD.decode(text).ok().and_then(|bytes| from_ipc(bytes).ok());
    let value = batch.and_then(|batch| batch.columns().first().cloned());
    value.ok_or_else(|| Error::damaged("the catalog", "a column's fill value cannot be read"))
}

/// The approximate overhead of one column in Arrow IPC, excluding its values and its null bitmap.
const IPC_COLUMN_BYTES: usize = 256;

pub(crate) fn to_ipc(batch: &RecordBatch) -> Result<Vec<u8>, ArrowError> {
    let options = IpcWriteOptions::try_new(16, false, arrow::ipc::MetadataVersion::V5)?;
    let framing = (1 + batch.num_columns()) * (IPC_COLUMN_BYTES + batch.num_rows() / 8);
    let buffer = Vec::with_capacity(crate::batch_bytes(batch) as usize + framing);
    let mut writer = StreamWriter::try_new_with_options(buffer, batch.schema_ref(), options)?;
    writer.write(batch)?;
    writer.into_inner()
}

/// Decodes one batch without copying: its arrays point into `bytes`.
pub(crate) fn from_ipc(bytes: Vec<u8>) -> Result<RecordBatch, ArrowError> {
    StreamDecoder::new().decode(&mut bytes.into())?.ok_or_else(|| ArrowError::IpcError("no batch".into()))
}
