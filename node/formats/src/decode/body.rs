//! Decodes a whole input at once, under a memory limit, as an append needs.

use arrow::array::RecordBatch;
use bytes::Bytes;
use eddyline_api::{BadRows, Error, Result, TableSpec};
use eddyline_storage::{ROW_OVERHEAD_BYTES, batch_bytes};

use super::columnar::ColumnarReader;
use super::reader::Reader;
use super::{Decoder, Input, ReadOptions, Rejected, RowBuilder, Truncation, decompress};

/// The decoded rows may take at most this multiple of the body size limit.
const MAX_GROWTH: u64 = 4;
const MAX_DECODED_BYTES: u64 = 1 << 30;
/// The memory overhead of a diverted row, on top of its text.
const REJECTED_ROW_BYTES: u64 = 256;

/// Called with the number of bytes that decoding holds so far. Returning an error aborts decoding.
pub type Admit<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

/// The undecoded rows of an append. They can be decoded repeatedly, in case the table's spec changes before the write.
pub trait Rows: Send + Sync {
    fn decode(&self, spec: &TableSpec, bad_rows: BadRows, admit: Admit<'_>) -> Result<Decoded>;
}

#[derive(Default)]
pub struct Decoded {
    pub batches: Vec<RecordBatch>,
    pub rejected: Vec<Rejected>,
    /// To be applied before `batches`, which have only the rows that follow it.
    pub truncation: Option<Truncation>,
}

/// A request body as it was sent, possibly compressed.
pub struct Body {
    pub bytes: Bytes,
    pub options: ReadOptions,
    /// The limit on the body's size after decompression.
    pub max_bytes: u64,
}

impl Body {
    /// `admit` is called only if the body is compressed.
    pub fn decompressed(&self, admit: Admit<'_>) -> Result<Bytes> {
        decompress(self.bytes.clone(), self.options.compression, |bytes| {
            if bytes > self.max_bytes { Err(too_large("the decompressed body", self.max_bytes)) } else { admit(bytes) }
        })
    }

    /// The most bytes that the rows may take once decoded, if the body itself is limited to `max_bytes`.
    pub fn max_decoded_bytes(max_bytes: u64) -> u64 {
        max_bytes.saturating_mul(MAX_GROWTH).min(MAX_DECODED_BYTES)
    }
}

impl Rows for Body {
    fn decode(&self, spec: &TableSpec, bad_rows: BadRows, admit: Admit<'_>) -> Result<Decoded> {
        let mut decompressed_bytes = 0;
        let plain = self.decompressed(&mut |bytes| {
            decompressed_bytes = bytes;
            admit(bytes)
        })?;
        let max_bytes = Self::max_decoded_bytes(self.max_bytes);
        let mut options = self.options.clone();
        loop {
            let mut decoder = Decoder::new(Input::Bytes(plain.clone()), &options, spec, bad_rows, max_bytes)?;
            let outcome = read_all(&mut decoder, max_bytes, &mut |bytes| admit(decompressed_bytes + bytes));
            match decoder.learned_date_order() {
                Some(order) => options.date_order = Some(order),
                None => return outcome,
            }
        }
    }
}

/// Decodes a batch like an Arrow request body: its columns are matched to the table's by name, and their values are
/// checked and converted.
impl Rows for RecordBatch {
    fn decode(&self, spec: &TableSpec, bad_rows: BadRows, admit: Admit<'_>) -> Result<Decoded> {
        let reader = Reader::Columnar(ColumnarReader::of_batch(self.clone(), MAX_DECODED_BYTES)?);
        let builder = RowBuilder::new(spec, None, bad_rows, MAX_DECODED_BYTES);
        read_all(&mut Decoder { reader, builder, events: None }, MAX_DECODED_BYTES, admit)
    }
}

fn too_large(what: &str, limit: u64) -> Error {
    Error::too_large(what, limit, "send fewer rows at a time")
}

/// Gathers the batches of an append, as far as its limits allow.
pub(super) struct Gathering<'a> {
    pub decoded: Decoded,
    bytes: u64,
    rows: u64,
    max_bytes: u64,
    admit: Admit<'a>,
}

impl<'a> Gathering<'a> {
    pub fn new(max_bytes: u64, admit: Admit<'a>) -> Self {
        Self { decoded: Decoded::default(), bytes: 0, rows: 0, max_bytes, admit }
    }

    pub fn add(&mut self, (batch, rejected): (RecordBatch, Vec<Rejected>)) -> Result<()> {
        self.bytes +=
            batch_bytes(&batch) + rejected.iter().map(|row| row.raw.len() as u64 + REJECTED_ROW_BYTES).sum::<u64>();
        self.rows += batch.num_rows() as u64;
        if self.bytes + self.rows * ROW_OVERHEAD_BYTES > self.max_bytes {
            return Err(too_large("the decoded size of the rows", self.max_bytes));
        }
        (self.admit)(self.bytes)?;
        self.decoded.batches.push(batch);
        self.decoded.rejected.extend(rejected);
        Ok(())
    }
}

fn read_all(decoder: &mut Decoder, max_bytes: u64, admit: Admit<'_>) -> Result<Decoded> {
    let mut gathering = Gathering::new(max_bytes, admit);
    while let Some(batch) = decoder.next_batch()? {
        gathering.add(batch)?;
    }
    let mut decoded = gathering.decoded;
    decoded.truncation = decoder.truncation();
    let mut earlier = decoded.truncation.map_or(0, |truncation| truncation.rows_before as usize);
    for batch in &mut decoded.batches {
        let skipped = earlier.min(batch.num_rows());
        (*batch, earlier) = (batch.slice(skipped, batch.num_rows() - skipped), earlier - skipped);
    }
    Ok(decoded)
}
