//! Runs INSERT, `CREATE TABLE … AS` and `COPY … FROM`. The rows pass through in batches, and become visible together.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use eddyline_api::{ColumnSpec, Error, Result, TableSpec};
use eddyline_formats::postgres::{CopyDecoder, CopyFormat, PgType, Scalar};
use eddyline_storage::arrow_type;

use super::{checked, counted};
use crate::execution::Execution;
use crate::failure::from_datafusion;
use crate::functions::cast::Cast;
use crate::functions::list::list_of;
use crate::functions::time::session;
use crate::request::Request;
use crate::{Insertion, TableAccess};

/// COPY passes its rows on once they take this much.
const COPY_BATCH_BYTES: usize = 1 << 20;
/// It decodes this much at a time, since a short line can take many times its length.
const COPY_STEP_BYTES: usize = 16 << 10;

pub struct Destination {
    pub table: String,
    /// The columns that the values go to. A query may have values for only the first.
    pub columns: Vec<ColumnSpec>,
    /// The spec of the table, if it is created with these rows.
    pub new: Option<Box<TableSpec>>,
}

impl Destination {
    pub async fn insert(self, mut execution: Execution, access: &dyn TableAccess) -> Result<Execution> {
        let mut insertion = access.begin_insertion(&self.table, self.new.as_deref().cloned()).await?;
        let mut rows = 0;
        while let Some(batch) = execution.next_batch().await? {
            rows += self.write(&batch, &mut *insertion, &execution.deadline.clone()).await?;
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
                    rows += self.write(&self.parsed(decoder.take(), zone)?, &mut *insertion, &deadline).await?;
                }
            }
        }
        decoder.finish()?;
        rows += self.write(&self.parsed(decoder.take(), zone)?, &mut *insertion, &deadline).await?;
        insertion.commit().await?;
        counted(execution, rows)
    }

    async fn write(
        &self,
        rows: &RecordBatch,
        insertion: &mut dyn Insertion,
        deadline: &crate::Deadline,
    ) -> Result<u64> {
        if rows.num_rows() > 0 {
            deadline.bound(insertion.write(checked(rows, &self.columns)?)).await??;
        }
        Ok(rows.num_rows() as u64)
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
