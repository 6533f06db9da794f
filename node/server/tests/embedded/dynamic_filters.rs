//! Dynamic filters: a top-K threshold prunes the scans below a join or a window.

use std::fmt::Write;

use serde_json::json;

use crate::server::{Server, all_off, spec};

const ROWS: usize = 48_000;

/// Starts a server with two tables. `facts` has several row groups but is scanned as one partition, and its `v` mostly
/// descends as `id` ascends. `kinds` is tiny, and has a column `v` too.
async fn start() -> Server {
    let (server, mut facts) = (Server::start().await, spec("id int64; kind int64; v int64; pad string"));
    (facts["columns"][3]["default"], facts["clusterBy"]) = (json!("x".repeat(1_000)), json!(["id"]));
    server.put("facts", facts).await.unwrap();
    server.put("kinds", spec("kind int64; v int64")).await.unwrap();
    server.post("kinds/rows", "kind,v\n0,5\n1,\n2,70000\n2,7\n").await.unwrap();
    for first in (0..ROWS).step_by(ROWS / 4) {
        let mut csv = "id,kind,v\n".to_owned();
        for id in first..first + ROWS / 4 {
            let v = match id {
                40_000 => String::new(),
                40_001 | 47_002 => (ROWS / 4).to_string(),
                _ => ((ROWS - id) / 4).to_string(),
            };
            writeln!(csv, "{id},{},{v}", id % 4).unwrap();
        }
        server.post("facts/rows", csv).await.unwrap();
    }
    server.client.optimize("facts").await.unwrap();
    server
}

#[tokio::test]
async fn a_top_n_above_a_join_skips_the_rows_that_cannot_win() {
    let server = start().await;
    for (join, order, is_pruned) in [
        ("JOIN kinds k ON f.kind = k.kind", "f.v DESC, f.id DESC, k.v", true),
        ("LEFT JOIN kinds k ON f.kind = k.kind", "f.v DESC NULLS FIRST, f.id, k.v", true),
        ("JOIN kinds k ON f.kind = k.kind AND f.id + k.v > 80000", "f.v DESC, f.id, k.v", false),
        ("JOIN kinds k ON f.kind = k.kind", "f.v, f.id, k.v", false),
        ("JOIN kinds j ON f.kind = j.kind JOIN kinds k ON j.kind = k.kind", "k.v DESC, f.v, f.id", false),
        ("FULL JOIN kinds k ON f.id = k.v + 30000", "f.v DESC NULLS FIRST, f.id, k.v", false),
    ] {
        let sql = format!("SELECT f.id, f.v, k.v FROM facts f {join} ORDER BY {order} LIMIT 4");
        let reply = server.client.query(sql.as_str()).await.unwrap();
        let plain = server.client.query(format!("{sql} SETTINGS {}", all_off()).as_str()).await.unwrap();
        assert_eq!(reply.rows, plain.rows, "{sql}");
        assert!(!is_pruned || reply.stats.rows_read * 2 < plain.stats.rows_read, "{sql}: {:?}", reply.stats);
    }
}

#[tokio::test]
async fn a_scan_passes_on_only_the_top_k_of_each_group() {
    let server = start().await;
    let skipped = async || server.metric(&["skipped_rows_total", "top_n"]).await as usize;
    for (window, is_thinned) in [
        ("row_number() OVER (PARTITION BY kind ORDER BY v DESC, id)", true),
        ("row_number() OVER (PARTITION BY id / 100, kind ORDER BY v NULLS FIRST, id)", true),
        ("rank() OVER (PARTITION BY kind % 2 ORDER BY v / 10)", true),
        ("dense_rank() OVER (PARTITION BY kind ORDER BY v / 10)", false),
        // Here each group has a key of 1 KB. Together the keys exceed the memory limit of the scan's per-group top-K,
        // so the scan skips few rows.
        ("rank() OVER (PARTITION BY concat(id, pad) ORDER BY v)", false),
    ] {
        let sql = format!("SELECT count(*), sum(id), sum(n) FROM (SELECT id, {window} n FROM facts) WHERE n <= 3");
        let before = skipped().await;
        let rows = server.rows(&sql).await;
        assert_eq!(rows, server.rows(&format!("{sql} SETTINGS {}", all_off())).await, "{sql}");
        assert_eq!(skipped().await - before > ROWS / 2, is_thinned, "{sql}");
    }
}

#[tokio::test]
async fn a_limit_above_a_window_leaves_its_partitions_whole() {
    let server = start().await;
    let numbered = "SELECT f.id, row_number() OVER (PARTITION BY f.id % 50 ORDER BY f.id DESC) n FROM facts f";
    let sql = format!("SELECT count(*) FROM ({numbered} LIMIT 10) WHERE n = ({ROWS} - 1 - id) / 50 + 1");
    assert_eq!(server.rows(&sql).await, json!([[10]]));
    assert!(!server.explain(&format!("{numbered} LIMIT 10")).await.contains("TopK"));
}

#[tokio::test]
async fn a_nested_loop_join_that_spills_gets_the_same_rows_from_its_second_run() {
    let server = Server::start().await;
    let best = "SELECT value n FROM range(100000) ORDER BY value DESC LIMIT 60000";
    let sql = format!(
        "SELECT count(*), min(n), max(length(wide)) FROM (SELECT n, repeat('x', 300 + n % 2) wide FROM ({best})) a \
         JOIN (SELECT value FROM range(200000) WHERE value = 100000) b ON n < value SETTINGS max_memory_usage = 12000000"
    );
    assert_eq!(server.rows(&sql).await, json!([[60_000, 40_000, 301]]));
    assert!(server.explain(&format!("ANALYZE {sql}")).await.contains("spill_count=2"));
}
