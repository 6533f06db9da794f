//! JSON hints, text indexes and projections. `EDDYLINE_LOG_ROWS` makes the table larger.

use std::fmt::Write;

use eddyline_api::ErrorCode::InvalidQuery;
use serde_json::{Value, json};

use crate::server::{Server, all_off, assert_fails, noise, number_from, spec_with};

const COLUMNS: &str = "at int64; trace int64; message string; extra json";
const NO_CACHE: &str = "use_query_condition_cache = 0";

fn with_features(mut table: Value) -> Value {
    table["columns"][3]["hints"] = json!({"user.id": "int64", "Level": "string"});
    table["indexes"] = json!([{"column": "message", "type": "text"}]);
    table["projections"] = json!([{"name": "by_trace", "clusterBy": ["trace"]}]);
    table
}

/// Log rows as NDJSON. Only `at` correlates with the row order.
fn log_rows(rows: std::ops::Range<u64>) -> String {
    let (mut random, mut lines) = (fastrand::Rng::with_seed(rows.start), String::new());
    for at in rows {
        let (trace, user, pad) = (random.i64(0..), random.u16(..10_000), noise(&mut random, 160));
        let message = format!("Request {} was served{}", &pad[..32], if at == 12_345 { " by a Zèbre" } else { "" });
        let extra = format!(r#"{{"pad": "{}", "user": {{"id": {user}}}}}"#, &pad[32..]);
        writeln!(lines, r#"{{"at": {at}, "trace": {trace}, "message": "{message}", "extra": {extra}}}"#).unwrap();
    }
    lines
}

#[tokio::test]
async fn each_feature_reads_a_twentieth_for_the_same_rows() {
    let (server, rows) = (Server::start().await, number_from("EDDYLINE_LOG_ROWS", 130_000));
    server.put("t", with_features(spec_with(COLUMNS, json!({"clusterBy": ["at"]})))).await.unwrap();
    for first in (0..rows).step_by(100_000) {
        server.post("t/rows", log_rows(first..rows.min(first + 100_000))).await.unwrap();
    }
    server.client.optimize("t").await.unwrap();
    let trace = &server.column("SELECT trace FROM t WHERE at = 777").await[0];
    let bytes = async |sql: &str, setting: &str| {
        let reply = server.client.query(format!("{sql} SETTINGS {NO_CACHE}, {setting}").as_str()).await.unwrap();
        assert!(!reply.rows.is_empty(), "{sql}");
        (reply.stats.bytes_read, reply.rows)
    };
    for (sql, setting) in [
        ("SELECT at FROM t WHERE extra.user.id = 42 ORDER BY at", "allow_experimental_json_lazy_type_hints"),
        (
            "SELECT at FROM t WHERE (extra -> 'user' -> 'id')::bigint = 42 ORDER BY at",
            "allow_experimental_json_lazy_type_hints",
        ),
        ("SELECT max(extra.user.id) FROM t", "allow_experimental_json_lazy_type_hints"),
        ("SELECT * FROM t ORDER BY extra.user.id DESC, at LIMIT 2", "allow_experimental_json_lazy_type_hints"),
        ("SELECT * FROM t WHERE has_token(message, 'ZÈBRE') ORDER BY at DESC LIMIT 10", "use_skip_indexes"),
        ("SELECT * FROM t WHERE has_phrase(message, 'served by a zèbre')", "use_skip_indexes"),
        ("SELECT * FROM t WHERE has_token(message, 'absent') OR message LIKE '%d by a%'", "use_skip_indexes"),
        ("SELECT * FROM t WHERE message ILIKE '% WAS SERVED BY A Z%'", "use_skip_indexes"),
        (&format!("SELECT at FROM t WHERE trace = {trace}"), "optimize_use_projections"),
    ] {
        let (on, off) = (bytes(sql, &format!("{setting} = 1")).await, bytes(sql, &format!("{setting} = 0")).await);
        println!("{sql}: {} bytes against {}", on.0, off.0);
        assert!(on.1 == off.1 && on.0 * 20 <= off.0, "{sql}: {} bytes against {}", on.0, off.0);
    }
    assert!(server.explain("SELECT at FROM t ORDER BY extra.user.id LIMIT 1").await.contains("best pages first"));
    let first = "SELECT at FROM t ORDER BY trace DESC LIMIT 1 SETTINGS use_top_k_dynamic_filtering = 1";
    server.assert_reads_a_tenth(first, &all_off()).await;
    assert!(server.explain(first).await.contains("optimize_use_projections: order (by_trace)"));

    let search = async |words: &str, lazily: u8| {
        let sql = format!("SELECT at FROM t WHERE has_all_tokens(message, '{words}')");
        bytes(&sql, &format!("allow_experimental_text_index_lazy_apply = {lazily}")).await.0
    };
    let (rare, with_common, decoded_whole) =
        (search("zèbre", 1).await, search("served zèbre", 1).await, search("served zèbre", 0).await);
    println!("a rare word: {rare} bytes; with a common one: {with_common}, or {decoded_whole} without cursors");
    assert!(with_common < 2 * rare && 2 * with_common < decoded_whole, "{rare} {with_common} {decoded_whole}");
}

#[tokio::test]
async fn features_added_later_give_right_answers_before_and_after_they_are_built() {
    let key = format!("{}=", "A".repeat(43));
    let server = Server::with(&["--role", "stream-server", "--keys", "."], &[("key", &key)]).await;
    let plain = spec_with(COLUMNS, json!({"primaryKey": ["at"], "encryption": {"key": "key"}}));
    server.put("t", &plain).await.unwrap();
    let rows = json!([
        {"at": 1, "trace": 9, "message": "secret disk full", "extra": {"user": {"id": 7}, "Level": "warn", "level": "x"}},
        {"at": 2, "trace": 8, "message": "secret disk", "extra": {"user": {"id": "seven"}, "Level": 3}},
        {"at": 3, "trace": 7, "message": "full"},
    ]);
    server.post("t/rows", rows).await.unwrap();
    server.client.optimize("t").await.unwrap();
    server
        .post("t/rows", json!({"at": 3, "trace": 9, "message": "Disk, FULL", "extra": {"user": {"id": 7.0}}}))
        .await
        .unwrap();
    let files = server.column("SELECT id FROM system.files").await;
    server.put("t", with_features(plain)).await.unwrap();
    assert_eq!(server.column("SELECT id FROM system.files").await, files);
    for is_built in [false, true] {
        for (sql, expected) in [
            ("SELECT extra.user.id FROM t ORDER BY at", json!([7, null, 7])),
            ("SELECT at FROM t WHERE (extra -> 'user' -> 'id')::bigint = 7 ORDER BY at", json!([1, 3])),
            ("SELECT extra -> 'user' ->> 'id' FROM t WHERE extra.user.id IS NULL", json!(["seven"])),
            ("SELECT e.Level || e.level FROM (SELECT extra AS e FROM t WHERE at = 1)", json!(["warnx"])),
            (
                "WITH c (d) AS (SELECT (extra) FROM t WHERE at = 1) SELECT d.Level || d.level || D.user.id FROM c",
                json!(["warnx7"]),
            ),
            ("SELECT extra.AT FROM t extra ORDER BY 1 LIMIT 1", json!([1])),
            ("SELECT u.EXTRA.Level FROM t u ORDER BY at LIMIT 2", json!(["warn", null])),
            ("SELECT at FROM t WHERE has_all_tokens(message, 'full disk') ORDER BY at DESC LIMIT 5", json!([3, 1])),
            (
                "SELECT at FROM t WHERE has_any_tokens(message, ['secret', 'none']) AND NOT has_token(message, 'full')",
                json!([2]),
            ),
            ("SELECT at FROM t WHERE has_phrase(message, 'disk full') ORDER BY at", json!([1, 3])),
            (
                "SELECT at FROM t WHERE has_phrase(message, 'full disk') OR has_phrase(message, 'secret full')",
                json!([]),
            ),
            ("SELECT at FROM t WHERE has_token(message, 'absent') OR trace = 8", json!([2])),
            ("SELECT at FROM t WHERE has_token_prefix(message, 'SEC') AND message LIKE '% dis_'", json!([2])),
            ("SELECT at FROM t WHERE NOT has_phrase(message, 'disk full') OR message = 'full'", json!([2])),
            ("SELECT has_phrase('a a b a a a c', 'a a c') AND NOT has_phrase('a b a', 'a a')", json!([true])),
            ("SELECT at FROM t WHERE trace IN (7, 8)", json!([2])),
            ("SELECT at FROM t ORDER BY trace LIMIT 1", json!([2])),
        ] {
            assert_eq!(server.column(sql).await, expected, "{sql}");
        }
        assert_eq!(server.metric(&["skipped_rows_total", "text_index"]).await > 0.0, is_built);
        server.client.optimize("t").await.unwrap();
    }
    server.change(r#"UPDATE t SET extra = '{"user": {"id": 8}}' WHERE at = 1"#).await;
    assert_eq!(server.column("SELECT at FROM t WHERE extra.user.id = 8").await, json!([1]));
    assert_fails(
        server.client.query("SELECT has_token(message, 'disk full') FROM t").await,
        InvalidQuery,
        "has_all_tokens",
    );
    server.assert_intact("t").await;
}

#[tokio::test]
async fn the_background_builds_a_new_index() {
    let server = Server::with(&["--fragment-bytes", "1"], &[]).await;
    server.put("t", spec_with(COLUMNS, json!({}))).await.unwrap();
    server.post("t/rows", log_rows(0..100)).await.unwrap();
    server.client.optimize("t").await.unwrap();
    server.put("t", with_features(spec_with(COLUMNS, json!({})))).await.unwrap();
    let sql = format!("SELECT at FROM t WHERE has_token(message, 'absent') SETTINGS {NO_CACHE}");
    crate::server::wait_until("the index", async || {
        (server.client.query(sql.as_str()).await.unwrap().stats.rows_read == 0).then_some(())
    })
    .await;
}
