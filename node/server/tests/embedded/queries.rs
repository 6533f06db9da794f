//! SQL semantics that the optimizations must preserve, and the limits on queries.

use eddyline_api::ErrorCode::{InvalidQuery, QueryLimitExceeded, TableNotFound};
use eddyline_api::wire::QueryRequest;
use serde_json::{Value, json};

use crate::server::{Server, arrays, assert_fails, spec};

/// Sends `appends` to three tables, and checks that each query gives its expected first column on all three. The table
/// `wos` keeps all appends in the log, `ros` has a file for each append, and `split` has the first append in a file and
/// the rest in the log. In a query, `{t}` stands for the table's name.
async fn check(columns: &str, appends: &[&str], queries: &[(&str, Value)]) {
    let server = Server::with(&["--fragment-bytes", "1"], &[]).await;
    let unconverted = Server::start().await;
    for (server, table, converted) in
        [(&unconverted, "wos", 0), (&server, "ros", appends.len()), (&unconverted, "split", 1)]
    {
        server.put(table, spec(&format!("{columns}; wide string"))).await.unwrap();
        for (number, body) in (1..).zip(appends) {
            server.post(&format!("{table}/rows"), body).await.unwrap();
            if table == "split" && number == converted {
                server.client.optimize(table).await.unwrap();
            }
            let files = async || server.client.table(table).await.unwrap().status.ros_files;
            crate::server::wait_until("conversion", async || {
                (files().await == number.min(converted) as u64).then_some(())
            })
            .await;
        }
        for (sql, expected) in queries {
            for settings in ["", " SETTINGS query_plan_optimize_lazy_materialization = 0, use_skip_indexes = 0"] {
                let sql = sql.replace("{t}", table) + settings;
                assert_eq!(server.column(&sql).await, *expected, "{sql}");
            }
        }
    }
}

#[tokio::test]
async fn nan_is_greater_than_every_number() {
    let queries = [
        ("SELECT x, wide FROM {t} ORDER BY x DESC LIMIT 1", json!(["NaN"])),
        ("SELECT x FROM {t} WHERE x != 1 ORDER BY x", json!([5.0, 6.0, "NaN"])),
        ("SELECT x FROM {t} WHERE x > 100", json!(["NaN"])),
        ("SELECT x, wide FROM {t} ORDER BY -x LIMIT 1", json!([6.0])),
        ("SELECT x FROM {t} WHERE (x - 5) / (x - 5) > 2 ORDER BY x", json!([5.0, "NaN"])),
        ("SELECT max(x) FROM {t}", json!(["NaN"])),
    ];
    check("x float64", &["x\n5\n6\n", "x\n1\nNaN\n"], &queries).await;
}

#[tokio::test]
async fn text_forms_the_same_groups_with_and_without_a_dictionary() {
    let long = "a value too long to lie within its view";
    let repeats = format!("s,t,n\n{}", format!("é,x,1\n{long},x,2\n,y,3\n\"\",y,4\n").repeat(10));
    let queries = [
        ("SELECT s, sum(n) FROM {t} GROUP BY s ORDER BY 2", json!(["z", "é", long, null, ""])),
        ("SELECT sum(n) FROM {t} WHERE s != 'z' GROUP BY t, s ORDER BY t, s", json!([25, 10, 40])),
        ("SELECT max(t) FROM {t} GROUP BY s ORDER BY s", json!(["y", "x", "w", "x", "y"])),
        ("SELECT max(s) FROM {t} GROUP BY s ORDER BY s", json!(["", long, "z", "é", null])),
        ("SELECT count(*) FILTER (WHERE t = 'x') FROM {t} GROUP BY t ORDER BY t", json!([0, 21, 0])),
        ("SELECT count(*) FROM {t} GROUP BY t, upper(t) ORDER BY t", json!([1, 21, 20])),
        ("SELECT count(*) FROM {t} GROUP BY ROLLUP (t) ORDER BY t", json!([1, 21, 20, 42])),
        ("SELECT DISTINCT t FROM {t} ORDER BY t", json!(["w", "x", "y"])),
    ];
    check("s string; t string; n int64", &[&repeats, &format!("s,t,n\nz,w,6\n{long},x,5\n")], &queries).await;

    let server = Server::start().await;
    server.put("words", spec("s string")).await.unwrap();
    server.post("words/rows", "s\na\n").await.unwrap();
    assert!(server.explain("SELECT s, count(*) FROM words GROUP BY s").await.contains("ScanAggregate: by=[s]"));
}

#[tokio::test]
async fn groups_of_text_survive_partitions_and_spills() {
    let server = Server::start().await;
    // `one` has too few rows to be scanned in two partitions; `two` has enough.
    for (table, groups) in [("one", 24_000), ("two", 60_000)] {
        server.put(table, spec("s string")).await.unwrap();
        let lines: String = (0..2 * groups).map(|row| format!("{:x<200}\n", row % groups)).collect();
        server.post(&format!("{table}/rows"), format!("s\n{lines}")).await.unwrap();
        server.convert(table).await;
    }
    let counts = "SELECT count(*), min(n), max(n), min(length(s)) FROM (SELECT s, count(*) n";
    assert_eq!(server.rows(&format!("{counts} FROM two GROUP BY s)")).await, json!([[60_000, 2, 2, 200]]));

    // Test spilling on the table `one`, which is scanned in a single partition. With two partitions, either might hold
    // the memory that the other needs in order to spill.
    let spilling = format!("{counts} FROM one GROUP BY s) SETTINGS max_memory_usage = 6000000");
    assert_eq!(server.rows(&spilling).await, json!([[24_000, 2, 2, 200]]));
    let plan = server.explain(&format!("ANALYZE {spilling}")).await;
    assert!(plan.matches("spill_count=").count() > plan.matches("spill_count=0").count(), "{plan}");
}

#[tokio::test]
async fn the_extremes_of_a_group_may_be_nan_or_infinite() {
    let queries = [
        ("SELECT max(x) FROM {t} GROUP BY g ORDER BY g", json!(["NaN", "-Infinity", "NaN"])),
        ("SELECT min(x::real) FROM {t} GROUP BY g ORDER BY g", json!([1.0, "-Infinity", "NaN"])),
        ("SELECT g FROM {t} GROUP BY g ORDER BY min(x) DESC LIMIT 1", json!([3])),
    ];
    check("g int8; x float64", &["g,x\n1,1\n1,NaN\n2,-Infinity\n", "g,x\n1,5\n3,NaN\n"], &queries).await;
}

#[tokio::test]
async fn negative_zero_is_in_a_list_that_holds_zero() {
    let queries = [("SELECT count(*) FROM {t} WHERE x IN (0, 5, 6, 7, 8)", json!([2]))];
    check("x float64", &["x\n-0.0\n1\n", "x\n0\n"], &queries).await;
}

#[tokio::test]
async fn negative_zero_ties_with_zero() {
    let queries = [
        ("SELECT k, wide FROM {t} ORDER BY x, k LIMIT 2", json!([1, 2])),
        ("SELECT k, wide FROM {t} ORDER BY x DESC, k DESC LIMIT 2", json!([4, 3])),
        ("SELECT count(*) FROM (SELECT * FROM {t} ORDER BY x LIMIT 1 WITH TIES)", json!([3])),
        ("SELECT k, wide FROM {t} ORDER BY k LIMIT 1 BY x", json!([1, 4])),
        ("SELECT 1 / x FROM {t} WHERE k = 3 ORDER BY x", json!(["-Infinity"])),
    ];
    check("k int8; x float64", &["k,x\n1,0\n4,1\n", "k,x\n2,-0.0\n3,-0.0\n"], &queries).await;
}

#[tokio::test]
async fn null_sorts_last_unless_the_query_says_otherwise() {
    let queries = [
        ("SELECT k, wide FROM {t} ORDER BY k NULLS FIRST LIMIT 1", json!([null])),
        ("SELECT k, wide FROM {t} ORDER BY k DESC LIMIT 4", json!([9, 2, 1, null])),
        ("SELECT count(*) FROM {t} WHERE k IS NULL", json!([1])),
    ];
    check("k int32", &["k\n1\n2\n", "k\nNA\n9\n"], &queries).await;
}

#[tokio::test]
async fn top_n_keeps_filters_offsets_aliases_and_unions() {
    let queries = [
        ("SELECT k, wide FROM {t} WHERE k > 0 ORDER BY k LIMIT 2 OFFSET 1", json!([2, 3])),
        ("SELECT k, wide FROM {t} ORDER BY k LIMIT 2 OFFSET 7", json!([])),
        ("SELECT k FROM {t} FINAL PREWHERE k > 0 WHERE k < 2 OR k > 4 ORDER BY k", json!([1, 5])),
        ("SELECT -k AS k, wide FROM {t} ORDER BY k LIMIT 1", json!([-5])),
        ("SELECT k, wide FROM {t} ORDER BY k % 2 DESC, k DESC LIMIT 2", json!([5, 3])),
        ("SELECT k, wide FROM {t} WHERE k <> 0 AND 6 / k > 1 ORDER BY k DESC LIMIT 1", json!([3])),
        ("SELECT * FROM (SELECT k, wide FROM {t} ORDER BY k LIMIT 3) WHERE k > 0 ORDER BY k DESC LIMIT 1", json!([2])),
        (
            "SELECT k, wide FROM {t} UNION ALL SELECT k + 1, wide FROM {t} ORDER BY k DESC LIMIT 3 OFFSET 1",
            json!([5, 5, 4]),
        ),
        (
            "SELECT count(DISTINCT k) FROM (SELECT * FROM {t} ORDER BY random() LIMIT 3) WHERE wide = 'w' || k",
            json!([3]),
        ),
        ("SELECT k, wide FROM {t} WHERE k < (SELECT max(k) FROM {t}) ORDER BY k DESC LIMIT 1", json!([4])),
        ("SELECT count(*) FROM (SELECT k FROM {t} WHERE k > 0 LIMIT 4)", json!([4])),
    ];
    check("k int32", &["k,wide\n0,w0\n1,w1\n2,w2\n", "k,wide\n3,w3\n4,w4\n5,w5\n"], &queries).await;
}

#[tokio::test]
async fn ties_and_groups_take_the_rows_that_they_name() {
    let queries = [
        ("SELECT k, wide FROM {t} ORDER BY k LIMIT 2 WITH TIES", json!([1, 2, 2])),
        ("SELECT k, wide FROM {t} ORDER BY k FETCH FIRST ROW WITH TIES", json!([1])),
        ("SELECT k, wide FROM {t} ORDER BY k DESC LIMIT 1 OFFSET 1 WITH TIES", json!([2, 2])),
        ("SELECT k, wide FROM {t} ORDER BY k LIMIT 0 OFFSET 2 WITH TIES", json!([])),
        ("SELECT wide FROM {t} ORDER BY wide DESC LIMIT 1 BY k", json!(["d", "c", "a"])),
        ("SELECT wide FROM {t} ORDER BY wide LIMIT 1 OFFSET 1 BY k", json!(["c"])),
        ("SELECT wide, k % 2 AS odd FROM {t} ORDER BY wide LIMIT 2 BY odd LIMIT 3", json!(["a", "b", "c"])),
        ("SELECT count(*) FROM (SELECT * FROM {t} LIMIT 1 BY k)", json!([3])),
        ("SELECT DISTINCT ON (k) wide FROM {t} ORDER BY k, wide DESC", json!(["a", "c", "d"])),
    ];
    check("k int32", &["k,wide\n1,a\n2,b\n", "k,wide\n2,c\n3,d\n"], &queries).await;
}

#[tokio::test]
async fn a_key_that_is_constant_in_each_branch_breaks_ties_between_them() {
    let branches = (0..8).rev().map(|branch| format!("SELECT *, {branch} AS branch FROM {{t}}")).collect::<Vec<_>>();
    let sql = format!("SELECT branch, wide FROM ({}) ORDER BY k, branch LIMIT 1", branches.join(" UNION ALL "));
    check("k int32", &["k\n1\n", "k\n2\n"], &[(sql.as_str(), json!([0]))]).await;
}

#[tokio::test]
async fn a_top_n_bound_does_not_poison_the_condition_cache() {
    let queries = [
        ("SELECT k, wide FROM {t} WHERE tag = 'x' ORDER BY k LIMIT 1", json!([1])),
        ("SELECT k FROM {t} WHERE tag = 'x' AND k > 1 LIMIT 1", json!([2])),
        ("SELECT count(*) FROM {t} WHERE tag = 'x'", json!([2])),
    ];
    check("k int32; tag string", &["k,tag\n1,x\n", "k,tag\n2,x\n"], &queries).await;
}

#[tokio::test]
async fn a_join_fetches_each_side_from_its_own_rows() {
    const JOIN: &str = "FROM {t} a LEFT JOIN {t} b ON a.k = b.parent WHERE a.k < 3 ORDER BY a.k, b.k LIMIT 9";
    let lazily = |first: &str| format!("SELECT {first}, a.wide, a.v, a.w, b.wide, b.v, b.w {JOIN}");
    let [left, right, padded] = ["a.v", "b.v", "coalesce(b.w, 'none')"].map(lazily);
    let queries = [
        (left.as_str(), json!(["v1", "v2", "v2", "v2"])),
        (right.as_str(), json!([null, "v3", "v4", "v5"])),
        (padded.as_str(), json!(["none", "w3", "w4", "w5"])),
    ];
    let rows = ["k,parent,v,w\n1,,v1,w1\n3,2,v3,w3\n", "k,parent,v,w\n2,,v2,w2\n4,2,v4,w4\n5,2,v5,w5\n"];
    check("k int32; parent int32; v string; w string", &rows, &queries).await;
}

#[tokio::test]
async fn zones_do_not_hide_a_row_whose_negation_needs_a_wider_type() {
    check("k int8", &["k\n-5\n-128\n"], &[("SELECT k FROM {t} WHERE -k::int > 127", json!([-128]))]).await;
}

#[tokio::test]
async fn unnest_casts_and_joins_keep_their_meaning() {
    let rows =
        [r#"{"k": 1, "l": [], "s": "10"}"#, r#"[{"k": 2, "l": [7, 8, 9], "s": "9"}, {"k": 3, "l": [5], "s": "x"}]"#];
    let queries = [
        ("SELECT unnest(l) AS element, k FROM {t} ORDER BY k, element LIMIT 2", json!([7, 8])),
        ("SELECT s, wide FROM {t} ORDER BY TRY_CAST(s AS INT) NULLS FIRST LIMIT 2", json!(["x", "9"])),
        ("SELECT b.s, a.s FROM {t} a JOIN {t} b ON a.k + 1 = b.k ORDER BY a.s LIMIT 1", json!(["9"])),
        ("SELECT b.s FROM {t} a LEFT JOIN {t} b ON a.k = 2 ORDER BY a.k, b.k LIMIT 4", json!([null, "10", "9", "x"])),
    ];
    check("k int32; l list<int32>; s string", &rows, &queries).await;
}

#[tokio::test]
async fn a_call_is_refused_if_it_would_make_too_much_and_only_then() {
    let server = Server::start().await;
    for call in [
        "repeat('ab', 200000000)",
        "lpad('a', 1000000 + value)",
        "array_repeat(repeat('a', 1000), 1000000)",
        "array_resize([value], 100000000)",
        "replace(repeat('a', 100000), 'a', repeat('b', 100000))",
        "regexp_replace(repeat('a', 100000), '', repeat('b', 100000), 'g')",
        "regexp_replace(repeat('a', 100000), '(.*)', repeat('\\1', 10000))",
        "array_repeat('', 2000000000)",
        "array_to_string(range(100000), repeat('a', 100000))",
        "array_replace_all(array_repeat('a', 100000), 'a', repeat('b', 100000))",
        "range(1000000000)",
        "range(TIMESTAMP '2000-01-01', TIMESTAMP '2000-01-02', INTERVAL '1 day -24 hours')",
        "generate_series(TIMESTAMP '2000-01-01', TIMESTAMP '2020-01-01', INTERVAL '1 second')",
        "levenshtein(repeat('a', 10000 + value), repeat('b', 10000))",
    ] {
        let sql = format!("SELECT {call} FROM range(1000)");
        assert_fails(server.client.query(sql.as_str()).await, QueryLimitExceeded, call.split('(').next().unwrap());
    }
    // This `replace` must stay within the limit: each input has only one `'b'`, so each result is about 2 KB. A size
    // estimate that assumed that every byte is replaced would wrongly refuse the query.
    let replaced = "replace(repeat('a', 1000) || 'b' || value, 'b', repeat('c', 1000))";
    let sql = format!("SELECT min(length({replaced})), count(DISTINCT {replaced}) FROM range(1000)");
    assert_eq!(server.rows(&sql).await, json!([[2_001, 1_000]]));
    let sql = "SELECT range(3, 0, -1), rpad('é', 2, 'ü'), array_repeat(NULL, 1), repeat('a', -1), repeat(NULL, 2)";
    assert_eq!(server.rows(sql).await, json!([[[3, 2, 1], "éü", [null], "", null]]));
    let sql = "SELECT range(nullif(value, 1700000000), 1700000002) FROM range(1700000000, 1700000002)";
    assert_eq!(server.column(sql).await, json!([null, [1_700_000_001]]));
}

#[tokio::test]
async fn long_strings_with_one_prefix_are_told_apart() {
    let [first, second] = [1, 2].map(|last| format!("{}{last}", "a".repeat(70)));
    let queries = [
        ("SELECT max(s) FROM {t}", json!([second])),
        ("SELECT s, wide FROM {t} ORDER BY s DESC LIMIT 1", json!([second])),
    ];
    check("s string", &[&format!("s\n{first}\n"), &format!("s\n{second}\n")], &queries).await;
}

#[tokio::test]
async fn timestamps_of_any_year_compare_with_literals() {
    let queries = [
        ("SELECT at FROM {t} WHERE at < '1500-01-01'", json!(["1400-01-01T00:00:00.000001Z"])),
        ("SELECT at FROM {t} WHERE at >= TIMESTAMP '9999-01-01 00:00:00'", json!(["9999-01-01T00:00:00Z"])),
        ("SELECT count(*) FROM {t} WHERE at BETWEEN '2000-01-01' AND '9999-12-31'", json!([1])),
        ("SELECT count(*) FROM {t} WHERE at < now() - INTERVAL '1 day'", json!([1])),
        ("SELECT count(*) FROM {t} WHERE at::date > now() AND coalesce(at, '9999-12-31 10:00') > now()", json!([1])),
        ("SELECT count(*) FROM {t} WHERE at > DATE '2024-01-01'", json!([1])),
    ];
    check("at timestamp", &["at\n1400-01-01T00:00:00.000001Z\n", "at\n9999-01-01\n"], &queries).await;
}

#[tokio::test]
async fn literals_beside_decimals_keep_every_digit() {
    let queries = [
        ("SELECT m FROM {t} WHERE m = 12345678.123456789", json!(["12345678.123456789"])),
        ("SELECT m FROM {t} WHERE m > 12345678.1234567891", json!(["12345678.123456790"])),
        ("SELECT m * 1.1 FROM {t} WHERE m IN (0.13, -1.5)", json!(["0.1430000000"])),
        ("SELECT 123456789012.123456789::decimal(30,9) FROM {t} LIMIT 1", json!(["123456789012.123456789"])),
        ("SELECT count(*) FROM {t} WHERE x > 0.12345678901234567891 AND x > m", json!([1])),
    ];
    check("m decimal(20,9); x float64", &["m,x\n0.13,NaN\n12345678.123456789,0\n", "m\n12345678.12345679\n"], &queries)
        .await;
}

#[tokio::test]
async fn json_operators_bind_tightly_and_give_json() {
    let queries = [
        (
            "SELECT j->'user' FROM {t} a FINAL, RANGE(1) WHERE a.j->'user'->>'tag' = 'b' AND j->>'none' IS NULL",
            json!([{"tag": "b"}]),
        ),
        ("SELECT j->>'n' AS n FROM {t} ORDER BY n", json!(["10", "9"])),
        ("SELECT j->'user'->'tag', wide FROM {t} ORDER BY (j->'n')::bigint DESC LIMIT 1", json!(["b"])),
    ];
    check(
        "j json",
        &[r#"{"j": {"n": 9, "user": {"tag": "a"}}}"#, r#"{"j": {"n": 10, "user": {"tag": "b"}}}"#],
        &queries,
    )
    .await;
}

#[tokio::test]
async fn names_match_in_any_case_and_repeats_are_numbered() {
    let server = Server::start().await;
    server.put("Events", spec("userId int8; Geo struct<Lat int8>; doc json")).await.unwrap();
    server.post("events/rows", r#"{"USERID": 1, "geo": {"lat": 2}, "doc": {"a": [3]}}"#).await.unwrap();
    let sql = r#"WITH Mine AS (SELECT * FROM EVENTS)
                 SELECT *, "USERID", M.userid, GEO.lat AS Lat, json_get_int(doc, 'a', 0) AS n FROM mine m ORDER BY userID"#;
    let reply = server.client.query(sql).await.unwrap();
    let expected =
        json!({"userId": 1, "Geo": {"Lat": 2}, "doc": {"a": [3]}, "userId_1": 1, "userId_2": 1, "Lat": 2, "n": 3});
    assert_eq!(json!(reply.rows), json!([expected]));
    assert_eq!(reply.columns[1].column_type, "struct<Lat int8>");
    assert_eq!(server.column("SHOW TABLES").await, json!(["Events"]));
    assert_eq!(server.column("DESCRIBE events").await, json!(["userId", "Geo", "doc"]));
}

#[tokio::test]
async fn parameters_are_values_and_never_sql() {
    let server = Server::start().await;
    let sql = "SELECT $text AS a, 1 - $number AS b, 2 = ANY($list) AS c FROM generate_series(1, 5) LIMIT $rows";
    let params =
        json!({"text": "''; DROP TABLE t --\\", "number": -9_007_199_254_740_993_i64, "list": [1, 2], "rows": 1});
    let request: QueryRequest = serde_json::from_value(json!({"sql": sql, "params": params})).unwrap();
    assert_eq!(
        arrays(server.client.query(request).await.unwrap()),
        json!([[params["text"], 9_007_199_254_740_994_i64, true]])
    );
}

#[tokio::test]
async fn what_sql_must_not_do_is_refused_and_the_node_lives() {
    let server = Server::start().await;
    let (long, deep) =
        (format!("SELECT 1{}", "+1".repeat(100_000)), format!("SELECT {}1{}", "(".repeat(9_999), ")".repeat(9_999)));
    for (sql, code, cause) in [
        ("COPY (SELECT 1) TO 'out.csv'", InvalidQuery, "COPY needs PostgreSQL's protocol"),
        ("CREATE EXTERNAL TABLE t STORED AS CSV LOCATION 'log'", InvalidQuery, "CREATE takes TABLE"),
        ("SELECT 1 INTO t", InvalidQuery, "DDL"),
        ("SELECT * FROM 'log'", TableNotFound, "no table"),
        ("SELECT 1; SELECT 2", InvalidQuery, "one statement"),
        ("SELECT 1 SETTINGS max_threads = 1", InvalidQuery, "no setting"),
        ("SELECT 1 SETTINGS use_primary_key = 'maybe'", InvalidQuery, "true, false"),
        ("SELECT * FROM t FORMAT CSV", InvalidQuery, "Accept"),
        ("SELECT $x", InvalidQuery, "params"),
        ("", InvalidQuery, "empty"),
        (&long, InvalidQuery, "operators"),
        (&long[..600], InvalidQuery, "over 256"),
        (&deep, InvalidQuery, "recursion"),
        (
            "SELECT sum(value) FROM generate_series(1, 1000000000000) SETTINGS max_execution_time = 1",
            QueryLimitExceeded,
            "max_execution_time",
        ),
        (
            "SELECT array_agg(value) FROM generate_series(1, 1000000) SETTINGS max_memory_usage = 100000",
            QueryLimitExceeded,
            "max_memory_usage",
        ),
    ] {
        assert_fails(server.client.query(sql).await, code, cause);
    }
    assert_eq!(server.column(&format!("SELECT 1{} AS n", "+1".repeat(255))).await, json!([256]));
}

#[tokio::test]
async fn try_cast_gives_null_for_a_date_out_of_range() {
    let queries = [("SELECT TRY_CAST(k AS date) FROM {t} ORDER BY k", json!(["1970-01-02", null]))];
    check("k int32", &["k\n1\n2147483647\n"], &queries).await;
}
