//! Tests of appending to logs, fencing them, and recovering from torn or damaged entries.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::datatypes::UInt64Type;
use eddyline_api::ErrorCode;
use eddyline_catalog::{ServerId, StreamId, Streamlet, StreamletId, TableId};
use proptest::prelude::*;
use proptest::sample::Index;
use serde_json::json;

use super::{Appended, BlockRef, Draft, Entry, LogWriter, Piece, StreamRows};
use crate::tests::Fixture;
use crate::{Layout, Meter, Storage};

/// A streamlet whose first `entries` entries were reported to the catalog.
fn streamlet(entries: u64) -> Streamlet {
    let (id, table, server) = (StreamletId(7), TableId(1), ServerId(2));
    Streamlet { id, table, server, stream: None, spec_version: 1, sealing: true, entries, closed_entries: 0 }
}

async fn begin(fixture: &Fixture) -> (Arc<Layout>, LogWriter) {
    let layout =
        fixture.layout(json!({"columns": [{"name": "s", "type": "string"}], "encryption": {"key": "a"}})).await;
    (layout.clone(), fixture.storage.log.writer(StreamletId(7), layout))
}

async fn append(writer: &mut LogWriter, layout: &Layout, rows: &[&str], new_fragment: bool) -> Appended {
    let batch = RecordBatch::try_new(layout.schema.clone(), vec![Arc::new(StringArray::from(rows.to_vec()))]).unwrap();
    let runs = vec![StreamRows { stream: StreamId(3), first_offset: 10, rows: rows.len() as u64 }];
    writer.append(Draft { positions: Vec::new(), runs, pieces: vec![Piece::Loose(batch)] }, new_fragment).await.unwrap()
}

async fn texts(storage: &Storage, layout: &Layout, entries: &[Arc<Entry>]) -> eddyline_api::Result<Vec<String>> {
    let mut texts = Vec::new();
    for block in BlockRef::within(entries, None) {
        let column = storage.log.block(layout, &block, &Meter::default()).await?.column(&layout.columns[0])?;
        texts.extend(column.as_string::<i32>().iter().flatten().map(str::to_owned));
    }
    Ok(texts)
}

/// Writes a log with the entries `a`, `b` and `c`. Returns the layout, the file's path and bytes, and the byte offset
/// of the last entry.
async fn three_entries(fixture: &Fixture) -> (Arc<Layout>, PathBuf, Vec<u8>, usize) {
    let (layout, mut writer) = begin(fixture).await;
    let mut last_start = 0;
    for text in ["a", "b", "c"] {
        let Appended::Durable(entry) = append(&mut writer, &layout, &[text], false).await else { panic!("fenced") };
        last_start = entry.offset as usize;
    }
    let path = fixture.directory.path().join("store/wos/1-7-0.log");
    (layout, path.clone(), std::fs::read(path).unwrap(), last_start)
}

#[tokio::test]
async fn a_fenced_writer_cannot_append_and_every_earlier_entry_is_found() {
    for (fixture, same_process) in [(Fixture::on_disk(), true), (Fixture::in_bucket(), false)] {
        let (layout, mut writer) = begin(&fixture).await;
        for (text, new_fragment) in [("a", false), ("b", false), ("c", true)] {
            append(&mut writer, &layout, &[text], new_fragment).await;
        }
        assert_eq!(fixture.storage.log.length(StreamletId(7)).await, Some(3));
        let taker = if same_process { fixture.storage.clone() } else { fixture.reopened() };
        let entries = taker.log.fence(&streamlet(1)).await.unwrap();
        assert_eq!(entries.iter().map(|entry| entry.header.fragment).collect::<Vec<_>>(), [0, 0, 2]);
        assert!(matches!(append(&mut writer, &layout, &["d"], false).await, Appended::Fenced));

        let reader = fixture.reopened();
        let entries = reader.log.probe(&streamlet(0), &Meter::default()).await.unwrap();
        assert_eq!(texts(&reader, &layout, &entries).await.unwrap(), ["a", "b", "c"]);
    }
}

#[tokio::test]
async fn a_last_write_torn_at_any_byte_is_set_aside_unless_the_catalog_knew_it() {
    let fixture = Fixture::on_disk();
    let (layout, path, whole, last_start) = three_entries(&fixture).await;
    for length in last_start + 1..whole.len() {
        std::fs::write(&path, &whole[..length]).unwrap();
        assert_eq!(fixture.reopened().log.fence(&streamlet(3)).await.unwrap_err().code, ErrorCode::DataDamaged);

        let storage = fixture.reopened();
        let entries = storage.log.fence(&streamlet(1)).await.unwrap();
        assert_eq!(texts(&storage, &layout, &entries).await.unwrap(), ["a", "b"]);
        assert_eq!(std::fs::read(path.with_added_extension("torn")).unwrap(), whole[last_start..length]);
    }
}

#[tokio::test]
async fn a_flipped_bit_before_the_last_entry_is_an_error_that_names_the_file() {
    let fixture = Fixture::on_disk();
    let (_, path, whole, last_start) = three_entries(&fixture).await;
    for position in 0..last_start {
        let mut damaged = whole.clone();
        damaged[position] ^= 1 << (position % 8);
        std::fs::write(&path, &damaged).unwrap();
        let error = fixture.reopened().log.fence(&streamlet(0)).await.unwrap_err();
        assert!(error.code == ErrorCode::DataDamaged && error.message.contains("1-7-0.log"), "{position}: {error}");
        assert_eq!(std::fs::read(&path).unwrap(), damaged);
    }
}

#[tokio::test]
async fn a_log_is_sealed_however_far_it_is_ahead_of_the_catalog() {
    let fixture = Fixture::in_bucket();
    let (layout, mut writer) = begin(&fixture).await;
    for _ in 0..=crate::store::log::objects::MAX_LOST_RACES {
        append(&mut writer, &layout, &["a"], false).await;
    }
    assert_eq!(
        fixture.reopened().log.fence(&streamlet(0)).await.unwrap().len(),
        crate::store::log::objects::MAX_LOST_RACES + 1
    );
}

#[tokio::test]
async fn a_large_append_becomes_several_blocks_that_keep_their_offsets() {
    let fixture = Fixture::in_bucket();
    let (layout, mut writer) = begin(&fixture).await;
    let text = "x".repeat(1 << 20);
    let Appended::Durable(entry) = append(&mut writer, &layout, &[text.as_str(); 5], false).await else {
        panic!("fenced")
    };
    let blocks = BlockRef::within(&[entry], Some(11..14));
    assert!(blocks.len() > 1);
    let mut offsets: Vec<u64> = Vec::new();
    for block in &blocks {
        let rows =
            fixture.storage.log.block_once(&layout, block).await.unwrap().file_rows(&layout).next().unwrap().unwrap();
        offsets.extend(rows.column(2).as_primitive::<UInt64Type>().values());
    }
    assert_eq!(offsets, [11, 12, 13]);
}

#[tokio::test]
async fn new_blocks_are_cached_only_once_the_log_has_been_read() {
    let fixture = Fixture::on_disk();
    let (layout, mut writer) = begin(&fixture).await;
    for (text, requests) in [("a", 1), ("b", 0)] {
        let Appended::Durable(entry) = append(&mut writer, &layout, &[text], false).await else { panic!("fenced") };
        let meter = Meter::default();
        let block = fixture.storage.log.block(&layout, &BlockRef::within(&[entry], None)[0], &meter).await.unwrap();
        assert_eq!(block.column(&layout.columns[0]).unwrap().as_string::<i32>().value(0), text);
        assert_eq!(meter.requests(), requests);
    }
}

/// Writes three entries, replaces the file's bytes at `edited` (start, length) with `bytes`, and returns the rows that
/// a new process recovers. The catalog knows of `known` entries.
async fn read_edited(edited: (Index, usize), bytes: Vec<u8>, known: u64) -> eddyline_api::Result<Vec<String>> {
    let fixture = Fixture::on_disk();
    let (layout, path, mut content, _) = three_entries(&fixture).await;
    let start = edited.0.index(content.len());
    content.splice(start..content.len().min(start + edited.1), bytes);
    std::fs::write(&path, content).unwrap();
    let storage = fixture.reopened();
    texts(&storage, &layout, &storage.log.fence(&streamlet(known)).await?).await
}

proptest! {
    #[test]
    fn an_edited_log_gives_every_known_entry_unchanged_or_an_error_that_names_it(
        edited in (any::<Index>(), prop_oneof![0..4_usize, 0..2_000_usize]),
        bytes in prop::collection::vec(prop_oneof![any::<u8>(), Just(0), Just(u8::MAX)], 0..20),
        known in 0..=3_u64,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        match runtime.block_on(read_edited(edited, bytes, known)) {
            Ok(texts) => prop_assert_eq!(&texts, &["a", "b", "c"][..texts.len().max(known as usize)]),
            Err(error) => prop_assert!(error.code == ErrorCode::DataDamaged && error.message.contains("1-7-0.log"), "{error}"),
        }
    }
}

#[tokio::test]
async fn rows_keep_their_order_when_large_appends_are_compressed_apart() {
    let fixture = Fixture::on_disk();
    let (layout, mut writer) = begin(&fixture).await;
    let large = "x".repeat(100_000);
    let (rows, mut pieces) = (["a", "b", &large, "c", &large, &large], Vec::new());
    for row in rows {
        let batch = RecordBatch::try_new(layout.schema.clone(), vec![Arc::new(StringArray::from(vec![row]))]).unwrap();
        pieces.extend(super::prepare(&layout, &[batch]).await.unwrap());
    }
    let runs = vec![StreamRows { stream: StreamId(3), first_offset: 0, rows: 6 }];
    let appended = writer.append(Draft { positions: Vec::new(), runs, pieces }, true).await.unwrap();
    let Appended::Durable(entry) = appended else { panic!("the log was fenced") };
    assert_eq!(Vec::from_iter(entry.header.blocks.iter().map(|block| block.rows)), [2, 1, 1, 1, 1]);
    assert_eq!(texts(&fixture.storage, &layout, &[entry]).await.unwrap(), rows);
}
