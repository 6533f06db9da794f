//! Decoding any subset of a column's pages, without the file's footer.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StructArray};
use arrow::datatypes::{DataType, Field, Schema};
use bytes::Bytes;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups};
use parquet::arrow::{ArrowSchemaConverter, ProjectionMask, parquet_to_arrow_field_levels};
use parquet::basic::Compression;
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::{ColumnChunkMetaData, FileMetaData, ParquetMetaData, RowGroupMetaData};
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use crate::cipher::Cipher;

/// Some pages of one leaf, each with its header.
pub struct LeafPages {
    pub has_dictionary: bool,
    /// The dictionary page first, if there is one.
    pub pages: Vec<Bytes>,
    pub rows: usize,
}

/// Returns `field` with only its `leaf`-th leaf, holding all the rows of `pages`.
pub fn decode(field: Field, leaf: usize, pages: LeafPages) -> Result<ArrayRef> {
    let schema = Schema::new(vec![field]);
    let parquet_schema = Arc::new(ArrowSchemaConverter::new().convert(&schema)?);
    let mask = ProjectionMask::leaves(&parquet_schema, [leaf]);
    let levels = parquet_to_arrow_field_levels(&parquet_schema, mask, Some(schema.fields()))?;
    let metadata = ParquetMetaData::new(FileMetaData::new(1, 0, None, None, parquet_schema, None), Vec::new());
    let rows = pages.rows;
    let source = Source { pages: Arc::new(pages), metadata };
    let batch = ParquetRecordBatchReader::try_new_with_row_groups(&levels, &source, rows, None)?.next().transpose()?;
    let batch = batch.filter(|batch| batch.num_rows() == rows);
    batch.map(|batch| batch.column(0).clone()).ok_or_else(|| ParquetError::General("rows are missing".into()))
}

/// Joins arrays of one leaf each into one array of `data_type`. Leaves are read apart because their pages end at
/// different rows.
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

/// Undoes Parquet's modular encryption of one page: two modules, header and body, each a length and a ciphertext.
/// `page` is the page's position in its chunk, or `None` for the dictionary.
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

/// Shows the pages to the parquet crate as a column chunk in which page `n` lies at offset `n`.
struct Source {
    pages: Arc<LeafPages>,
    metadata: ParquetMetaData,
}

impl RowGroups for Source {
    fn num_rows(&self) -> usize {
        self.pages.rows
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>> {
        let column = self.metadata.file_metadata().schema_descr().column(leaf);
        let chunk =
            ColumnChunkMetaData::builder(column).set_compression(Compression::ZSTD(Default::default())).build()?;
        // The reader takes what lies before the first location for the dictionary.
        let data_pages = i64::from(self.pages.has_dictionary)..self.pages.pages.len() as i64;
        let locations =
            data_pages.map(|offset| PageLocation { offset, compressed_page_size: 1, first_row_index: offset });
        let reader = SerializedPageReader::new(self.pages.clone(), &chunk, self.pages.rows, Some(locations.collect()))?;
        Ok(Box::new(OneChunk(Some(Box::new(reader)))))
    }

    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.metadata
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
