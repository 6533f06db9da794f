//! Chooses the Parquet encoding and page size for each column of a new file, from a sample of its rows.

use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::row::{RowConverter, SortField};
use eddyline_catalog::FileId;
use parquet::basic::{Compression, Encoding, ZstdLevel};
use parquet::encryption::encrypt::FileEncryptionProperties;
use parquet::errors::Result;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;
use zstd::bulk::Compressor;

use super::GRANULE_ROWS;
use crate::Layout;

/// How many of a file's first rows make the sample.
pub const SAMPLE_ROWS: usize = 8 * GRANULE_ROWS;
const ZSTD_LEVEL: i32 = 1;
/// The normal size limit of a page. Pages and dictionaries are kept small, because fetching one row decompresses its
/// whole page and the dictionary. The Parquet writer closes a page only after it has exceeded the limit, so pages of
/// text end up at about 1.5 times the limit.
const PAGE_BYTES: usize = 8 << 10;
const SMALL_PAGE_BYTES: usize = 3 << 10;
const DICTIONARY_BYTES: usize = 32 << 10;
/// The writer checks a page's size after this many values.
const VALUES_PER_CHECK: usize = 128;
/// A text column gets small pages only if `compressed size in small pages / compressed size in normal pages` is at most
/// this.
const MAX_SMALL_PAGE_COST: f64 = 1.1;
const TEXT_SAMPLE_BYTES: usize = 36 << 10;

pub fn properties(layout: &Layout, file: FileId, sample: &RecordBatch) -> Result<WriterProperties> {
    let mut builder = WriterProperties::builder()
        .set_compression(Compression::ZSTD(ZstdLevel::try_new(ZSTD_LEVEL)?))
        .set_data_page_size_limit(PAGE_BYTES)
        .set_data_page_row_count_limit(GRANULE_ROWS)
        .set_write_batch_size(VALUES_PER_CHECK)
        .set_dictionary_enabled(false)
        .set_dictionary_page_size_limit(DICTIONARY_BYTES)
        .set_statistics_enabled(EnabledStatistics::Chunk);
    for (field, array) in sample.schema_ref().fields().iter().zip(sample.columns()) {
        let path = ColumnPath::new(vec![field.name().clone()]);
        if field.data_type().is_floating() {
            // Write no statistics for floats. Parquet's minimum and maximum ignore NaN, so other programs that read the
            // file could wrongly skip rows that hold NaN.
            builder = builder.set_column_statistics_enabled(path.clone(), EnabledStatistics::None);
        }
        if repeats_itself(&array.slice(0, array.len().min(GRANULE_ROWS)))? || has_small_vocabulary(array) {
            builder = builder.set_column_dictionary_enabled(path, true);
        } else if field.data_type().is_integer() || field.data_type().is_temporal() {
            builder = builder.set_column_encoding(path, Encoding::DELTA_BINARY_PACKED);
        } else if let Some(bytes) = value_bytes(array) {
            builder = builder
                .set_column_encoding(path.clone(), Encoding::DELTA_LENGTH_BYTE_ARRAY)
                .set_column_data_page_size_limit(path, page_bytes(bytes)?);
        }
    }
    if let Some(key) = &layout.key {
        let key = key.derive("parquet", file.0).0.to_vec();
        builder = builder.with_file_encryption_properties(FileEncryptionProperties::builder(key).build()?);
    }
    Ok(builder.build())
}

/// Whether dictionary encoding is worthwhile: the sample has at most one distinct value per four rows.
fn repeats_itself(sample: &ArrayRef) -> Result<bool> {
    if sample.data_type().is_nested() {
        return Ok(false);
    }
    let converter = RowConverter::new(vec![SortField::new(sample.data_type().clone())])?;
    let rows = converter.convert_columns(std::slice::from_ref(sample))?;
    Ok(rows.iter().collect::<HashSet<_>>().len() * 4 <= sample.len())
}

/// Whether text repeats itself over the whole sample, and its distinct values fit into one dictionary. The names of a
/// thousand hosts do, though a granule holds most of them only once or twice.
fn has_small_vocabulary(sample: &ArrayRef) -> bool {
    let Some(text) = sample.as_string_opt::<i32>() else { return false };
    let (mut distinct, mut bytes) = (HashSet::new(), 0);
    let fits = text.iter().flatten().filter(|value| distinct.insert(*value)).all(|value| {
        bytes += size_of::<u32>() + value.len();
        bytes < DICTIONARY_BYTES
    });
    fits && distinct.len() * 4 <= text.len()
}

/// The concatenated values of a string or binary column; `None` for other types.
fn value_bytes(array: &ArrayRef) -> Option<&[u8]> {
    let text = array.as_string_opt::<i32>().map(|text| text.value_data());
    text.or_else(|| array.as_binary_opt::<i32>().map(|bytes| bytes.value_data()))
}

/// Chooses a text column's page size by compressing a sample in small pages and in normal ones. Prose compresses almost
/// as well in small pages. Templated log lines do not, since every page has to repeat the templates.
fn page_bytes(values: &[u8]) -> Result<usize> {
    let Some(sample) = values.get(..TEXT_SAMPLE_BYTES) else { return Ok(PAGE_BYTES) };
    let mut compressor = Compressor::new(ZSTD_LEVEL)?;
    let mut stored_bytes = |limit: usize| -> Result<f64> {
        sample.chunks(limit * 3 / 2).map(|page| Ok(compressor.compress(page)?.len() as f64)).sum()
    };
    let is_cheap = stored_bytes(SMALL_PAGE_BYTES)? <= MAX_SMALL_PAGE_COST * stored_bytes(PAGE_BYTES)?;
    Ok(if is_cheap { SMALL_PAGE_BYTES } else { PAGE_BYTES })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::StringArray;
    use twox_hash::XxHash64;

    use super::*;

    fn words(numbers: impl Iterator<Item = u64>) -> Vec<u8> {
        numbers.flat_map(|number| format!("{:x} ", XxHash64::oneshot(0, &number.to_le_bytes())).into_bytes()).collect()
    }

    #[test]
    fn a_vocabulary_is_small_if_it_repeats_and_fits_into_a_dictionary() {
        let is_small = |distinct: usize, width: usize, rows: usize| {
            let values = StringArray::from_iter_values((0..rows).map(|row| format!("{:width$}", row % distinct)));
            has_small_vocabulary(&(Arc::new(values) as ArrayRef))
        };
        assert!(is_small(1_000, 12, SAMPLE_ROWS));
        assert!(!is_small(1_000, 40, SAMPLE_ROWS));
        assert!(!is_small(1_000, 12, 2_000));
    }

    #[test]
    fn text_gets_small_pages_only_where_they_compress_about_as_well() {
        assert_eq!(page_bytes(&words(0..5_000)).unwrap(), SMALL_PAGE_BYTES);
        assert_eq!(page_bytes(&words((0..100).cycle().take(5_000))).unwrap(), PAGE_BYTES);
    }
}
