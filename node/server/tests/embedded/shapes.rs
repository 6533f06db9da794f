//! Lazy materialization for each query shape, and the gates that turn it off.

use std::fmt::Write;

use serde_json::{Value, json};

use crate::server::{Server, noise, spec, spec_with};

const EAGER: &str = "query_plan_optimize_lazy_materialization = 0";
const COLUMNS: &str = "id int64; parent int64; votes int32; tag string; a string; b string; c string";
const ROWS: usize = 12_000;

/// Creates a table with `ROWS` rows in one file, and 10 more in the log.
async fn add_wide_table(server: &Server, name: &str, options: Value) {
    let mut random = fastrand::Rng::with_seed(name.len() as u64);
    server.put(name, spec_with(COLUMNS, options)).await.unwrap();
    for ids in [0..ROWS, ROWS - 5..ROWS + 5] {
        server.client.optimize(name).await.unwrap();
        let mut csv = "id,parent,votes,tag,a,b,c\n".to_owned();
        for id in ids {
            let [a, b, c] = [(); 3].map(|()| noise(&mut random, 192));
            writeln!(csv, "{id},{},{},t{},{a},{b},{c}", random.usize(..2 * ROWS), random.u16(..4_000), id % 4).unwrap();
        }
        server.post(&format!("{name}/rows"), csv).await.unwrap();
    }
}

#[tokio::test]
async fn each_shape_reads_a_tenth_of_the_bytes_for_the_same_rows() {
    let server = Server::start().await;
    add_wide_table(&server, "t", json!({})).await;
    add_wide_table(&server, "keyed", json!({"primaryKey": ["id"]})).await;
    for sql in [
        "(SELECT * FROM t ORDER BY votes, parent LIMIT 3) UNION ALL (SELECT * FROM keyed ORDER BY votes, parent LIMIT 3) ORDER BY a",
        "SELECT * FROM t UNION ALL SELECT * FROM keyed ORDER BY votes, parent, id LIMIT 3",
        "SELECT * FROM t UNION ALL SELECT * FROM keyed ORDER BY votes, parent, id LIMIT 3 OFFSET 15000",
        "SELECT * FROM keyed FINAL ORDER BY votes, id LIMIT 3",
        "SELECT * FROM t ORDER BY votes, parent LIMIT 3 OFFSET 11000",
        "SELECT * FROM t JOIN keyed k ON t.parent = k.id ORDER BY t.votes, k.id LIMIT 3",
        "SELECT * FROM t LEFT JOIN keyed k ON t.parent = k.id ORDER BY t.votes, t.parent LIMIT 5",
        "SELECT * FROM (SELECT t.*, k.a AS d, k.b AS e, k.c AS f FROM t JOIN keyed k ON t.id = k.id WHERE t.votes + k.votes = 3999 LIMIT 100) ORDER BY id",
        "SELECT t.*, k.*, u.id FROM t JOIN keyed k ON t.parent = k.id JOIN t u ON u.id = k.id WHERE u.votes < 3 ORDER BY t.id, u.votes",
        "SELECT * FROM t ORDER BY votes DESC, parent LIMIT 2 BY tag",
        "SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY tag ORDER BY votes, parent) n FROM t) WHERE n <= 2 ORDER BY id",
        "SELECT *, rank() OVER (PARTITION BY tag ORDER BY votes, parent) n FROM t QUALIFY n = 1 ORDER BY id",
        "SELECT a, b FROM (SELECT *, row_number() OVER (PARTITION BY tag ORDER BY votes, parent) n FROM t) WHERE n <= 2 ORDER BY a",
        "SELECT DISTINCT ON (tag) upper(a), b FROM t ORDER BY tag, tag, votes, parent",
        "SELECT DISTINCT ON (tag) * FROM t ORDER BY tag, votes, parent",
        "SELECT * FROM (SELECT * FROM t ORDER BY votes LIMIT 2 WITH TIES) ORDER BY id",
    ] {
        server.assert_reads_a_tenth(sql, EAGER).await;
    }
}

#[tokio::test]
async fn a_lookup_of_many_rows_in_any_order_gives_what_an_eager_read_does() {
    let server = Server::start().await;
    add_wide_table(&server, "t", json!({})).await;
    let joined =
        "SELECT t.a, t.b, t.c, n.value FROM t JOIN t u ON t.id = u.id JOIN range(6) n ON true WHERE u.votes >= 0";
    let sql = format!("SELECT count(*), count(DISTINCT a), max(a || b || c) FROM ({joined})");
    assert!(server.explain(&sql).await.contains("Lookup"));
    let eager = server.rows(&format!("{sql} SETTINGS {EAGER}")).await;
    // Run with the default memory limit (0), and then with a limit of 25 MB. The 25 MB leave the `Lookup` no room to
    // cache data that it needs more than once.
    for memory in [0, 25_000_000] {
        assert_eq!(server.rows(&format!("{sql} SETTINGS max_memory_usage = {memory}")).await, eager);
    }
}

#[tokio::test]
async fn each_gate_opens_up_to_its_boundary() {
    let server = Server::start().await;
    server.put("t", spec(COLUMNS)).await.unwrap();
    const JOIN: &str = "FROM t JOIN t u ON t.parent = u.id ORDER BY u.votes";
    let columns = |min: u8| format!("SETTINGS query_plan_min_columns_for_join_lazy_indexing = {min}");
    let limit = |max: u8| format!("SETTINGS query_plan_max_limit_for_join_lazy_indexing = {max}");
    let per_group = "SELECT * FROM (SELECT *, row_number() OVER (PARTITION BY tag ORDER BY id) n FROM t) WHERE n";
    for (open, closed, reason) in [
        (format!("SELECT t.* {JOIN} LIMIT 1000"), format!("SELECT t.* {JOIN} LIMIT 1001"), "join_limit"),
        (
            format!("SELECT t.* {JOIN} LIMIT 5000 {}", limit(0)),
            format!("SELECT t.* {JOIN} LIMIT 3 {}", limit(2)),
            "join_limit",
        ),
        (format!("SELECT t.a, t.b, t.c {JOIN} LIMIT 1"), format!("SELECT t.a, t.b {JOIN} LIMIT 1"), "join_columns"),
        (
            format!("SELECT t.a {JOIN} LIMIT 1 {}", columns(1)),
            format!("SELECT t.* {JOIN} LIMIT 1 {}", columns(0)),
            "join_columns",
        ),
        (
            "SELECT * FROM t ORDER BY id LIMIT 10000 BY tag".into(),
            "SELECT * FROM t ORDER BY id LIMIT 10001 BY tag".into(),
            "limit",
        ),
        (format!("{per_group} < 10001"), format!("{per_group} <= 10001"), "limit"),
        (
            "SELECT * FROM t ORDER BY id LIMIT 10000 WITH TIES".into(),
            "SELECT * FROM t ORDER BY id LIMIT 10001 WITH TIES".into(),
            "limit",
        ),
        (
            "SELECT * FROM t UNION ALL SELECT * FROM t ORDER BY id LIMIT 10000".into(),
            "SELECT * FROM t UNION ALL SELECT * FROM t ORDER BY id LIMIT 10001".into(),
            "limit",
        ),
        (
            "SELECT a, b FROM t ORDER BY id LIMIT 1".into(),
            "SELECT a, unnest([id, 1]) e FROM t ORDER BY e LIMIT 1".into(),
            "shape",
        ),
    ] {
        assert_gate(&server, &open, &closed, reason).await;
    }
}

#[tokio::test]
async fn a_query_with_nothing_worth_deferring_stays_eager() {
    let server = Server::start().await;
    add_wide_table(&server, "t", json!({"settings": {"query_plan_max_limit_for_lazy_materialization": 0}})).await;
    let rows = ROWS + 10;
    assert_gate(&server, "SELECT b FROM t ORDER BY a LIMIT 1", "SELECT votes FROM t ORDER BY a LIMIT 1", "cost").await;
    let [most, all] = [rows - 1, rows].map(|limit| format!("SELECT parent FROM t ORDER BY votes LIMIT {limit}"));
    assert_gate(&server, &most, &all, "cost").await;
}

async fn assert_gate(server: &Server, open: &str, closed: &str, reason: &str) {
    assert!(server.explain(open).await.contains("Lazily read columns"), "{open}");
    let plan = server.explain(closed).await;
    assert!(plan.contains("Eager read") && !plan.contains("Lazily read columns"), "{closed}: {plan}");
    let count = async || server.metric(&["lazy_decisions_total", &format!("\"{reason}\"")]).await;
    let before = count().await;
    server.rows(closed).await;
    assert!(count().await > before, "{closed}");
}

#[tokio::test]
async fn with_ties_visits_only_the_best_pages() {
    let server = Server::start().await;
    add_wide_table(&server, "t", json!({"clusterBy": ["votes"]})).await;
    let reply =
        server.client.query("SELECT 1 AS one, 0 AS zero, a FROM t ORDER BY votes LIMIT 1 WITH TIES").await.unwrap();
    assert_eq!(
        json!([reply.rows.len()]),
        server.column("SELECT count(*) FROM t WHERE votes = (SELECT min(votes) FROM t)").await
    );
    assert!(reply.stats.rows_read < ROWS as u64 / 4, "{:?}", reply.stats);
}

#[tokio::test]
async fn a_recursive_query_may_read_lazily() {
    let (server, mut table) = (Server::start().await, spec(COLUMNS));
    table["columns"][0]["nullable"] = json!(false);
    server.put("t", table).await.unwrap();
    server.post("t/rows", "id,a\n1,x\n2,y\n3,z\n").await.unwrap();
    let step = "SELECT t.id, t.a, t.b, t.c FROM r JOIN t ON t.id = r.id + 1 JOIN t u ON u.id = t.id WHERE u.id < 6";
    let sql = format!(
        "WITH RECURSIVE r AS (SELECT id, a, b, c FROM t WHERE id = 1 UNION ALL {step}) SELECT concat(a, b, c) FROM r ORDER BY id"
    );
    assert!(server.explain(&sql).await.contains("Lookup"));
    assert_eq!(server.column(&sql).await, json!(["x", "y", "z"]));
}
