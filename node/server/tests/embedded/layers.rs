//! Scan pruning: bloom indexes, PREWHERE, the condition cache, and a merge on read that compares only matching keys.

use std::fmt::Write;

use serde_json::json;

use crate::server::{Server, all_off, noise, spec_with};

const NO_CACHE: &str = "use_query_condition_cache = 0";

/// Creates 30,000 rows in one unsettled file. The `token` column is random, so zones cannot prune on it. Also returns
/// the `token` of row 777.
async fn table(options: serde_json::Value) -> (Server, String) {
    let (server, mut random) = (Server::start().await, fastrand::Rng::with_seed(3));
    server.put("t", spec_with("id string; n int32; token string; body string", options)).await.unwrap();
    let (mut csv, mut wanted) = ("id,n,token,body\n".to_owned(), String::new());
    for n in 0..30_000 {
        let token = noise(&mut random, 32);
        writeln!(csv, "{n:05}{},{n},{token},{}", noise(&mut random, 32), noise(&mut random, 192)).unwrap();
        wanted = if n == 777 { token } else { wanted };
    }
    server.post("t/rows", csv).await.unwrap();
    server.convert("t").await;
    (server, wanted)
}

#[tokio::test]
async fn a_bloom_index_is_built_for_old_files_and_skips_their_granules() {
    let (server, token) = table(json!({})).await;
    let indexed = spec_with(
        "id string; n int32; token string; body string",
        json!({"indexes": [{"column": "token", "type": "bloom"}]}),
    );
    server.put("t", indexed).await.unwrap();
    let sql = format!("SELECT n FROM t WHERE token IN ('{token}', '8') SETTINGS {NO_CACHE}");
    assert_eq!(server.column(&sql).await, json!([777]));
    server.client.optimize("t").await.unwrap();
    server.assert_reads_a_tenth(&sql, "use_skip_indexes = 0").await;
    let plan = server.explain(&format!("ANALYZE {sql}")).await;
    assert!(
        plan.contains("use_skip_indexes: used (min/max of token, bloom of token)") && plan.contains("bloom 27952"),
        "{plan}"
    );
    assert_eq!(
        server.column(&format!("SELECT count(*) FROM t WHERE token <> '{token}' OR n = 5")).await,
        json!([29_999])
    );
    server.assert_intact("t").await;
}

#[tokio::test]
async fn cheap_conditions_go_first_and_explicit_ones_before_them() {
    let (server, _) = table(json!({})).await;
    let off = format!("optimize_move_to_prewhere = 0, {NO_CACHE}");
    server
        .assert_reads_a_tenth(&format!("SELECT n FROM t WHERE n + 0 = 7 AND body > '' SETTINGS {NO_CACHE}"), &off)
        .await;
    let bytes = async |clauses: &str| {
        server
            .client
            .query(format!("SELECT body FROM t {clauses} SETTINGS {off}").as_str())
            .await
            .unwrap()
            .stats
            .bytes_read
    };
    assert!(bytes("PREWHERE n + 0 = 7").await * 10 < bytes("WHERE n + 0 = 7").await);
    for (clauses, order) in [
        ("WHERE body > '' AND token > '' AND n > 0", "used (n, token, body)"),
        ("WHERE token > '' AND 7 / n > 0 AND body > ''", "used (token, n, body)"),
        ("PREWHERE body > '' WHERE n > 0", "explicit (body)"),
    ] {
        let plan = server.explain(&format!("SELECT id FROM t {clauses}")).await;
        assert!(plan.contains(&format!("optimize_move_to_prewhere: {order}")), "{plan}");
    }
}

#[tokio::test]
async fn the_condition_cache_skips_what_matched_nothing_before() {
    let (server, token) = table(json!({})).await;
    let sql = format!("SELECT n FROM t WHERE reverse(token) = reverse('{token}')");
    let first = server.client.query(sql.as_str()).await.unwrap();
    assert_eq!(first.stats.rows_read, 30_000);
    server.assert_reads_a_tenth(&sql, NO_CACHE).await;
    assert!(server.explain(&format!("ANALYZE {sql}")).await.contains("condition_cache 27952"));
    server.change(&format!("UPDATE t SET token = '{token}' WHERE n = 20000")).await;
    assert_eq!(server.column(&format!("{sql} ORDER BY n")).await, json!([777, 20_000]));
}

#[tokio::test]
async fn final_compares_only_matching_keys_unless_a_limit_says_otherwise() {
    let (server, _) = table(json!({"primaryKey": ["id"]})).await;
    // Ten keys match the filter, and each takes 70 bytes. So the loop below expects the query to compare only the
    // matching keys as long as its limits allow at least 10 rows and 700 bytes.
    let sql = "SELECT id FROM t WHERE n < 10 ORDER BY n SETTINGS query_plan_optimize_lazy_final = 1";
    server.assert_reads_a_tenth(&sql.replace("SELECT id", "SELECT n, body"), &all_off()).await;
    let rows = server.rows(sql).await;
    let bytes = async |on: u8| {
        server
            .client
            .query(format!("{sql}, query_plan_optimize_lazy_final = {on}").as_str())
            .await
            .unwrap()
            .stats
            .bytes_read
    };
    assert!(bytes(1).await * 5 < bytes(0).await);
    for (setting, open, closed, reason) in [
        ("max_rows_for_lazy_final", "10", "9", "max_rows"),
        ("max_bytes_for_lazy_final", "700", "699", "max_bytes"),
        ("min_filtered_ratio_for_lazy_final", "0.93", "0.94", "min_filtered_ratio"),
    ] {
        for (value, outcome) in [(open, "used"), (closed, reason)] {
            let sql = format!("{sql}, {setting} = {value}");
            let plan = server.explain(&format!("ANALYZE {sql}")).await;
            assert!(plan.contains(&format!("query_plan_optimize_lazy_final: {outcome}\n")), "{sql}: {plan}");
            assert_eq!(server.rows(&sql).await, rows);
        }
        assert_eq!(server.metric(&["scan_decisions_total", &format!("\"{reason}\"")]).await, 2.0);
    }
}
