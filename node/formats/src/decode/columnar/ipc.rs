//! Reads Arrow IPC. A stream is read message by message, and a file is read through its footer. The arrow crate's
//! readers allocate whatever size a message declares, so this module finds the messages itself, and checks their sizes
//! before Arrow decodes them.

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::SchemaRef;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow::ipc::{Block, Message, root_as_footer, root_as_message};
use eddyline_api::Result;
use parquet::file::reader::ChunkReader;

use super::{check_is_one_file, malformed, too_large};
use crate::decode::input::{Stream, read_failure};

pub const ARROW_FILE_MAGIC: &[u8] = b"ARROW1\0\0";
/// The size of a file's trailer, which holds the length of the footer (4 bytes) and then `ARROW1`.
const TRAILER_BYTES: usize = 10;
const CONTINUATION_MARKER: &[u8] = &[0xFF; 4];

pub struct IpcReader {
    pub schema: SchemaRef,
    frames: Box<dyn Iterator<Item = Result<Frame>> + Send>,
    dictionaries: HashMap<i64, ArrayRef>,
    max_bytes: u64,
}

/// One message, not yet decoded.
struct Frame {
    metadata: Vec<u8>,
    body: Buffer,
}

impl IpcReader {
    pub fn stream(mut input: Stream, max_bytes: u64) -> Result<Self> {
        let metadata = next_frame(&mut input, max_bytes)?.map(|frame| frame.metadata).unwrap_or_default();
        let schema = schema_of(root_as_message(&metadata).ok().and_then(|message| message.header_as_schema()))?;
        let frames = std::iter::from_fn(move || next_frame(&mut input, max_bytes).transpose());
        Ok(Self { schema, frames: Box::new(frames), dictionaries: HashMap::new(), max_bytes })
    }

    /// Reads the blocks that the footer lists. A sequential read would not work, because writers differ in what they
    /// put between blocks and in where they put dictionaries.
    pub fn file(input: impl ChunkReader + 'static, max_bytes: u64) -> Result<Self> {
        let footer_bytes = read_footer(&input, max_bytes)?;
        let footer = root_as_footer(&footer_bytes).map_err(malformed)?;
        let schema = schema_of(footer.schema())?;
        let blocks: Vec<Block> =
            [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten().copied().collect();
        // Without this check, a small file could list one block many times, and decode to a huge size.
        if blocks.iter().map(block_bytes).fold(0, u64::saturating_add) > input.len() {
            return Err(malformed("its footer lists more than the file holds"));
        }
        let ends = blocks.iter().map(|block| block.offset().unsigned_abs().saturating_add(block_bytes(block)));
        check_is_one_file(&input, ends.max().unwrap_or_default(), b"ARROW1ARROW1")?;
        let frames = blocks.into_iter().map(move |block| read_block(&input, &block, max_bytes));
        Ok(Self { schema, frames: Box::new(frames), dictionaries: HashMap::new(), max_bytes })
    }

    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        while let Some(Frame { metadata, body }) = self.frames.next().transpose()? {
            let message = root_as_message(&metadata).map_err(malformed)?;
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
        Ok(None)
    }
}

fn schema_of(schema: Option<arrow::ipc::Schema<'_>>) -> Result<SchemaRef> {
    let schema = schema.ok_or_else(|| malformed("it has no schema"))?;
    if !schema.endianness().equals_to_target_endianness() {
        return Err(malformed("its byte order is not this machine's"));
    }
    Ok(Arc::new(fb_to_schema(schema)))
}

/// `None` at the end of the stream.
fn next_frame(input: &mut Stream, max_bytes: u64) -> Result<Option<Frame>> {
    let prefix = read_up_to(input, 8)?;
    let metadata = match *prefix.as_slice() {
        [] => return Ok(None),
        [0xFF, 0xFF, 0xFF, 0xFF, 0, 0, 0, 0] => {
            let is_last = read_up_to(input, 1)?.is_empty();
            return if is_last { Ok(None) } else { Err(malformed("bytes follow the end of the stream")) };
        }
        [0xFF, 0xFF, 0xFF, 0xFF, a, b, c, d] => {
            read_exactly(input, u32::from_le_bytes([a, b, c, d]).into(), max_bytes)?
        }
        _ => return Err(malformed("it is cut short, or is not Arrow IPC")),
    };
    let body_bytes = root_as_message(&metadata).map_err(malformed)?.bodyLength().unsigned_abs();
    Ok(Some(Frame { metadata, body: Buffer::from(read_exactly(input, body_bytes, max_bytes)?) }))
}

fn read_up_to(input: &mut Stream, length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(length.min(16 << 20) as usize);
    input.by_ref().take(length).read_to_end(&mut bytes).map_err(read_failure)?;
    Ok(bytes)
}

fn read_exactly(input: &mut Stream, length: u64, max_bytes: u64) -> Result<Vec<u8>> {
    if length > max_bytes {
        return Err(too_large(max_bytes));
    }
    let bytes = read_up_to(input, length)?;
    if bytes.len() as u64 == length { Ok(bytes) } else { Err(malformed("it is cut short")) }
}

fn read_footer(input: &impl ChunkReader, max_bytes: u64) -> Result<bytes::Bytes> {
    let cut_short = || malformed("it is cut short, and has no footer");
    let end = input.len().checked_sub(TRAILER_BYTES as u64).ok_or_else(cut_short)?;
    let trailer = input.get_bytes(end, TRAILER_BYTES).map_err(malformed)?;
    let length = trailer.first_chunk::<TRAILER_BYTES>().and_then(|trailer| read_footer_length(*trailer).ok());
    let length = length.ok_or_else(cut_short)?;
    let start = end.checked_sub(length as u64).ok_or_else(cut_short)?;
    if length as u64 > max_bytes {
        return Err(too_large(max_bytes));
    }
    input.get_bytes(start, length).map_err(malformed)
}

fn block_bytes(block: &Block) -> u64 {
    u64::from(block.metaDataLength().unsigned_abs()) + block.bodyLength().unsigned_abs()
}

fn read_block(input: &impl ChunkReader, block: &Block, max_bytes: u64) -> Result<Frame> {
    let (start, length) = (block.offset().unsigned_abs(), block_bytes(block));
    if length > max_bytes {
        return Err(too_large(max_bytes));
    }
    if start.saturating_add(length) > input.len() {
        return Err(malformed("its footer points beyond its end"));
    }
    let bytes = input.get_bytes(start, length as usize).map_err(malformed)?;
    let (head, body) = bytes.split_at(block.metaDataLength().unsigned_abs() as usize);
    // Skip the continuation marker (written since Arrow 0.15) and the 4-byte length.
    let metadata = head.strip_prefix(CONTINUATION_MARKER).unwrap_or(head).get(4..).unwrap_or_default();
    // `Buffer::from` copies the body to aligned memory, which Arrow arrays need.
    Ok(Frame { metadata: metadata.to_vec(), body: Buffer::from(body) })
}

/// Estimates the message's decoded size, for the check against `max_bytes`. The estimate is the greater of two numbers
/// that the message declares: the total size of its compressed buffers once decompressed, and the number of values in
/// its longest array.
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
