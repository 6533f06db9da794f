//! Encodes a result's rows as messages.

use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, RecordBatch};
use arrow::datatypes::Schema;
use eddyline_api::{Error, Result};
use eddyline_formats::postgres::{CopyFormat, Layout, PgType, to_binary};
use eddyline_service::sent_text;
use pgwire::messages::data::{FieldDescription, RowDescription};

use super::statement::{check_codes, is_binary};
use super::wire::without_nul;

/// As many as a table can have.
const MAX_COLUMNS: usize = 2_000;
const COPY_DATA: u8 = b'd';
const DATA_ROW: u8 = b'D';

#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub ty: PgType,
    pub is_binary: bool,
}

/// How the client wants a result.
#[derive(Clone)]
pub enum Encoding {
    /// With the format codes of its columns.
    Rows(Vec<i16>),
    Copy(CopyFormat),
}

/// Whole messages, one for each row.
#[derive(Default)]
pub struct Chunk {
    pub bytes: Vec<u8>,
    /// Where each row ends in `bytes`.
    pub ends: Vec<usize>,
}

pub fn description(columns: &[Column]) -> RowDescription {
    let field = |Column { name, ty, is_binary }: &Column| {
        FieldDescription::new(without_nul(name), 0, 0, ty.oid(), ty.length(), ty.modifier, i16::from(*is_binary))
    };
    RowDescription::new(columns.iter().map(field).collect())
}

fn write_message(tag: u8, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len() + 1;
    out.extend([tag, 0, 0, 0, 0]);
    write(out);
    let length = (out.len() - start) as u32;
    out[start..start + 4].copy_from_slice(&length.to_be_bytes());
}

impl Encoding {
    pub fn columns(&self, schema: &Schema) -> Result<Vec<Column>> {
        if schema.fields().len() > MAX_COLUMNS {
            return Err(Error::too_large("the number of columns", MAX_COLUMNS as u64, "select fewer"));
        }
        let codes = match self {
            Self::Rows(codes) => check_codes(codes, schema.fields().len()).map(|()| codes.clone())?,
            Self::Copy(format) => vec![i16::from(format.layout == Layout::Binary)],
        };
        let columns = schema.fields().iter().enumerate().map(|(position, field)| Column {
            name: field.name().clone(),
            ty: PgType::of(field),
            is_binary: is_binary(&codes, position),
        });
        Ok(columns.collect())
    }

    /// `zone` is the session's. The first batch brings the header of a COPY with it.
    pub fn write(
        &self,
        columns: &[Column],
        batch: &RecordBatch,
        zone: Option<&str>,
        is_first: bool,
        chunk: &mut Chunk,
    ) -> Result<()> {
        let to_text = |values: &ArrayRef| sent_text(values, zone);
        let encode = |(values, column): (&ArrayRef, &Column)| match column.is_binary {
            true => to_binary(values, column.ty, &to_text),
            false => Ok(BinaryArray::from(to_text(values)?.as_string::<i32>().clone())),
        };
        let values = batch.columns().iter().zip(columns).map(encode).collect::<Result<Vec<_>>>()?;
        // A row of a result is laid out like one of a binary COPY.
        let binary = CopyFormat::new(Layout::Binary);
        let (tag, format) = if let Self::Copy(format) = self { (COPY_DATA, format) } else { (DATA_ROW, &binary) };
        let mut header = Vec::new();
        if is_first && tag == COPY_DATA {
            format.write_header(columns.iter().map(|column| column.name.as_str()), &mut header);
        }
        // Clients expect a line of names in a message of its own, but a binary header in that of the first row.
        if !header.is_empty() && format.layout != Layout::Binary {
            write_message(tag, &mut chunk.bytes, |out| out.append(&mut header));
        }
        for row in 0..batch.num_rows() {
            let fields = values.iter().map(|column| column.is_valid(row).then(|| column.value(row)));
            write_message(tag, &mut chunk.bytes, |out| {
                out.append(&mut header);
                format.write_row(fields, out);
            });
            chunk.ends.push(chunk.bytes.len());
        }
        Ok(())
    }
}
