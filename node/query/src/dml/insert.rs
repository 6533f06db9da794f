//! Runs INSERT, `CREATE TABLE … AS` and `COPY … FROM`. The rows pass through in batches, and become visible together.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use eddyline_api::{ColumnSpec, Error, Result, TableSpec, sqlstate};
use eddyline_formats::postgres::{CopiedRows, CopyDecoder, CopyFormat, PgType, Scalar};
use eddyline_storage::arrow_type;

use super::{checked, counted};
use crate::execution::Execution;
use crate::failure::from_datafusion;
use crate::functions::cast::Cast;
use crate::functions::list::list_of;
use crate::functions::time::session;
use crate::request::Request;
use crate::{Deadline, Insertion, TableAccess};

/// COPY passes its rows on once they take this much.
const COPY_BATCH_BYTES: usize = 1 << 20;
/// It decodes this much at a time, since a short line can take many times its length.
const COPY_STEP_BYTES: usize = 16 << 10;

pub struct Destination {
    table: String,
    /// The columns that the values go to. A query may have values for only the first.
    columns: Vec<ColumnSpec>,
    /// The names of the columns that need a value.
    required: Vec<String>,
    /// The spec of the table, if it is created with these rows.
    new: Option<Box<TableSpec>>,
}

impl Destination {
    pub fn existing(table: &str, spec: &TableSpec, mut columns: Vec<ColumnSpec>) -> Self {
        let key = spec.key_and_version();
        let may_be_null = |column: &ColumnSpec| {
            column.nullable && !key.iter().any(|position| spec.columns[*position].name == column.name)
        };
        columns.iter_mut().for_each(|column| column.nullable = may_be_null(column));
        let required = spec.columns.iter().filter(|column| !may_be_null(column) && column.default.is_none());
        Self { table: table.to_owned(), columns, required: required.map(|it| it.name.clone()).collect(), new: None }
    }

    pub fn new_table(table: &str, spec: TableSpec) -> Self {
        let destination = Self::existing(table, &spec, spec.columns.clone());
        Self { new: Some(spec.into()), ..destination }
    }

    pub async fn insert(self, mut execution: Execution, access: &dyn TableAccess) -> Result<Execution> {
        let mut insertion = access.begin_insertion(&self.table, self.new.as_deref().cloned()).await?;
        let mut rows = 0;
        while let Some(batch) = execution.next_batch().await? {
            rows += write(self.checked(&batch)?, &mut *insertion, &execution.deadline.clone()).await?;
        }
        insertion.commit().await?;
        counted(execution, rows)
    }

    pub async fn copy(
        self,
        request: &Request,
        format: CopyFormat,
        execution: Execution,
        access: &dyn TableAccess,
    ) -> Result<Execution> {
        let input = request.copy_input.as_ref().ok_or_else(|| Error::internal("COPY has no input"))?;
        let (mut insertion, deadline) = (access.begin_insertion(&self.table, None).await?, execution.deadline.clone());
        deadline.bound(input.begin(&format, self.columns.len())).await?;
        let types = self.columns.iter().map(|column| (column.name.clone(), PgType::of_column(&column.column_type)));
        let (mut decoder, zone, mut rows) = (CopyDecoder::new(format, types.collect()), request.session.zone(), 0);
        while let Some(data) = deadline.bound(input.next()).await?? {
            for step in data.chunks(COPY_STEP_BYTES) {
                decoder.push(step)?;
                if decoder.held_bytes() >= COPY_BATCH_BYTES {
                    rows += write(self.copied(decoder.take(), zone)?, &mut *insertion, &deadline).await?;
                }
            }
        }
        decoder.finish()?;
        rows += write(self.copied(decoder.take(), zone)?, &mut *insertion, &deadline).await?;
        insertion.commit().await?;
        counted(execution, rows)
    }

    /// Makes every check of an append, so that none of the statement's rows can be diverted as bad.
    fn checked(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let given = &self.columns[..rows.num_columns()];
        match self.required.iter().find(|name| given.iter().all(|column| column.name != **name)) {
            _ if rows.num_rows() == 0 => Ok(rows.clone()),
            Some(name) => {
                let fault = format!("the column {name:?} needs a value: it is not nullable, and has no default");
                Err(Error::sql(sqlstate::NOT_NULL_VIOLATION, fault))
            }
            None => checked(rows, &self.columns),
        }
    }

    /// An error names the first line that is at fault.
    fn copied(&self, CopiedRows { columns, lines }: CopiedRows, zone: Option<&str>) -> Result<RecordBatch> {
        let convert =
            |rows: usize| self.checked(&self.parsed(columns.iter().map(|texts| texts.slice(0, rows)).collect(), zone)?);
        convert(lines.len()).map_err(|error| {
            if lines.is_empty() {
                return error;
            }
            let good_rows = Vec::from_iter(1..lines.len()).partition_point(|rows| convert(*rows).is_ok());
            convert(good_rows + 1).err().unwrap_or(error).within(format!("line {} of the data", lines[good_rows]))
        })
    }

    /// Reads each column's texts as a cast does. JSON stays text, which an append then checks.
    fn parsed(&self, columns: Vec<StringArray>, zone: Option<&str>) -> Result<RecordBatch> {
        let parse = |(texts, column): (StringArray, &ColumnSpec)| {
            let (ty, texts): (_, ArrayRef) = (PgType::of_column(&column.column_type), Arc::new(texts));
            let as_texts =
                || Cast::Strict.apply(&texts, &if ty.is_array { list_of(DataType::Utf8) } else { DataType::Utf8 });
            let values = match (ty.scalar, zone) {
                (Scalar::Jsonb, _) if !ty.is_array => Ok(texts.clone()),
                (Scalar::Timestamptz, Some(zone)) => {
                    as_texts().and_then(|texts| session::convert(&texts, zone.parse()?, "parse"))
                }
                _ => Cast::Strict.apply(&texts, &arrow_type(&column.column_type)),
            };
            let within = |error| from_datafusion(error).within(format!("column {:?}", column.name));
            values.map(|values| (column.name.clone(), values, true)).map_err(within)
        };
        let columns = columns.into_iter().zip(&self.columns).map(parse).collect::<Result<Vec<_>>>()?;
        RecordBatch::try_from_iter_with_nullable(columns).map_err(Error::internal)
    }
}

async fn write(rows: RecordBatch, insertion: &mut dyn Insertion, deadline: &Deadline) -> Result<u64> {
    let count = rows.num_rows() as u64;
    if count > 0 {
        deadline.bound(insertion.write(rows)).await??;
    }
    Ok(count)
}
