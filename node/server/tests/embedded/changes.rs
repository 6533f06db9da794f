//! DELETE, UPDATE, retention and merging.

use std::fmt::Write;

use eddyline_api::ErrorCode::{InvalidQuery, QueryLimitExceeded};
use serde_json::json;

use crate::server::{Server, assert_fails, spec, spec_with, wait_until};

#[tokio::test]
async fn a_row_just_acknowledged_is_deleted_for_good() {
    let mut server = Server::start().await;
    server.put("t", spec("k int32; wide string")).await.unwrap();
    server.post("t/rows", "k\n1\n").await.unwrap();
    server.convert("t").await;
    server.post("t/rows", "k\n99\n0\n").await.unwrap();
    assert_eq!(server.change("DELETE FROM t WHERE k = 99").await, 1);
    for _ in 0..2 {
        assert_eq!(server.column("SELECT k, wide FROM t ORDER BY k DESC LIMIT 1").await, json!([1]));
        assert_eq!(server.column("SELECT count(*) FROM t").await, json!([2]));
        server.client.optimize("t").await.unwrap();
        server.crash().await;
    }
    assert_eq!(
        server.change("delete from T as x where x.K in (select min(k) from t) settings use_skip_indexes = 0").await,
        1
    );
    assert_eq!(server.change("DELETE FROM t").await, 1);
    assert_eq!(server.client.table("t").await.unwrap().status.ros_files, 0);
    server.assert_intact("t").await;
}

#[tokio::test]
async fn hidden_rows_are_not_deleted() {
    let server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    for kind in ["buffered", "pending"] {
        server.put(&format!("t/streams/{kind}"), json!({"type": kind})).await.unwrap();
        server.post(&format!("t/streams/{kind}/rows"), format!("v\n{kind}0\n{kind}1\n")).await.unwrap();
    }
    server.client.flush("t", "buffered", 0).await.unwrap();
    assert_eq!(server.change("DELETE FROM t").await, 1);
    server.client.flush("t", "buffered", 1).await.unwrap();
    server.client.finalize("t", "pending").await.unwrap();
    server.client.commit("t", vec!["pending".into()]).await.unwrap();
    assert_eq!(server.column("SELECT v FROM t ORDER BY v").await, json!(["buffered1", "pending0", "pending1"]));
}

#[tokio::test]
async fn an_update_changes_all_its_rows_or_none() {
    let server = Server::start().await;
    let mut table = spec("k int8; price decimal(6,2); doc json; at timestamp; name string");
    table["columns"][4]["nullable"] = json!(false);
    server.put("t", table).await.unwrap();
    server.post("t/rows", "k,price,name\n1,1.05,a\n100,2,b\n").await.unwrap();
    for (sql, words) in [
        ("UPDATE t SET k = k + 100", "\"k\" does not fit"),
        ("UPDATE t SET k = 127.5", "\"k\" does not fit"),
        ("UPDATE t SET name = NULL", "not nullable"),
        ("UPDATE t SET doc = '{'", "\"doc\" does not fit"),
        ("UPDATE t SET k = 1 / (k - 100)", "zero"),
        ("UPDATE t SET k = unnest([1, 2])", "several values"),
        ("UPDATE t SET nope = 1", "not a column"),
        ("UPDATE t SET _eddyline_offset = 1", "not a column"),
        ("UPDATE t SET k = 1, K = 2", "twice"),
        ("UPDATE t SET k = u.k FROM t u", "the forms are"),
        ("DELETE FROM t LIMIT 1", "the forms are"),
        ("DELETE FROM t JOIN t u ON true", "the forms are"),
        ("EXPLAIN ANALYZE DELETE FROM t", "takes a SELECT"),
    ] {
        assert_fails(server.client.query(sql).await, InvalidQuery, words);
    }
    let sql = r#"UPDATE t SET k = -k, price = price * 1.1, doc = '{"a": 1}', at = '2024-03-01 12:00:00', name = name || k WHERE k < 50"#;
    assert_eq!(server.change(sql).await, 1);
    let expected = json!([[-1, "1.16", {"a": 1}, "2024-03-01T12:00:00Z", "a1"], [100, "2.00", null, null, "b"]]);
    assert_eq!(server.rows("SELECT * FROM t ORDER BY k").await, expected);
    server.assert_intact("t").await;
}

#[tokio::test]
async fn changes_that_race_with_each_other_and_with_merges_all_take_effect() {
    let server = Server::start().await;
    server.put("t", spec_with("k int32; n int32", json!({"clusterBy": ["k"]}))).await.unwrap();
    for file in 0..6 {
        let rows: String = (0..3_000).map(|row| format!("{},0\n", row * 6 + file)).collect();
        server.post("t/rows", format!("k,n\n{rows}")).await.unwrap();
        server.convert("t").await;
    }
    let increments = async || {
        for _ in 0..5 {
            server.change("UPDATE t SET n = n + 1 WHERE k % 1000 = 1").await;
        }
    };
    let merges = async {
        for _ in 0..3 {
            server.client.optimize("t").await.unwrap();
        }
    };
    let (even, thirds, ..) = tokio::join!(
        server.change("DELETE FROM t WHERE k % 2 = 0"),
        server.change("DELETE FROM t WHERE k % 3 = 0"),
        increments(),
        increments(),
        merges
    );
    assert_eq!(even + thirds, 12_000);
    assert_eq!(server.rows("SELECT n, count(*) FROM t GROUP BY n ORDER BY n").await, json!([[0, 5_988], [10, 12]]));
    server.assert_intact("t").await;
}

#[tokio::test]
async fn retention_drops_whole_files_unread_and_spares_null_times() {
    let server = Server::with(&["--fragment-bytes", "1", "--garbage-grace", "0s"], &[]).await;
    server.put("t", spec("k int32; at timestamp")).await.unwrap();
    for (rows, files) in
        [("1,2001-01-01\n2,2002-01-01\n", 1), ("3,2001-01-01\n4,\n5,9000-01-01\n6,9000-01-01\n7,\n", 2)]
    {
        server.post("t/rows", format!("k,at\n{rows}")).await.unwrap();
        wait_until("conversion", async || {
            (server.client.table("t").await.unwrap().status.ros_files == files).then_some(())
        })
        .await;
    }
    // Truncate the file whose rows are all expired. The `expire` job then succeeds only if it drops that file without
    // reading it.
    let oldest = server.column("SELECT path FROM system.files ORDER BY id").await[0].as_str().unwrap().to_owned();
    std::fs::write(&server.objects(&oldest)[0], "").unwrap();

    server
        .put(
            "t",
            spec_with(
                "k int32; at timestamp",
                json!({"retention": {"column": "at", "period": "30d"}, "undoWindow": "0s"}),
            ),
        )
        .await
        .unwrap();
    wait_until("the old file to go", async || server.objects(&oldest).is_empty().then_some(())).await;
    assert_eq!(server.column("SELECT k FROM t ORDER BY k").await, json!([4, 5, 6, 7]));
    server.assert_intact("t").await;
}

#[tokio::test]
async fn a_new_cluster_by_reorders_old_files_into_one_run() {
    let server = Server::start().await;
    server.put("t", spec_with("a int32; b int32", json!({"clusterBy": ["a"]}))).await.unwrap();
    for first in [0, 1] {
        let mut csv = "a,b\n".to_owned();
        (first..20_000).step_by(2).for_each(|a| writeln!(csv, "{a},{}", a * 7_919 % 20_000).unwrap());
        server.post("t/rows", csv).await.unwrap();
        server.convert("t").await;
    }
    let rows_read = async || {
        server
            .client
            .query("SELECT a FROM t WHERE b = 10000 SETTINGS use_query_condition_cache = 0")
            .await
            .unwrap()
            .stats
            .rows_read
    };
    assert_eq!(rows_read().await, 20_000);
    server.put("t", spec_with("a int32; b int32", json!({"clusterBy": ["b"]}))).await.unwrap();
    server.client.optimize("t").await.unwrap();
    assert_eq!(rows_read().await, 2_048);
    server.assert_intact("t").await;
}

#[tokio::test]
async fn a_large_new_default_makes_more_files_and_not_larger_ones() {
    let server = Server::start().await;
    let mut table = spec_with("k int32", json!({"clusterBy": ["k"]}));
    server.put("t", &table).await.unwrap();
    for first in [0, 1] {
        let rows: String = (first..3_000).step_by(2).map(|k| format!("{k}\n")).collect();
        server.post("t/rows", format!("k\n{rows}")).await.unwrap();
        server.convert("t").await;
    }
    table["columns"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "pad", "type": "string", "default": "x".repeat(30_000)}));
    server.put("t", &table).await.unwrap();
    server.client.optimize("t").await.unwrap();

    let files = server
        .rows("SELECT run, min_key::int, max_key::int FROM system.files WHERE decoded_bytes < 72000000 ORDER BY id")
        .await;
    let end_of_first = files[0][2].as_i64().unwrap();
    assert_eq!(files, json!([[files[0][0], 0, end_of_first], [files[0][0], end_of_first + 1, 2_999]]));
    server.assert_intact("t").await;
}

#[tokio::test]
async fn a_slow_delete_holds_up_no_other_table_and_spares_no_half_of_a_commit() {
    const ENDLESS: &str = "DELETE FROM t WHERE k = (SELECT max(a.k * b.k + c.k + d.k) FROM big a, big b, big c, big d)";
    let server = Server::with(&["--fragment-bytes", "1"], &[]).await;
    for table in ["t", "other", "big"] {
        server.put(table, spec_with("k int64", json!({"primaryKey": ["k"]}))).await.unwrap();
    }
    server.post("big/rows", format!("k\n{}", (0..1_000).map(|k| format!("{k}\n")).collect::<String>())).await.unwrap();
    server.post("t/rows", "k\n0\n").await.unwrap();
    assert_fails(
        server.client.query(format!("{ENDLESS} SETTINGS max_execution_time = 1").as_str()).await,
        QueryLimitExceeded,
        "1 s",
    );
    server.put("t/streams/p", json!({"type": "pending"})).await.unwrap();
    server.post("t/streams/p/rows", "k\n1\n").await.unwrap();

    let start = |sql: &'static str| {
        let client = server.client.clone();
        tokio::spawn(async move { client.query(sql).await })
    };
    let has_begun = async |condition: &str| {
        let running = format!(
            "SELECT count(*) FROM system.queries WHERE state = 'running' AND sql LIKE 'DELETE%' AND {condition}"
        );
        wait_until(condition, async || (server.column(&running).await == json!([1])).then_some(())).await;
    };
    let endless = start(ENDLESS);
    has_begun("rows_read > 0").await;
    let waiting = start("DELETE FROM t");
    has_begun("sql = 'DELETE FROM t'").await;
    server.post("t/streams/p/rows", "k\n2\n").await.unwrap();
    server.client.finalize("t", "p").await.unwrap();
    server.client.commit("t", vec!["p".into()]).await.unwrap();
    server.post("other/rows", "k\n1\n").await.unwrap();
    server.client.optimize("other").await.unwrap();
    endless.abort();
    waiting.await.unwrap().unwrap();
    assert_eq!(server.column("SELECT k FROM t").await, json!([]));
}

#[tokio::test]
async fn work_on_files_counts_as_backlog_so_that_a_worker_is_started() {
    let server = Server::start().await;
    server.put("t", spec_with("at timestamp", json!({}))).await.unwrap();
    server.post("t/rows", "at\n2001-01-01\n").await.unwrap();
    server.convert("t").await;
    server.put("t", spec_with("at timestamp", json!({"retention": {"column": "at", "period": "1d"}}))).await.unwrap();
    let backlog = async || server.client.cluster().await.unwrap().backlog_bytes;
    wait_until("a backlog", async || (backlog().await > 0).then_some(())).await;
    server.client.optimize("t").await.unwrap();
    wait_until("no backlog", async || (backlog().await == 0).then_some(())).await;
}
