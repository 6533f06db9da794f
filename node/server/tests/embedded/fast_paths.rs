//! The column cache, aggregation in scans and the lazy merge on read of a top-K scan, against answers computed here.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::server::{Server, spec, spec_with};

async fn append(server: &Server, table: &str, rows: impl Iterator<Item = Value>) {
    server.post(&format!("{table}/rows"), Value::from_iter(rows)).await.unwrap();
}

/// Runs `sql` until its columns come from the cache, and asserts that every run returns `expected`.
async fn assert_cached(server: &Server, sql: &str, expected: &Value) {
    let hits = async || server.metric(&["column_cache_reads_total", "\"hit\""]).await;
    let before = hits().await;
    for _ in 0..4 {
        assert_eq!(server.rows(sql).await, *expected, "{sql}");
    }
    assert!(hits().await > before, "{sql}");
}

#[tokio::test]
async fn cached_columns_give_the_same_groups_in_logs_and_in_files() {
    let server = Server::start().await;
    server.put("t", spec("id int64; tag string; n int32")).await.unwrap();
    let tag = |id: i64| (id % 11 > 0).then(|| format!("tag {}", id % 7));
    append(&server, "t", (0..6_000).map(|id| json!({"id": id, "tag": tag(id), "n": id % 50 - 20}))).await;
    let mut groups = BTreeMap::<_, Vec<i64>>::new();
    for id in (0..6_000).filter(|id| id % 50 != 20) {
        groups.entry((tag(id), id % 50 > 20)).or_default().push(id % 50 - 20);
    }
    let row = |((tag, is_positive), values): (&(Option<String>, bool), &Vec<i64>)| {
        let quotients: i64 = values.iter().map(|n| 100 / n).sum();
        json!([tag, is_positive, values.len(), quotients, BTreeSet::from_iter(values).len()])
    };
    let expected = Value::from_iter(groups.iter().map(row));
    // The dictionary of `n` holds 0, and dividing by it must not fail the query.
    let sql = "SELECT tag, n > 0, count(*), sum(100 / n), count(DISTINCT n) FROM t WHERE n <> 0 \
               GROUP BY 1, 2 ORDER BY 1 NULLS FIRST, 2";
    assert_cached(&server, sql, &expected).await;
    server.client.optimize("t").await.unwrap();
    assert_cached(&server, sql, &expected).await;
}

#[tokio::test]
async fn cached_columns_follow_deletes_and_changes_of_type() {
    let server = Server::start().await;
    server.put("t", spec("n int8")).await.unwrap();
    append(&server, "t", (0..1_000).map(|row| json!({"n": row % 100}))).await;
    let sql = "SELECT sum(n), count(DISTINCT n) FROM t WHERE n >= 0";
    assert_cached(&server, sql, &json!([[49_500, 100]])).await;
    server.put("t", spec("n int64")).await.unwrap();
    assert_cached(&server, sql, &json!([[49_500, 100]])).await;
    server.change("DELETE FROM t WHERE n >= 10").await;
    assert_cached(&server, sql, &json!([[450, 10]])).await;
}

#[tokio::test]
async fn extremes_come_from_zones_unless_rows_were_deleted() {
    let server = Server::start().await;
    server.put("t", spec("n int64")).await.unwrap();
    append(&server, "t", (1..=20_000_i64).map(|n| json!({"n": n * n % 20_011 * 1_000_003}))).await;
    server.client.optimize("t").await.unwrap();
    server.assert_reads_a_tenth("SELECT min(n), max(n) FROM t", "optimize_aggregation_in_scan = 0").await;
    server.change("DELETE FROM t WHERE n = 1000003").await;
    let least = (2..=20_000_i64).map(|n| n * n % 20_011).filter(|n| *n > 1).min().unwrap();
    assert_eq!(server.rows("SELECT min(n) FROM t").await, json!([[least * 1_000_003]]));
}

#[tokio::test]
async fn the_zones_of_a_second_sort_key_rule_out_granules_that_tie_on_the_first() {
    let server = Server::start().await;
    server.put("t", spec("stars int32; votes int64")).await.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    append(
        &server,
        "t",
        (0..60_000).map(|row| json!({"stars": random.u8(..5), "votes": row * 1_000 + random.u32(..999)})),
    )
    .await;
    server.client.optimize("t").await.unwrap();
    let sql = "SELECT stars, votes FROM t ORDER BY stars, votes DESC LIMIT 1";
    server.assert_reads_a_tenth(sql, "use_top_k_dynamic_filtering = 0").await;
}

#[tokio::test]
async fn groups_are_right_when_there_are_too_many_to_merge_early() {
    let server = Server::start().await;
    server.put("t", spec("k int64; v int32")).await.unwrap();
    // Each of 150,000 keys comes twice, far apart.
    let rows: String = (0..300_000_i64).map(|row| format!("{},{}\n", row % 150_000 * 7_919, row / 150_000)).collect();
    server.post("t/rows", format!("k,v\n{rows}")).await.unwrap();
    let sql = "SELECT rows, ones, count(*) FROM (SELECT count(*) AS rows, sum(v) FILTER (WHERE v > 0) AS ones \
               FROM t GROUP BY k) x GROUP BY 1, 2";
    assert_eq!(server.rows(sql).await, json!([[2, 1, 150_000]]));
}

#[tokio::test]
async fn groups_are_right_in_buckets_and_when_the_buckets_outgrow_memory() {
    let server = Server::start().await;
    server.put("t", spec("name string; zero float64")).await.unwrap();
    // Each of 30,000 names comes twice, once with each zero. One name is NULL.
    let name = |row: i32| (row % 30_000 > 0).then(|| format!("name {}", row % 30_000));
    let rows = (0..60_000).map(|row| json!({"name": name(row), "zero": if row < 30_000 { 0.0 } else { -0.0 }}));
    append(&server, "t", rows).await;
    for (memory, reason) in [(0, "used"), (4_000_000, "too_large")] {
        let sql = format!(
            "SELECT count(*), min(rows), max(rows) FROM (SELECT count(*) AS rows FROM t GROUP BY name, zero) x \
             SETTINGS group_by_two_level_threshold = 1000, max_memory_usage = {memory}"
        );
        assert_eq!(server.rows(&sql).await, json!([[30_000, 2, 2]]));
        assert_eq!(server.metric(&["scan_decisions_total", "two_level", reason]).await, 1.0, "{reason}");
    }
}

#[tokio::test]
async fn an_aggregate_that_runs_again_reads_all_rows_again() {
    let server = Server::start().await;
    server.put("t", spec("k int64")).await.unwrap();
    // Enough rows for several partitions.
    let rows: String = (0..120_000).map(|row| format!("{}\n", row % 3)).collect();
    server.post("t/rows", format!("k\n{rows}")).await.unwrap();
    let sql = "WITH RECURSIVE r (step, rows) AS (SELECT 0::bigint, 0::bigint UNION ALL \
               SELECT step + 1, n FROM r JOIN (SELECT k, count(*) AS n FROM t GROUP BY k) AS counts ON k = step) \
               SELECT rows FROM r ORDER BY step";
    assert_eq!(server.column(sql).await, json!([0, 40_000, 40_000, 40_000]));
}

#[tokio::test]
async fn a_top_k_scan_compares_the_versions_of_its_best_rows_only() {
    let server = Server::start().await;
    server.put("t", spec_with("id int64; score int64", json!({"primaryKey": ["id"]}))).await.unwrap();
    append(&server, "t", (0..20_000).map(|id| json!({"id": id, "score": id}))).await;
    server.client.optimize("t").await.unwrap();
    // The best row is demoted, and so is every row with an id below 100.
    append(&server, "t", (0..100).chain([19_999]).map(|id| json!({"id": id, "score": 10_000}))).await;
    for (order, ids, reason) in [("DESC", [19_998, 19_997], "used"), ("ASC", [100, 101], "too_many_replaced")] {
        let sql = format!("SELECT id FROM t ORDER BY score {order} LIMIT 2");
        assert_eq!(server.column(&sql).await, json!(ids));
        assert_eq!(server.metric(&["scan_decisions_total", "lazy_top_k_final", reason]).await, 1.0, "{order}");
    }
}

#[tokio::test]
async fn optimize_builds_the_column_of_a_new_hint() {
    let server = Server::start().await;
    server.put("t", spec("doc json")).await.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    append(
        &server,
        "t",
        (0..2_000).map(|n| json!({"doc": {"n": n % 3, "pad": crate::server::noise(&mut random, 200)}})),
    )
    .await;
    server.client.optimize("t").await.unwrap();
    let hinted = json!({"columns": [{"name": "doc", "type": "json", "hints": {"n": "int64"}}]});
    server.put("t", hinted).await.unwrap();
    server.client.optimize("t").await.unwrap();
    server.assert_reads_a_tenth("SELECT sum(doc.n) FROM t", "allow_experimental_json_lazy_type_hints = 0").await;
}
