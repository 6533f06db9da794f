//! Live tails.

use std::time::Duration;

use eddyline_api::ErrorCode;
use reqwest::Response;
use serde_json::{Value, json};

use crate::server::{Server, assert_fails, spec, spec_with};

struct Tail {
    response: Response,
    unread: Vec<u8>,
}

impl Tail {
    async fn open(server: &Server, filter: Option<&str>) -> Self {
        Self { response: server.client.tail("t", filter).await.unwrap(), unread: Vec::new() }
    }

    async fn line(&mut self) -> Value {
        loop {
            match self.unread.iter().position(|byte| *byte == b'\n') {
                Some(0) => drop(self.unread.remove(0)),
                Some(end) => return serde_json::from_slice(self.unread.drain(..=end).as_slice()).unwrap(),
                None => {
                    let chunk = tokio::time::timeout(Duration::from_secs(120), self.response.chunk()).await;
                    self.unread.extend(chunk.unwrap().unwrap().unwrap());
                }
            }
        }
    }

    /// The sorted ids of the rows that come before a marker, which this appends.
    async fn ids(&mut self, server: &Server) -> Vec<i64> {
        server.post("t/rows", json!({"id": 0})).await.unwrap();
        let (mut ids, mut markers) = (Vec::new(), 0);
        // Rows of one poll come in any order, so only a second marker is sure to follow them all.
        while markers < 2 {
            let row = self.line().await;
            match row["id"].as_i64().unwrap_or_else(|| panic!("{row}")) {
                0 if markers == 0 => markers = server.post("t/rows", json!({"id": 0})).await.map(|_| 1).unwrap(),
                0 => markers = 2,
                id => ids.push(id),
            }
        }
        ids.sort_unstable();
        ids
    }
}

fn rows(ids: impl IntoIterator<Item = i64>) -> Value {
    ids.into_iter().map(|id| json!({"id": id})).collect()
}

#[tokio::test]
async fn each_new_row_comes_once_while_old_and_new_rows_are_merged() {
    let server = Server::start().await;
    server.put("t", spec_with("id int64", json!({"clusterBy": ["id"]}))).await.unwrap();
    server.put("t/streams/s", "").await.unwrap();
    server.post("t/streams/s/rows", rows(5_000..5_100)).await.unwrap();
    server.client.optimize("t").await.unwrap();
    server.post("t/rows", rows(6_000..6_100)).await.unwrap();
    let (mut all, mut even) = (Tail::open(&server, None).await, Tail::open(&server, Some("id % 2 = 0")).await);

    // The ids fall, so every row is late.
    for round in (0..40).rev() {
        let path = ["t/rows", "t/streams/s/rows"][round as usize % 2];
        server.post(path, rows(round * 10 + 1..round * 10 + 11)).await.unwrap();
        if round % 3 == 0 {
            server.client.optimize("t").await.unwrap();
        }
    }
    assert_eq!(all.ids(&server).await, Vec::from_iter(1..=400));
    server.post("t/rows", rows((401..2_400).step_by(2))).await.unwrap();
    assert_eq!(all.ids(&server).await, Vec::from_iter((401..2_400).step_by(2)));
    let mut seen = Vec::new();
    while seen.len() < 200 {
        seen.extend(even.line().await["id"].as_i64().filter(|id| *id != 0));
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter((2..=400).step_by(2)));
}

#[tokio::test]
async fn held_rows_come_when_they_are_flushed_or_committed_and_an_update_repeats_none() {
    let server = Server::start().await;
    server.put("t", spec("id int64; note string")).await.unwrap();
    server.post("t/rows", rows([100])).await.unwrap();
    server.client.optimize("t").await.unwrap();
    for (stream, ids) in [("buffered", 1..5), ("pending", 5..8)] {
        server.put(&format!("t/streams/{stream}"), json!({"type": stream})).await.unwrap();
        server.post(&format!("t/streams/{stream}/rows"), rows(ids)).await.unwrap();
    }
    let mut tail = Tail::open(&server, None).await;

    server.client.flush("t", "buffered", 1).await.unwrap();
    assert_eq!(tail.ids(&server).await, [1, 2]);
    server.change("UPDATE t SET note = 'changed' WHERE id > 0").await;
    server.client.flush("t", "buffered", 3).await.unwrap();
    assert_eq!(tail.ids(&server).await, [3, 4]);
    server.client.finalize("t", "pending").await.unwrap();
    server.client.commit("t", vec!["pending".into()]).await.unwrap();
    server.client.optimize("t").await.unwrap();
    assert_eq!(tail.ids(&server).await, [5, 6, 7]);

    server.client.drop_table("t").await.unwrap();
    assert_eq!(tail.line().await["error"]["code"], "table_not_found");
}

#[tokio::test]
async fn with_a_primary_key_only_a_version_that_wins_comes() {
    let server = Server::start().await;
    let options = json!({"primaryKey": ["id"], "versionColumn": "v"});
    server.put("t", spec_with("id int64; v int64; note string", options)).await.unwrap();
    server
        .post("t/rows", json!([{"id": 1, "v": 5}, {"id": 2, "v": 5}, {"id": 3, "v": 5, "note": "kept"}]))
        .await
        .unwrap();
    let mut tail = Tail::open(&server, None).await;

    server.post("t/rows", json!([{"id": 1, "v": 4}, {"id": 2, "v": 6}])).await.unwrap();
    assert_eq!(tail.line().await, json!({"id": 2, "v": 6, "note": null}));
    server.post("t/rows", json!({"id": 3, "v": 6, "_change_type": "patch"})).await.unwrap();
    assert_eq!(tail.line().await, json!({"id": 3, "v": 6, "note": "kept"}));
    server.client.optimize("t").await.unwrap();
    server.post("t/rows", json!({"id": 4, "v": 1})).await.unwrap();
    assert_eq!(tail.line().await["id"], 4);
}

#[tokio::test]
async fn a_wrong_filter_and_one_tail_too_many_are_refused_at_once() {
    let server = Server::start().await;
    server.put("t", spec("id int64")).await.unwrap();
    assert_fails(server.client.tail("t", Some("missing = 1")).await, ErrorCode::InvalidQuery, "missing");
    assert!(server.client.tail("t", Some("true) UNION ALL (SELECT 1")).await.is_err());

    let _open = futures::future::join_all((0..32).map(|_| Tail::open(&server, None))).await;
    assert_fails(server.call(reqwest::Method::GET, "t/tail", "").await, ErrorCode::Overloaded, "32 tails");
}
