//! Lazy Top-N on a single table, its EXPLAIN output, and the precedence of settings.

use std::fmt::Write;

use serde_json::json;

use crate::server::{Server, all_off, spec, wait_until};

const EAGER: &str = "query_plan_optimize_lazy_materialization = 0";

/// 30,000 rows in a file sorted by `id`, and a few more in the log.
async fn wide_table() -> Server {
    let (server, mut random) = (Server::start().await, fastrand::Rng::with_seed(7));
    let mut table = spec("id int64; votes int32; tag string; x float64; body string");
    table["clusterBy"] = json!(["id"]);
    server.put("t", table).await.unwrap();
    for ids in [0..30_000, 30_000..30_020] {
        server.client.optimize("t").await.unwrap();
        let mut csv = "id,votes,tag,x,body\n".to_owned();
        for id in ids {
            let votes = if id % 97 == 0 { String::new() } else { format!("{:.0}", 1.0 / (random.f64() + 1e-6)) };
            let x = [random.f64(), -random.f64(), 0.5, f64::NAN][random.usize(..if id % 5_000 < 9 { 4 } else { 3 })];
            let body: String = (0..8).map(|_| format!("{:032x}", random.u128(..))).collect();
            writeln!(csv, "{id},{votes},t{},{x},{body}", random.u8(..5)).unwrap();
        }
        server.post("t/rows", csv).await.unwrap();
    }
    server
}

#[tokio::test]
async fn each_layer_reads_a_tenth_of_the_bytes_for_the_same_rows() {
    let server = wide_table().await;
    for (sql, off) in [
        ("SELECT * FROM t ORDER BY votes DESC, id LIMIT 3", EAGER),
        ("SELECT body FROM t WHERE tag = 't1' ORDER BY x, id LIMIT 3 OFFSET 5000", EAGER),
        ("SELECT upper(body) FROM t ORDER BY votes * -2, id LIMIT 3", EAGER),
        ("SELECT id, body FROM t UNION ALL SELECT -id, body FROM t ORDER BY id LIMIT 3", EAGER),
        (
            "SELECT body FROM t WHERE id % 10000 = 1 ORDER BY id",
            "optimize_move_to_prewhere = 0, use_query_condition_cache = 0",
        ),
    ] {
        server.assert_reads_a_tenth(sql, off).await;
    }
    for (sql, switch) in [
        ("SELECT * FROM t WHERE id = 77", "use_primary_key"),
        ("SELECT * FROM t WHERE votes > 20000", "use_skip_indexes"),
        ("SELECT * FROM t ORDER BY id DESC LIMIT 30", "use_top_k_dynamic_filtering"),
    ] {
        let rows_read = async |value: u8| {
            server
                .client
                .query(format!("{sql} SETTINGS {switch} = {value}, use_query_condition_cache = 0").as_str())
                .await
                .unwrap()
                .stats
                .rows_read
        };
        assert!(rows_read(1).await < 10_000 && rows_read(0).await == 30_020, "{sql}");
    }
}

#[tokio::test]
async fn random_top_n_queries_agree_with_all_optimizations_off() {
    let (server, mut random) = (wide_table().await, fastrand::Rng::with_seed(1));
    let filters = [
        "true",
        "votes > 50",
        "votes IS NULL",
        "id BETWEEN 4000 AND 9000 AND tag <> 't0'",
        "x > 1",
        "tag IN ('t1', 'zz') OR id < 9",
    ];
    for _ in 0..40 {
        let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
        let key =
            [pick(&["votes", "x", "tag", "id", "id % 7", "-x"]), pick(&["ASC", "DESC"]), pick(&["", "NULLS FIRST"])]
                .join(" ");
        let (filter, limit, offset) = (pick(&filters), pick(&["1", "7", "3000"]), pick(&["0", "0", "2500"]));
        let sql = format!(
            "SELECT id, tag, votes, x FROM t WHERE {filter} ORDER BY {key}, id + 0 LIMIT {limit} OFFSET {offset}"
        );
        assert!(server.explain(&sql).await.contains("TopNScan"), "{sql}");
        assert!(server.rows(&sql).await == server.rows(&format!("{sql} SETTINGS {}", all_off())).await, "{sql}");
    }
}

#[tokio::test]
async fn explain_names_the_lazy_columns_or_the_gate() {
    let server = Server::start().await;
    server.put("t", spec("k int8; a string; b string")).await.unwrap();
    for (sql, line) in [
        ("actions = 1 SELECT * FROM t ORDER BY k LIMIT 10000", "Lazily read columns: a, b\n"),
        ("SELECT * FROM t WHERE a <> '' ORDER BY k LIMIT 10000 OFFSET 5", "Lazily read columns: b\n"),
        (
            "SELECT * FROM t ORDER BY k LIMIT 10001",
            "LIMIT 10001 is above query_plan_max_limit_for_lazy_materialization = 10000",
        ),
        (
            "SELECT * FROM t ORDER BY k LIMIT 10001 SETTINGS query_plan_max_limit_for_lazy_materialization = 0",
            "Lazily read",
        ),
        (
            &format!("SELECT * FROM t ORDER BY k LIMIT 1 SETTINGS {EAGER}"),
            "query_plan_optimize_lazy_materialization is off",
        ),
        ("SELECT k FROM t ORDER BY k LIMIT 1", "need every column"),
        ("SELECT * FROM t ORDER BY random() LIMIT 1", "volatile"),
        ("SELECT a, count(*) FROM t GROUP BY a ORDER BY 2 LIMIT 1", "an aggregation"),
        ("ANALYZE SELECT * FROM t ORDER BY k LIMIT 1", "Table t: 0 rows, 0 read"),
    ] {
        let plan = server.explain(sql).await;
        assert!(plan.contains(line), "{plan}");
    }
}

#[tokio::test]
async fn a_query_overrides_its_table_and_that_the_live_config() {
    const GATE: &str = "query_plan_max_limit_for_lazy_materialization";
    let server =
        Server::with(&["--config", "config.yaml"], &[("config.yaml", &format!("settings: {{{GATE}: 1}}"))]).await;
    let mut table = spec("k int8; a string");
    server.put("t", &table).await.unwrap();
    let is_lazy =
        async |rest: &str| server.explain(&format!("SELECT * FROM t ORDER BY k LIMIT {rest}")).await.contains("Lazily");
    assert!(is_lazy("1").await && !is_lazy("2").await);

    server.replace("config.yaml", &format!("settings: {{{GATE}: 2}}"));
    wait_until("the new config", async || is_lazy("2").await.then_some(())).await;
    server.replace("config.yaml", "settings: {typo: 1}");
    let error = wait_until("the config's error", async || server.client.settings(None).await.unwrap().error).await;
    assert!(error.contains("typo") && is_lazy("2").await && !is_lazy("3").await);

    table["settings"] = json!({GATE: 3});
    server.put("t", &table).await.unwrap();
    assert!(is_lazy("3").await && !is_lazy("4").await && is_lazy(&format!("4 SETTINGS {GATE} = 4")).await);
    let sources = async |table| server.client.settings(table).await.unwrap().sources[GATE].clone();
    assert_eq!([sources(None).await, sources(Some("t")).await], ["cluster", "table"]);
}
