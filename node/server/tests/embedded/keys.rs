//! Tables with a primary key.

use eddyline_api::ErrorCode::{IncompatibleSchema, InvalidQuery, InvalidRows};
use serde_json::{Value, json};

use crate::server::{Server, assert_fails, spec, spec_with, wait_until};

fn versioned(more: Value) -> Value {
    let mut table = spec_with("id int64; lsn int64; state string; at timestamp", more);
    (table["primaryKey"], table["versionColumn"]) = (json!(["id"]), json!("lsn"));
    table["columns"][2]["nullable"] = json!(false);
    table
}

/// Runs `steps` on a table with the spec `table`. A step is an append or a SQL statement, paired with the values that
/// the `state` column must have afterwards. The sequence runs three times. The first run leaves the rows in the log,
/// the second converts them to unsettled files after each step, and the third merges them after each step.
async fn in_each_place(table: Value, steps: &[(&str, Value)]) {
    let server = Server::start().await;
    for place in ["log", "file", "merged"] {
        server.put(place, &table).await.unwrap();
        for (step, expected) in steps {
            match step.starts_with(['{', '[']) {
                true => drop(server.post(&format!("{place}/rows"), step).await.unwrap()),
                false => drop(server.change(&step.replace("{t}", place)).await),
            }
            match place {
                "file" => server.convert(place).await,
                "merged" => drop(server.client.optimize(place).await.unwrap()),
                _ => {}
            }
            assert_eq!(
                server.column(&format!("SELECT state FROM {place} FINAL ORDER BY id LIMIT 9")).await,
                *expected,
                "{place}: {step}"
            );
            let all = expected.as_array().unwrap();
            assert_eq!(
                server.column(&format!("SELECT count(*) FROM {place}")).await,
                json!([all.len()]),
                "{place}: {step}"
            );
            for filter in [
                "WHERE state = 'open'",
                "PREWHERE state = 'open'",
                "WHERE state = 'open' SETTINGS query_plan_optimize_lazy_final = 1, min_filtered_ratio_for_lazy_final = 0",
            ] {
                let open: Value = all.iter().filter(|state| *state == "open").cloned().collect();
                assert_eq!(
                    server.column(&format!("SELECT state FROM {place} {filter}")).await,
                    open,
                    "{place}: {step}"
                );
            }
        }
        server.assert_intact(place).await;
    }
}

#[tokio::test]
async fn the_greatest_version_wins_and_a_deleted_key_stays_deleted() {
    let steps = [
        (r#"{"id": 1, "lsn": 16, "state": "open"}"#, json!(["open"])),
        (r#"{"id": 1, "lsn": 15, "state": "older"}"#, json!(["open"])),
        (r#"[{"id": 1, "lsn": 17, "state": "open"}, {"id": 1, "lsn": 17, "state": "done"}]"#, json!(["done"])),
        (r#"{"id": 1, "lsn": 20, "_change_type": "delete"}"#, json!([])),
        (r#"{"id": 1, "lsn": 19, "state": "open"}"#, json!([])),
        (r#"{"id": 1, "lsn": 21, "state": "back", "_change_type": "UPSERT"}"#, json!(["back"])),
        ("UPDATE {t} SET state = 'open'", json!(["open"])),
        (r#"{"id": 1, "lsn": 20, "state": "older"}"#, json!(["open"])),
        ("DELETE FROM {t} WHERE id = 1", json!([])),
        (r#"{"id": 1, "lsn": 20, "state": "older"}"#, json!([])),
    ];
    in_each_place(versioned(json!({})), &steps).await;
}

#[tokio::test]
async fn without_a_version_the_later_row_wins() {
    let steps = [
        (r#"[{"id": "a", "state": "open"}, {"id": "b", "state": "open"}]"#, json!(["open", "open"])),
        (r#"{"id": "a", "state": "done"}"#, json!(["done", "open"])),
        ("DELETE FROM {t} WHERE state = 'done'", json!(["open"])),
        (r#"[{"id": "b", "_change_type": "delete"}, {"id": "a", "state": "again"}]"#, json!(["again"])),
    ];
    in_each_place(spec_with("id string; state string", json!({"primaryKey": ["id"]})), &steps).await;
}

#[tokio::test]
async fn later_means_later_across_streams_and_restarts() {
    let mut server = Server::start().await;
    server.put("t", spec_with("id int8; n int8", json!({"primaryKey": ["id"]}))).await.unwrap();
    server.put("t/streams/b", json!({"type": "buffered"})).await.unwrap();
    for n in 0..6 {
        server.post(if n % 2 == 0 { "t/rows" } else { "t/streams/b/rows" }, json!({"id": 1, "n": n})).await.unwrap();
        if n % 2 == 1 {
            server.client.flush("t", "b", n / 2).await.unwrap();
        }
        assert_eq!(server.column("SELECT n FROM t").await, json!([n]));
        if n == 3 {
            server.crash().await;
        }
    }
}

#[tokio::test]
async fn an_expired_row_leaves_a_tombstone_that_only_its_own_retention_ends() {
    let (server, retention) = (Server::start().await, json!({"column": "at", "period": "1d"}));
    server.put("t", versioned(json!({"retention": retention}))).await.unwrap();
    server.post("t/rows", "id,lsn,state,at\n1,5,old,2001-01-01\n").await.unwrap();
    let late_version_shows = async || {
        server.client.optimize("t").await.unwrap();
        server.post("t/rows", "id,lsn,state\n1,4,late\n").await.unwrap();
        server.column("SELECT state FROM t").await == json!(["late"])
    };
    assert!(!late_version_shows().await && !late_version_shows().await);
    server.put("t", versioned(json!({"retention": retention, "tombstoneRetention": "1ms"}))).await.unwrap();
    assert!(late_version_shows().await);
    server.assert_intact("t").await;
}

#[tokio::test]
async fn the_background_settles_new_versions() {
    let server = Server::with(&["--fragment-bytes", "1", "--idle-after", "100ms"], &[]).await;
    server.put("t", versioned(json!({}))).await.unwrap();
    for rows in ["1,1,a,\n2,1,b,\n", "1,2,c,\n2,2,,delete\n"] {
        server.post("t/rows", format!("id,lsn,state,_change_type\n{rows}")).await.unwrap();
    }
    let counts = async || server.rows("SELECT rows, tombstones, removed_rows, unsettled_rows FROM system.tables").await;
    wait_until("settling", async || (counts().await == json!([[1, 1, 0, 0]])).then_some(())).await;
    assert_eq!(server.client.table("t").await.unwrap().status.rows, 1);
}

#[tokio::test]
async fn what_would_break_a_key_is_refused() {
    let server = Server::start().await;
    server.put("t", versioned(json!({}))).await.unwrap();
    server.put("plain", spec("id int64")).await.unwrap();
    for (table, row, words) in [
        ("t", json!({"lsn": 1, "_change_type": "delete"}), "\"id\": the primary key"),
        ("t", json!({"id": 1, "state": "a"}), "\"lsn\": the primary key and the version"),
        ("t", json!({"id": 1, "lsn": 1}), "\"state\""),
        ("t", json!({"id": 1, "lsn": 1, "state": "a", "_change_type": "remove"}), "neither upsert, patch nor delete"),
        ("plain", json!({"id": 1, "_change_type": "delete"}), "primaryKey"),
    ] {
        assert_fails(server.post(&format!("{table}/rows"), row).await, InvalidRows, words);
    }
    assert_fails(server.client.query("UPDATE t SET lsn = 2").await, InvalidQuery, "append a new version");
    assert_fails(
        server.put("plain", spec_with("id int64", json!({"primaryKey": ["id"]}))).await,
        IncompatibleSchema,
        "never change",
    );
}

#[tokio::test]
async fn more_unsettled_keys_than_fit_in_memory_are_compared_in_passes() {
    let server = Server::start().await;
    server.put("t", spec_with("id int32; n int8", json!({"primaryKey": ["id"]}))).await.unwrap();
    for n in [1, 2] {
        server
            .post("t/rows", format!("id,n\n{}", (0..10_000).map(|id| format!("{},{n}\n", id * n)).collect::<String>()))
            .await
            .unwrap();
    }
    assert_eq!(
        server.rows("SELECT count(*), sum(n) FROM t SETTINGS max_memory_usage = 1000000").await,
        json!([[15_000, 25_000]])
    );
}
