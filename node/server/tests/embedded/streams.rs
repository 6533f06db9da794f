//! Streams: offsets, flushes, commits, expiry and crash recovery.

use eddyline_api::ErrorCode::{
    InvalidRows, InvalidStreamState, OffsetAlreadyExists, OffsetOutOfRange, StreamFinalized,
};
use eddyline_api::client::Rows;
use eddyline_api::wire::{Format, StreamState};
use futures::{StreamExt, stream};
use reqwest::Method;
use serde_json::json;

use crate::server::{Server, assert_fails, spec, wait_until};

const ALL: &str = "SELECT v FROM t ORDER BY v";

async fn with_streams(server: Server, streams: &[(&str, &str)]) -> Server {
    server.put("t", spec("v string")).await.unwrap();
    for (name, kind) in streams {
        server.put(&format!("t/streams/{name}"), json!({"type": kind})).await.unwrap();
    }
    server
}

#[tokio::test]
async fn an_append_at_any_offset_but_the_end_stores_nothing() {
    let server = with_streams(Server::start().await, &[("s", "committed")]).await;
    let reply = server.post("t/streams/s/rows?offset=0&checkpoint=one", "v\na\n").await;
    assert_eq!(reply, Ok(json!({"offset": 0, "rows": 1, "nextOffset": 1})));
    for (offset, code) in [(0, OffsetAlreadyExists), (5, OffsetOutOfRange)] {
        let error = server.post(&format!("t/streams/s/rows?offset={offset}"), "v\nb\nc\n").await.unwrap_err();
        assert_eq!((error.code, error.expected_offset, error.checkpoint.as_deref()), (code, Some(1), Some("one")));
    }
    assert_fails(server.post("t/streams/s/rows", r#"[{"v": "d"}, {"v": []}]"#).await, InvalidRows, "row 1");
    assert_eq!(server.column(ALL).await, json!(["a"]));
}

#[tokio::test]
async fn buffered_rows_show_up_to_the_flush_and_the_rest_never() {
    for converts in [false, true] {
        let server = with_streams(Server::start().await, &[("s", "buffered")]).await;
        server.post("t/streams/s/rows", "v\na\nb\nc\n").await.unwrap();
        assert_fails(server.client.flush("t", "s", 3).await, OffsetOutOfRange, "3 rows");
        assert_eq!(server.column(ALL).await, json!([]));
        for (offset, visible) in [(0, json!(["a"])), (1, json!(["a", "b"])), (1, json!(["a", "b"]))] {
            server.client.flush("t", "s", offset).await.unwrap();
            if converts {
                server.client.optimize("t").await.unwrap();
            }
            assert_eq!(server.column(ALL).await, visible);
        }
        assert_eq!(server.client.finalize("t", "s").await.unwrap().rows, 3);
        server.client.flush("t", "s", 1).await.unwrap();
        assert_fails(server.client.flush("t", "s", 2).await, StreamFinalized, "hidden");
        assert_fails(server.post("t/streams/s/rows", "v\nd\n").await, StreamFinalized, "no more rows");
        assert_eq!(server.client.optimize("t").await.unwrap().status.rows, 2);
        assert_eq!(server.column(ALL).await, json!(["a", "b"]));
    }
}

#[tokio::test]
async fn pending_streams_show_together_or_not_at_all() {
    let server = with_streams(Server::start().await, &[("a", "pending"), ("b", "pending")]).await;
    let both = || vec!["a".to_owned(), "b".to_owned(), "a".to_owned()];
    server.post("t/streams/a/rows", "v\na\n").await.unwrap();
    server.client.optimize("t").await.unwrap();
    server.post("t/streams/b/rows", "v\nb\n").await.unwrap();
    server.client.finalize("t", "a").await.unwrap();
    assert_fails(server.client.commit("t", both()).await, InvalidStreamState, "\"b\" is open");
    assert_eq!(server.column(ALL).await, json!([]));
    server.client.finalize("t", "b").await.unwrap();
    for _ in 0..2 {
        assert_eq!(server.client.commit("t", both()).await.unwrap().rows, 2);
        assert_eq!(server.column(ALL).await, json!(["a", "b"]));
    }
}

#[tokio::test]
async fn deleting_or_expiring_a_stream_discards_only_hidden_rows() {
    let server = with_streams(Server::start().await, &[("deleted", "buffered"), ("expiring", "buffered")]).await;
    for name in ["deleted", "expiring"] {
        server.post(&format!("t/streams/{name}/rows"), format!("v\n{name}\nhidden\n")).await.unwrap();
        server.client.flush("t", name, 0).await.unwrap();
    }
    server.call(Method::DELETE, "t/streams/deleted", "").await.unwrap();
    server.put("t/streams/expiring", json!({"type": "buffered", "ttl": "100ms"})).await.unwrap();
    let state = async || server.client.stream("t", "expiring").await.unwrap().state;
    wait_until("the stream to expire", async || (state().await == StreamState::Expired).then_some(())).await;
    assert_fails(server.client.flush("t", "expiring", 1).await, InvalidStreamState, "expired");
    assert_eq!(server.column(ALL).await, json!(["deleted", "expiring"]));
    assert_eq!(server.put("t/streams/deleted", "").await.unwrap()["nextOffset"], 0);
}

#[tokio::test]
async fn a_crash_keeps_the_checkpoint_with_its_rows_and_a_torn_write_is_set_aside() {
    let mut server = with_streams(Server::start().await, &[("s", "committed")]).await;
    server.post("t/streams/s/rows?checkpoint=lsn%207", "v\na\nb\n").await.unwrap();
    server.kill();
    let log = server.objects(".log").remove(0);
    let whole = std::fs::read(&log).unwrap();
    std::fs::write(&log, [&whole, &whole[..30]].concat()).unwrap();
    server.crash().await;

    let stream = server.client.stream("t", "s").await.unwrap();
    assert_eq!(
        (stream.next_offset, stream.checkpoint.as_deref(), server.objects(".torn").len()),
        (2, Some("lsn 7"), 1)
    );
    server.post("t/streams/s/rows?offset=2", "v\nc\n").await.unwrap();
    assert_eq!(server.column(ALL).await, json!(["a", "b", "c"]));

    let found = server.client.verify("t").await.unwrap();
    assert_eq!((found.torn_entries, found.problems), (vec![format!("{}.torn", log.display())], vec![]));
}

#[tokio::test]
async fn every_count_is_exact_while_pipelined_appends_are_converted() {
    let server = with_streams(Server::with(&["--fragment-bytes", "2Ki"], &[]).await, &[("s", "committed")]).await;
    let mut writer = server.client.writer("t", "s").await.unwrap();
    for round in 1..=30 {
        for _ in 0..10 {
            let body = format!("v\n{}\n", writer.next_offset()).into();
            writer.append(Rows { format: Format::Csv, body, count: 1 }, None).await.unwrap();
        }
        assert_eq!(writer.wait().await, Ok(round * 10));
        assert_eq!(server.rows("SELECT count(v), count(DISTINCT v) FROM t").await, json!([[round * 10, round * 10]]));
    }
    assert!(server.client.table("t").await.unwrap().status.ros_files > 0);
}

#[tokio::test]
async fn ten_thousand_one_row_appends_settle_into_a_few_files() {
    let server =
        with_streams(Server::with(&["--fragment-age", "200ms", "--garbage-grace", "0s"], &[]).await, &[]).await;
    let appends = stream::iter(0..10_000).map(|row| server.post("t/rows", format!("v\n{row}\n")));
    appends.buffer_unordered(64).for_each(async |reply| assert_eq!(reply, Ok(json!({"rows": 1})))).await;
    let is_settled = || server.objects(".log").is_empty() && server.objects(".parquet").len() <= 8;
    wait_until("conversion, merges and clean-up", async || is_settled().then_some(())).await;
    assert_eq!(server.rows("SELECT count(v), count(DISTINCT v) FROM t").await, json!([[10_000, 10_000]]));
}
