//! Bulk reads.

use eddyline_api::ErrorCode::{InvalidQuery, InvalidRequest, ReadExpired};
use eddyline_api::Result;
use eddyline_api::wire::{Format, ReadInfo, ReadRequest};
use serde_json::{Value, json};

use crate::server::{Server, assert_fails, spec, spec_with, wait_until};

async fn open(server: &Server, request: Value) -> Result<ReadInfo> {
    server.client.open_read("t", &serde_json::from_value::<ReadRequest>(request).unwrap()).await
}

/// The rows of one part as CSV lines, without the header.
async fn part(server: &Server, read: &ReadInfo, part: u64, offset: u64) -> Result<Vec<String>> {
    let text = server.client.read_part("t", &read.id, part, offset, Format::Csv).await?.text().await.unwrap();
    Ok(text.lines().skip(1).map(str::to_owned).collect())
}

#[tokio::test]
async fn a_read_resumes_on_the_rows_as_they_were() {
    let mut server = Server::with(&["--role", "stream-server", "--garbage-grace", "0s"], &[]).await;
    server.put("t", spec_with("k int32; v string", json!({"primaryKey": ["k"], "undoWindow": "0s"}))).await.unwrap();
    for (keys, v) in [(0..5_000, "old"), (4_000..7_000, "new"), (6_000..9_000, "log")] {
        server.convert("t").await;
        server
            .post("t/rows", format!("k,v\n{}", keys.map(|k| format!("{k},{v}\n")).collect::<String>()))
            .await
            .unwrap();
    }
    let read =
        open(&server, json!({"columns": ["V", "k"], "filter": "k % 2 = 0 -- even", "maxParts": 3})).await.unwrap();
    let mut parts = Vec::new();
    for number in 0..read.parts {
        parts.push(part(&server, &read, number, 0).await.unwrap());
    }
    let expected = (0..9_000)
        .step_by(2)
        .map(|k| format!("{},{k}", ["old", "new", "log"][usize::from(k >= 4_000) + usize::from(k >= 6_000)]));
    assert!(parts.len() == 3 && parts.concat() == expected.collect::<Vec<_>>());

    let pinned = server.objects(".parquet");
    server.change("DELETE FROM t WHERE k < 8000").await;
    server
        .put("t", spec_with("k int64; added bool; v string", json!({"primaryKey": ["k"], "undoWindow": "0s"})))
        .await
        .unwrap();
    server.client.optimize("t").await.unwrap();
    // Prove that garbage collection has had its chance to delete `t`'s old files: drop another table, and wait until
    // its file is deleted. `t`'s old files became garbage before that file did, so only the open bulk read can still be
    // keeping them.
    server.put("other", spec("k int8")).await.unwrap();
    server.post("other/rows", "k\n1\n").await.unwrap();
    server.convert("other").await;
    let file =
        server.column("SELECT path FROM system.files WHERE table_name = 'other'").await[0].as_str().unwrap().to_owned();
    server.client.purge_table("other").await.unwrap();
    wait_until("collection", async || server.objects(&file).is_empty().then_some(())).await;
    server.crash().await;
    for (number, rows) in (0..).zip(&parts) {
        assert!(part(&server, &read, number, 700).await.unwrap() == rows[700..]);
    }
    assert_eq!(part(&server, &read, 0, u64::MAX).await.unwrap(), [""; 0]);

    server.client.close_read("t", &read.id).await.unwrap();
    assert_fails(part(&server, &read, 0, 0).await, ReadExpired, "open another");
    wait_until("the read's files to go", async || pinned.iter().all(|file| !file.exists()).then_some(())).await;
}

#[tokio::test]
async fn a_read_holds_only_the_rows_that_were_visible() {
    let server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    server.put("t/streams/b", json!({"type": "buffered"})).await.unwrap();
    server.post("t/streams/b/rows", "v\na\nb\nc\n").await.unwrap();
    server.client.flush("t", "b", 1).await.unwrap();
    let read = open(&server, json!({"maxParts": 8})).await.unwrap();
    server.client.flush("t", "b", 2).await.unwrap();
    assert_eq!((read.parts, part(&server, &read, 0, 0).await.unwrap()), (1, vec!["a".to_owned(), "b".to_owned()]));
    assert_fails(part(&server, &read, 1, 0).await, InvalidRequest, "parts 0 to 0");
}

#[tokio::test]
async fn a_read_that_could_not_be_repeated_is_refused() {
    let server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    for (request, code, words) in [
        (json!({"filter": "random() < 0.5"}), InvalidQuery, "same rows each time"),
        (json!({"filter": "v IN (SELECT v FROM t)"}), InvalidQuery, "same rows each time"),
        (json!({"filter": "true) UNION SELECT ('x'"}), InvalidQuery, "one condition"),
        (json!({"filter": "w = 1"}), InvalidQuery, "w"),
        (json!({"columns": ["v\", 1 AS \"w"]}), InvalidRequest, "no column"),
        (json!({"maxParts": 0}), InvalidRequest, "maxParts"),
    ] {
        assert_fails(open(&server, request).await, code, words);
    }
}
