//! Arrow IPC, as a stream or as a file, which is a stream between a magic number and a footer. arrow's own reader
//! allocates whatever a message declares, so the messages are framed and checked here.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{Message, root_as_message};
use eddyline_api::Result;

use super::columnar::{malformed, too_large};
use super::source::read_failure;

pub const ARROW_FILE_MAGIC: &[u8] = b"ARROW1\0\0";

pub struct IpcReader {
    pub schema: SchemaRef,
    input: Box<dyn Read + Send>,
    dictionaries: HashMap<i64, ArrayRef>,
    is_file: bool,
    max_bytes: u64,
}

impl IpcReader {
    pub fn new(input: Box<dyn Read + Send>, max_bytes: u64) -> Result<Self> {
        let (schema, dictionaries) = (Arc::new(Schema::empty()), HashMap::new());
        let mut reader = Self { schema, input, dictionaries, is_file: false, max_bytes };
        let mut prefix = reader.read_up_to(8)?;
        reader.is_file = prefix == ARROW_FILE_MAGIC;
        while reader.is_file && (prefix == ARROW_FILE_MAGIC || prefix == [0; 8]) {
            prefix = reader.read_up_to(8)?;
        }
        let metadata = reader.metadata(&prefix)?.unwrap_or_default();
        let schema = root_as_message(&metadata).ok().and_then(|message| message.header_as_schema());
        reader.schema = Arc::new(fb_to_schema(schema.ok_or_else(|| malformed("it has no schema"))?));
        Ok(reader)
    }

    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            let prefix = self.read_up_to(8)?;
            let Some(metadata) = self.metadata(&prefix)? else { return Ok(None) };
            let message = root_as_message(&metadata).map_err(malformed)?;
            let body = Buffer::from(self.read(message.bodyLength().unsigned_abs())?);
            let (bytes, version) = (declared_bytes(&message, &body), message.version());
            if bytes > self.max_bytes {
                return Err(too_large(self.max_bytes));
            }
            if let Some(batch) = message.header_as_record_batch() {
                let batch = read_record_batch(&body, batch, self.schema.clone(), &self.dictionaries, None, &version);
                return batch.map(Some).map_err(malformed);
            }
            let dictionary =
                message.header_as_dictionary_batch().ok_or_else(|| malformed("a message holds no rows"))?;
            read_dictionary(&body, dictionary, &self.schema, &mut self.dictionaries, &version).map_err(malformed)?;
            let held: u64 = self.dictionaries.values().map(|values| values.get_buffer_memory_size() as u64).sum();
            if held > self.max_bytes {
                return Err(too_large(self.max_bytes));
            }
        }
    }

    /// The metadata that `prefix` announces; `None` at the end.
    fn metadata(&mut self, prefix: &[u8]) -> Result<Option<Vec<u8>>> {
        match *prefix {
            [] if !self.is_file => Ok(None),
            [0xFF, 0xFF, 0xFF, 0xFF, 0, 0, 0, 0] => match self.is_file || self.read_up_to(1)?.is_empty() {
                true => Ok(None),
                false => Err(malformed("bytes follow the end of the stream")),
            },
            [0xFF, 0xFF, 0xFF, 0xFF, a, b, c, d] => self.read(u32::from_le_bytes([a, b, c, d]).into()).map(Some),
            _ => Err(malformed("it is cut short, or is not Arrow IPC")),
        }
    }

    fn read_up_to(&mut self, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(length.min(16 << 20) as usize);
        self.input.by_ref().take(length).read_to_end(&mut bytes).map(|_| bytes).map_err(read_failure)
    }

    fn read(&mut self, length: u64) -> Result<Vec<u8>> {
        if length > self.max_bytes {
            return Err(too_large(self.max_bytes));
        }
        Some(self.read_up_to(length)?)
            .filter(|bytes| bytes.len() as u64 == length)
            .ok_or_else(|| malformed("it is cut short"))
    }
}

/// What the message's values take once decompressed, counting at least a byte for each.
fn declared_bytes(message: &Message<'_>, body: &[u8]) -> u64 {
    let batch = message.header_as_record_batch().or_else(|| message.header_as_dictionary_batch()?.data());
    let Some(batch) = batch else { return 0 };
    let values = batch.nodes().into_iter().flatten().map(|node| node.length()).chain([batch.length()]);
    let compressed =
        batch.compression().and(batch.buffers()).into_iter().flatten().filter(|buffer| buffer.length() > 0);
    let sizes = compressed.filter_map(|buffer| body.get(buffer.offset() as usize..)?.first_chunk().copied());
    let bytes = sizes.map(|size| i64::from_le_bytes(size).unsigned_abs()).fold(0, u64::saturating_add);
    bytes.max(values.map(i64::unsigned_abs).max().unwrap_or_default())
}
