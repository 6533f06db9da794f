//! Decrypts and decodes any subset of a column's pages, without reading the Parquet footer.

use std::cell::RefCell;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::{cast, filter};
use arrow::datatypes::{DataType, Field, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups, RowSelection};
use parquet::arrow::{ArrowSchemaConverter, FieldLevels, ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageIterator, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, FileMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use zstd::bulk::Decompressor;

use crate::encryption::cipher::Cipher;

/// Decides between two ways to decode some of the rows in a set of pages. If the wanted rows form at most
/// `rows / ROWS_PER_SKIP` ranges, the decoder skips the rows between them. With more ranges, it is faster to decode all
/// rows and then filter them.
const ROWS_PER_SKIP: usize = 96;
/// If at most one in this many rows is wanted, strings are decoded as views, and only the wanted values are copied.
const ROWS_PER_COPY: usize = 4;
/// If at least this many rows are wanted, text that is stored with a dictionary is returned as a dictionary array.
const MIN_DICTIONARY_ROWS: usize = 16;

/// Some pages of one leaf (Parquet column), each with its page header.
pub struct LeafPages {
    /// The dictionary page first, if there is one.
    pub pages: Vec<Bytes>,
    /// The first row of each data page. Rows are counted from 0 across `pages`, ignoring the pages that were not read.
    pub first_rows: Vec<usize>,
    pub rows: usize,
}

/// Decodes one leaf (Parquet column) of a column type. Decoders are cached, since building one takes longer than
/// decoding a page.
pub struct LeafDecoder {
    levels: FieldLevels,
    /// `view_levels` decodes the leaf as `Utf8View`, and `dictionary_levels` as a dictionary array. Both are `None`
    /// unless the column is text.
    view_levels: Option<FieldLevels>,
    dictionary_levels: Option<FieldLevels>,
    metadata: ParquetMetaData,
    chunk: ColumnChunkMetaData,
    is_nested: bool,
}

impl LeafDecoder {
    pub fn new(field: Field, leaf: usize) -> Result<Self> {
        let parquet_schema = Arc::new(ArrowSchemaConverter::new().convert(&Schema::new(vec![field.clone()]))?);
        let levels_of = |field: Field| {
            let mask = ProjectionMask::leaves(&parquet_schema, [leaf]);
            parquet_to_arrow_field_levels(&parquet_schema, mask, Some(&vec![field].into()))
        };
        let is_text = *field.data_type() == DataType::Utf8;
        let text_as = |data_type| is_text.then(|| levels_of(field.clone().with_data_type(data_type))).transpose();
        let view_levels = text_as(DataType::Utf8View)?;
        let dictionary_levels = text_as(DataType::Dictionary(DataType::Int32.into(), DataType::Utf8.into()))?;
        let (is_nested, levels) = (field.data_type().is_nested(), levels_of(field)?);
        // This metadata declares no compression, so the parquet crate leaves decompression to `Decompressed`.
        let chunk = ColumnChunkMetaData::builder(parquet_schema.column(leaf)).build()?;
        let metadata = ParquetMetaData::new(FileMetaData::new(1, 0, None, None, parquet_schema, None), Vec::new());
        Ok(Self { levels, view_levels, dictionary_levels, metadata, chunk, is_nested })
    }

    /// Decodes the `wanted` rows of `pages`. For a nested column, the array keeps the nesting but has only this leaf.
    pub fn decode(&self, pages: LeafPages, wanted: BooleanBuffer) -> Result<ArrayRef> {
        let (rows, source) = (pages.rows, Source { decoder: self, pages: Arc::new(pages) });
        let read = |levels, count, selection| {
            let mut reader = ParquetRecordBatchReader::try_new_with_row_groups(levels, &source, count, selection)?;
            let batch = reader.next().transpose()?.filter(|batch| batch.num_rows() == count);
            Result::<_>::Ok(batch.ok_or_else(|| ParquetError::General("rows are missing".into()))?.remove_column(0))
        };
        if let Some(dictionary) =
            self.dictionary_levels.as_ref().filter(|_| wanted.count_set_bits() >= MIN_DICTIONARY_ROWS)
            && source.is_dictionary_encoded()?
        {
            return Ok(filter(&read(dictionary, rows, None)?, &wanted.into())?);
        }
        let (count, ranges) = (wanted.count_set_bits(), || wanted.set_slices().map(|(start, end)| start..end));
        if count == rows {
            return read(&self.levels, rows, None);
        }
        // If the wanted rows form few ranges, skip the rows between them. If that fails, fall through and decode all
        // rows: the parquet crate can decode, but not skip, delta-encoded 32-bit integers whose running sum overflows.
        if !self.is_nested
            && ranges().nth(rows / ROWS_PER_SKIP).is_none()
            && let Ok(array) = read(&self.levels, count, Some(RowSelection::from_consecutive_ranges(ranges(), rows)))
        {
            return Ok(array);
        }
        Ok(match self.view_levels.as_ref().filter(|_| count * ROWS_PER_COPY <= rows) {
            Some(views) => cast(&filter(&read(views, rows, None)?, &wanted.into())?, &DataType::Utf8)?,
            None => filter(&read(&self.levels, rows, None)?, &wanted.into())?,
        })
    }
}

/// Assembles one array of `data_type` from `leaves`, which has one array for each of the type's Parquet columns. Those
/// are decoded separately because their pages end at different rows.
pub fn zip(data_type: &DataType, leaves: &mut dyn Iterator<Item = ArrayRef>) -> Result<ArrayRef> {
    let mut leaves = leaves.take(leaf_count(data_type)).peekable();
    let first = leaves.peek().cloned().ok_or_else(|| ParquetError::General("a leaf is missing".into()))?;
    Ok(match data_type {
        DataType::List(element) => {
            let values = zip(element.data_type(), &mut leaves.map(|leaf| leaf.as_list::<i32>().values().clone()))?;
            let offsets = first.as_list::<i32>().offsets().clone();
            Arc::new(ListArray::try_new(element.clone(), offsets, values, first.nulls().cloned())?)
        }
        DataType::Struct(fields) => {
            let mut children = leaves.map(|leaf| leaf.as_struct().column(0).clone());
            let children = fields.iter().map(|field| zip(field.data_type(), &mut children)).collect::<Result<_>>()?;
            Arc::new(StructArray::try_new(fields.clone(), children, first.nulls().cloned())?)
        }
        _ => first,
    })
}

fn leaf_count(data_type: &DataType) -> usize {
    match data_type {
        DataType::List(element) => leaf_count(element.data_type()),
        DataType::Struct(fields) => fields.iter().map(|field| leaf_count(field.data_type())).sum(),
        _ => 1,
    }
}

/// Decrypts one page under Parquet modular encryption. A page is two modules, header and body, each stored as a length
/// and a ciphertext.
///
/// `chunk` is `(row group, Parquet column)`. `page` is the page's number in that chunk, or `None` for the dictionary.
pub fn decrypt(
    cipher: &Cipher,
    file_aad: &[u8],
    chunk: (usize, usize),
    page: Option<usize>,
    stored: &[u8],
) -> Option<Bytes> {
    let module_types = if page.is_some() { [4, 2] } else { [5, 3] };
    let ordinals = [chunk.0, chunk.1].into_iter().chain(page).flat_map(|ordinal| (ordinal as u16).to_le_bytes());
    let (mut plain, mut rest) = (Vec::with_capacity(stored.len()), stored);
    for module_type in module_types {
        let (length, after_length) = rest.split_first_chunk()?;
        let (module, after_module) = after_length.split_at_checked(u32::from_le_bytes(*length) as usize)?;
        let context: Vec<u8> = file_aad.iter().copied().chain([module_type]).chain(ordinals.clone()).collect();
        plain.extend(cipher.decrypt(&context, module)?);
        rest = after_module;
    }
    Some(plain.into())
}

/// Presents the pages to the parquet crate as a fake column chunk, in which page `n` is at byte offset `n`.
struct Source<'a> {
    decoder: &'a LeafDecoder,
    pages: Arc<LeafPages>,
}

impl Source<'_> {
    fn stored_pages(&self) -> Result<SerializedPageReader<LeafPages>> {
        let LeafPages { pages, first_rows, rows } = &*self.pages;
        // The reader treats whatever precedes the first location as the dictionary page.
        let locations = first_rows.iter().zip(pages.len() - first_rows.len()..).map(|(first_row, page)| PageLocation {
            offset: page as i64,
            compressed_page_size: 1,
            first_row_index: *first_row as i64,
        });
        SerializedPageReader::new(self.pages.clone(), &self.decoder.chunk, *rows, Some(locations.collect()))
    }

    /// Whether all the data pages are dictionary-encoded. Checking the last one is enough: once the Parquet writer
    /// stops using a chunk's dictionary, no later page uses it.
    fn is_dictionary_encoded(&self) -> Result<bool> {
        if self.pages.pages.len() == self.pages.first_rows.len() {
            return Ok(false);
        }
        let mut pages = self.stored_pages()?;
        (1..self.pages.pages.len()).try_for_each(|_| pages.skip_next_page())?;
        Ok(pages.get_next_page()?.is_some_and(|last| last.encoding() == Encoding::RLE_DICTIONARY))
    }
}

impl RowGroups for Source<'_> {
    fn num_rows(&self) -> usize {
        self.pages.rows
    }

    fn column_chunks(&self, _: usize) -> Result<Box<dyn PageIterator>> {
        Ok(Box::new(OneChunk(Some(Box::new(Decompressed(self.stored_pages()?))))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.decoder.metadata
    }
}

/// Decompresses pages with one reusable zstd context per thread. If the parquet crate decompressed them, it would
/// create two new contexts for every column chunk that is read.
struct Decompressed(SerializedPageReader<LeafPages>);

fn decompress(frame: &[u8]) -> Result<Bytes> {
    thread_local!(static CONTEXT: RefCell<Decompressor<'static>> = RefCell::default());
    let size = zstd::zstd_safe::get_frame_content_size(frame).ok().flatten();
    let size = size.ok_or_else(|| ParquetError::General("a page is not a zstd frame with a size".into()))?;
    Ok(CONTEXT.with_borrow_mut(|context| context.decompress(frame, size as usize))?.into())
}

impl PageReader for Decompressed {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        let mut page = self.0.get_next_page()?;
        match &mut page {
            Some(Page::DataPage { buf, .. } | Page::DictionaryPage { buf, .. }) => *buf = decompress(buf)?,
            Some(Page::DataPageV2 { .. }) => return Err(ParquetError::General("a page has version 2".into())),
            None => {}
        }
        Ok(page)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.0.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.0.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.0.at_record_boundary()
    }
}

impl Iterator for Decompressed {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

struct OneChunk(Option<Box<dyn PageReader>>);

impl Iterator for OneChunk {
    type Item = Result<Box<dyn PageReader>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.take().map(Ok)
    }
}

impl PageIterator for OneChunk {}

impl Length for LeafPages {
    fn len(&self) -> u64 {
        self.pages.len() as u64
    }
}

impl ChunkReader for LeafPages {
    type T = std::io::Cursor<Bytes>;

    fn get_read(&self, page: u64) -> Result<Self::T> {
        self.get_bytes(page, 1).map(std::io::Cursor::new)
    }

    fn get_bytes(&self, page: u64, _: usize) -> Result<Bytes> {
        self.pages.get(page as usize).cloned().ok_or_else(|| ParquetError::EOF("no such page".into()))
    }
}
