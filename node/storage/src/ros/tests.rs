//! Tests of writing and reading Parquet files and their zones.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Float64Array, RecordBatch, StringArray, UInt64Array};
use arrow::compute::{take, take_record_batch};
use arrow::datatypes::Float64Type;
use eddyline_api::ErrorCode;
use eddyline_catalog::{File, FileId};
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Caching, Encoding, Selection};
use crate::index::{Zone, Zones};
use crate::tests::Fixture;
use crate::{Layout, Meter};

fn spec(encryption: Value) -> Value {
    json!({"encryption": encryption, "clusterBy": ["k"], "columns": [
        {"name": "k", "type": "int32", "nullable": false},
        {"name": "tag", "type": "string"},
        {"name": "price", "type": "decimal(20,2)"},
        {"name": "items", "type": "list<struct<n int64, note string>>"},
    ]})
}

fn rows(layout: &Layout, keys: impl Iterator<Item = usize>) -> RecordBatch {
    let row = |k: usize| {
        let items: Vec<_> = (0..k % 4).map(|n| json!({"n": n, "note": format!("secret note {k} {n}")})).collect();
        let items = if k.is_multiple_of(7) { Value::Null } else { items.into() };
        json!({"k": k, "tag": format!("secret {}", k % 5), "price": k, "items": items, "_eddyline_stream": 1, "_eddyline_offset": k})
    };
    batch_of(layout, keys.map(row).collect())
}

fn batch_of(layout: &Layout, rows: Vec<Value>) -> RecordBatch {
    let builder = arrow::json::ReaderBuilder::new(layout.file_schema.clone()).with_batch_size(1 << 20);
    let mut decoder = builder.build_decoder().unwrap();
    decoder.serialize(&rows).unwrap();
    decoder.flush().unwrap().unwrap()
}

async fn write(fixture: &Fixture, layout: &Arc<Layout>, count: usize) -> File {
    let batches = vec![rows(layout, (count / 2..count).rev()), rows(layout, 0..count / 2)];
    fixture.storage.files.store(Encoding::start(layout.clone(), FileId(9), batches)).await.unwrap()
}

#[tokio::test]
async fn any_selection_reads_the_same_values_as_the_whole_for_fewer_bytes() {
    for (fixture, encryption) in [(Fixture::on_disk(), Value::Null), (Fixture::in_bucket(), json!({"key": "a"}))] {
        let layout = fixture.layout(spec(encryption)).await;
        let (file, expected) = (write(&fixture, &layout, 20_000).await, rows(&layout, 0..20_000));
        let meter = Arc::new(Meter::default());
        let reader = fixture.storage.files.open(&layout, &file, &meter, Caching::Stored).unwrap();
        let selection: Selection = [0..1, 2_047..2_049, 19_999..20_000].into_iter().collect();
        let positions: UInt64Array = selection.rows().map(|row| row as u64).collect();
        for (column, expected) in layout.columns.iter().zip(expected.columns()) {
            let values = reader.read(column, 0, &selection).await.unwrap();
            assert_eq!(&values, &take(expected, &positions, None).unwrap());
        }
        assert!(meter.bytes() < file.stored_bytes / 3);
        assert_eq!(reader.file_rows(0, &Selection::of_range(0..20_000)).await.unwrap(), expected);
    }
}

#[tokio::test]
async fn rows_are_found_in_pages_of_every_encoding_whether_few_or_most_are_wanted() {
    let columns = [("few", "int16"), ("many", "int64"), ("text", "string"), ("ratio", "float64"), ("flag", "bool")];
    let fixture = Fixture::on_disk();
    let columns = columns.into_iter().chain([("wrapping", "uint32")]);
    let columns = Vec::from_iter(columns.map(|(name, kind)| json!({"name": name, "type": kind})));
    let layout = fixture.layout(json!({"columns": columns})).await;
    let row = |k: u64| {
        let noise = k.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 8;
        let mut row =
            json!({"few": k % 9, "many": noise, "text": format!("{noise:x}"), "ratio": noise, "flag": k < 77});
        row[["few", "many", "text", "ratio", "flag"][k as usize % 5]] = Value::Null;
        row["wrapping"] = json!((k as u32).wrapping_mul(2_654_435_761));
        (row["_eddyline_stream"], row["_eddyline_offset"]) = (json!(1), json!(k));
        row
    };
    let whole = batch_of(&layout, (0..9_000).map(row).collect());
    let file =
        fixture.storage.files.store(Encoding::start(layout.clone(), FileId(9), vec![whole.clone()])).await.unwrap();
    let reader = fixture.storage.files.open(&layout, &file, &Arc::default(), Caching::Stored).unwrap();
    for (step, length) in [(2, 1), (7, 3), (127, 1), (128, 2), (511, 130), (2_047, 2), (4_499, 2_049), (8_999, 1)] {
        let selection: Selection = (0..9_000).step_by(step).map(|row| row..9_000.min(row + length)).collect();
        let expected =
            take_record_batch(&whole, &UInt64Array::from_iter_values(selection.rows().map(|row| row as u64)));
        assert_eq!(reader.file_rows(0, &selection).await.unwrap(), expected.unwrap(), "every {step} rows");
    }
}

#[tokio::test]
async fn text_comes_dictionary_encoded_only_from_pages_that_are_all_stored_so() {
    let fixture = Fixture::on_disk();
    let layout = fixture.layout(json!({"columns": [{"name": "text", "type": "string"}]})).await;
    // The first rows repeat, so the column gets a dictionary. The later rows overflow it.
    let text = |k: usize| (!k.is_multiple_of(7)).then(|| format!("value {}", if k < 5_000 { k % 5 } else { k }));
    let row = |k: usize| json!({"text": text(k), "_eddyline_stream": 1, "_eddyline_offset": k});
    let batches = vec![batch_of(&layout, (0..20_000).map(row).collect())];
    let file = fixture.storage.files.store(Encoding::start(layout.clone(), FileId(9), batches)).await.unwrap();
    let reader = fixture.storage.files.open(&layout, &file, &Arc::default(), Caching::Stored).unwrap();
    for (rows, is_dictionary) in [(0..1, false), (5..4_000, true), (5..20_000, false), (19_000..20_000, false)] {
        let selection = Selection::of_rows(rows.clone().step_by(3));
        let values = reader.read_encoded(&[&layout.columns[0]], 0, &selection).await.unwrap().remove(0);
        assert_eq!(values.keys.is_some(), is_dictionary, "{rows:?}");
        let expected = StringArray::from_iter(selection.rows().map(text));
        assert_eq!(values.decoded().unwrap().as_string(), &expected, "{rows:?}");
    }
}

#[tokio::test]
async fn a_page_is_fetched_from_a_bucket_once_and_counted_each_time() {
    let fixture = Fixture::in_bucket();
    let layout = fixture.layout(spec(Value::Null)).await;
    let (file, meters) = (write(&fixture, &layout, 100).await, [(); 2].map(|()| Arc::new(Meter::default())));
    for meter in &meters {
        let reader = fixture.storage.files.open(&layout, &file, meter, Caching::Stored).unwrap();
        assert_eq!(reader.file_rows(0, &Selection::of_range(0..100)).await.unwrap(), rows(&layout, 0..100));
    }
    assert!(meters[0].requests() > 0);
    assert_eq!((meters[1].requests(), meters[1].bytes()), (0, meters[0].bytes()));
}

#[tokio::test]
async fn a_chunk_is_cached_once_its_reads_have_cost_enough_and_is_still_counted() {
    let fixture = Fixture::on_disk();
    let layout = fixture.layout(spec(Value::Null)).await;
    let (file, expected) = (write(&fixture, &layout, 20_000).await, rows(&layout, 0..20_000));
    let selection = Selection::of_rows((3..9_000).step_by(5));
    let positions = UInt64Array::from_iter_values(selection.rows().map(|row| row as u64));
    let expected = take_record_batch(&expected.project(&[0, 1, 2]).unwrap(), &positions).unwrap();
    let mut costs = Vec::new();
    for caching in [Caching::Columns; 6].into_iter().chain([Caching::Stored]) {
        let meter = Arc::new(Meter::default());
        let reader = fixture.storage.files.open(&layout, &file, &meter, caching).unwrap();
        assert_eq!(reader.read_all(&[0, 1, 2], 0, &selection).await.unwrap(), expected.columns());
        costs.push((meter.requests() > 0, meter.bytes()));
    }
    let bytes = costs[0].1;
    assert_eq!([costs[1], costs[5], costs[6]], [(true, bytes), (false, bytes), (true, bytes)]);
}

#[tokio::test]
async fn other_readers_open_a_plain_file_and_find_nothing_in_an_encrypted_one() {
    let fixture = Fixture::in_bucket();
    let layout = fixture.layout(spec(Value::Null)).await;
    let get = async |path| fixture.storage.store.get(path).await.unwrap().unwrap();
    let shows = |bytes: &[u8]| bytes.windows(6).any(|window| window == b"secret");
    let file = write(&fixture, &layout, 100).await;
    let (parquet, index) = (get("ros/1/9.parquet").await, get("ros/1/9.index").await);
    assert!(shows(&parquet) && shows(&index) && shows(&file.summary));
    let batch = ParquetRecordBatchReader::try_new(parquet, 100).unwrap().next().unwrap().unwrap();
    // The types differ by the field ids.
    let expected = rows(&layout, 0..100);
    assert_eq!(batch.num_columns(), expected.num_columns());
    for (read, expected) in batch.columns().iter().zip(expected.columns()) {
        assert_eq!(&arrow::compute::cast(read, expected.data_type()).unwrap(), expected);
    }

    let file = write(&fixture, &fixture.layout(spec(json!({"key": "a"}))).await, 100).await;
    assert!(!shows(&get("ros/1/9.parquet").await) && !shows(&get("ros/1/9.index").await) && !shows(&file.summary));
}

#[tokio::test]
async fn a_flipped_bit_is_an_error_that_names_the_object_or_changes_nothing() {
    let fixture = Fixture::in_bucket();
    let layout = fixture.layout(spec(Value::Null)).await;
    let (file, store) = (write(&fixture, &layout, 20).await, &fixture.storage.store);
    for path in ["ros/1/9.parquet", "ros/1/9.index"] {
        let (whole, mut errors) = (store.get(path).await.unwrap().unwrap(), 0);
        for position in (0..whole.len().min(800)).step_by(3) {
            let mut damaged = whole.to_vec();
            damaged[position] ^= 1 << (position % 8);
            store.put(path, damaged.into()).await.unwrap();
            match fixture
                .reopened()
                .files
                .open(&layout, &file, &Arc::default(), Caching::Stored)
                .unwrap()
                .file_rows(0, &Selection::of_range(0..20))
                .await
            {
                Ok(batch) => assert_eq!(batch, rows(&layout, 0..20)),
                Err(error) => {
                    assert!(error.code == ErrorCode::DataDamaged && error.message.contains(path), "{error}");
                    errors += 1;
                }
            }
        }
        assert!(errors > 30, "{errors}");
        store.put(path, whole).await.unwrap();
    }
}

#[tokio::test]
async fn nan_is_the_greatest_number_of_a_zone() {
    let layout = Fixture::in_bucket().layout(json!({"columns": [{"name": "x", "type": "float64"}]})).await;
    let parts = [vec![Some(1.0), Some(f64::NAN)], vec![None, None], vec![Some(5.0), None]];
    let parts = parts.map(|values| Zone::of(&Float64Array::from(values)));
    let zones = Zones::new(&layout.columns[0], [Zone::union(parts.iter().map(|zone| (zone, 2)))].iter()).unwrap();
    assert_eq!(zones.min.as_primitive::<Float64Type>().value(0), 1.0);
    assert!(zones.max.as_primitive::<Float64Type>().value(0).is_nan());
    assert_eq!(zones.nulls.value(0), 3);
}

proptest! {
    #[test]
    fn shortened_bounds_still_enclose_the_text(text in "[a\u{7f}é\u{d7ff}\u{10ffff}]{0,70}|\u{10ffff}{12,14}") {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let layout = runtime.block_on(Fixture::in_bucket().layout(json!({"columns": [{"name": "s", "type": "string"}]})));
        let zones = Zones::new(&layout.columns[0], [Zone::of(&StringArray::from(vec![text.as_str()]))].iter()).unwrap();
        prop_assert!(zones.min.as_string::<i32>().value(0) <= text.as_str());
        prop_assert!(zones.max.is_null(0) || zones.max.as_string::<i32>().value(0) >= text.as_str());
    }
}
