//! Tables: schema evolution, drops, diverted rows and damaged objects.

use eddyline_api::ErrorCode::{
    DataDamaged, IncompatibleSchema, InvalidRequest, InvalidRows, StreamNotFound, TableNotFound,
};
use serde_json::json;

use crate::server::{Server, assert_fails, spec};

#[tokio::test]
async fn older_rows_read_as_the_evolved_table_without_a_rewrite() {
    let server = Server::start().await;
    server.put("t", spec("k int8; n int16")).await.unwrap();
    server.put("t/streams/s", "").await.unwrap();
    server.post("t/streams/s/rows", "k,n\n1,5\n").await.unwrap();
    server.client.optimize("t").await.unwrap();
    server.post("t/streams/s/rows", "k,n\n2,6\n").await.unwrap();

    let files = server.objects(".parquet");
    let evolved = |default: &str| json!({"columns": [{"name": "k", "type": "int64"}, {"name": "note", "type": "string", "default": default}, {"name": "n", "type": "decimal(9,2)"}]});
    assert_eq!(server.put("t", evolved("n/a")).await.unwrap()["status"]["schemaVersion"], 2);
    server.post("t/streams/s/rows?offset=2", "k,note,n\n300,x,0.5\n").await.unwrap();
    server.put("t", evolved("later")).await.unwrap();
    server.post("t/rows", "k\n400\n").await.unwrap();
    assert_eq!(server.objects(".parquet"), files);
    for _ in 0..2 {
        let expected = json!([[1, "n/a", "5.00"], [2, "n/a", "6.00"], [300, "x", "0.50"], [400, "later", null]]);
        assert_eq!(server.rows("SELECT * FROM t ORDER BY k LIMIT 4").await, expected);
        assert_eq!(
            server.column("SELECT k FROM t WHERE note = 'n/a' AND n > 4.5 ORDER BY n LIMIT 1").await,
            json!([1])
        );
        server.client.optimize("t").await.unwrap();
    }
    assert_fails(server.put("t", spec("k int32; note string; n decimal(9,2)")).await, IncompatibleSchema, "only widen");
    let bad_default = json!({"columns": [{"name": "k", "type": "int8", "default": 300}]});
    assert_fails(server.put("u", bad_default).await, InvalidRequest, "default");
}

#[tokio::test]
async fn a_table_that_is_dropped_and_made_again_has_nothing_of_the_old_one() {
    let server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    server.put("t/streams/s", "").await.unwrap();
    server.post("t/streams/s/rows", "v\nold\n").await.unwrap();
    server.client.drop_table("T").await.unwrap();
    assert_fails(server.post("t/rows", "v\nx\n").await, TableNotFound, "no table");
    server.put("t", spec("k int8")).await.unwrap();
    assert_fails(server.post("t/streams/s/rows", "k\n2\n").await, StreamNotFound, "PUT");
    server.post("t/rows", "k\n1\n").await.unwrap();
    assert_eq!(server.rows("SELECT * FROM t").await, json!([[1]]));
}

#[tokio::test]
async fn bad_rows_are_diverted_on_the_default_stream_only() {
    let server = Server::start().await;
    server.put("t", json!({"columns": [{"name": "k", "type": "int8"}], "input": {"badRows": "divert"}})).await.unwrap();
    server.put("t/streams/s", "").await.unwrap();
    let body = "{\"k\": 1}\n{\"k\": \"x\"}\nnot json\n";
    assert_eq!(server.post("t/rows", body).await, Ok(json!({"rows": 1, "rejected": 2})));
    assert_fails(server.post("t/streams/s/rows", body).await, InvalidRows, "2 rows");
    assert_eq!(server.column("SELECT k FROM t").await, json!([1]));
    let rejected =
        server.rows("SELECT raw, \"column\" FROM t_rejected WHERE reason LIKE '%is not a%' ORDER BY raw").await;
    assert_eq!(rejected, json!([["not json", null], ["{\"k\": \"x\"}", "k"]]));
}

#[tokio::test]
async fn bad_rows_of_an_encrypted_table_never_go_to_a_plain_one() {
    let server = Server::with(&["--keys", "."], &[("key", &format!("{}=", "A".repeat(43)))]).await;
    let table = json!({"columns": [{"name": "k", "type": "int8"}], "input": {"badRows": "divert"}, "encryption": {"key": "key"}});
    server.put("t", table).await.unwrap();
    server.client.drop_table("t_rejected").await.unwrap();
    server.put("t_rejected", spec("at timestamp; reason string; column string; raw string")).await.unwrap();
    assert_fails(server.post("t/rows", "k\n1\nsecret\n").await, InvalidRequest, "not encrypted");
    assert_eq!(server.column("SELECT count(*) FROM t").await, json!([0]));
}

#[tokio::test]
async fn an_append_that_is_decoded_again_needs_no_more_memory() {
    let server = Server::with(&["--append-memory", "3Mi"], &[]).await;
    for columns in ["v string", "v string; added int8"] {
        server.put("t", spec(columns)).await.unwrap();
        server.post("t/rows", format!("v\n{}\n", "a".repeat(1_200_000))).await.unwrap();
    }
}

#[tokio::test]
async fn a_later_date_settles_the_order_of_day_and_month() {
    let server = Server::start().await;
    server.put("t", spec("d date")).await.unwrap();
    server.post("t/rows", "d\n03/04/2024\n13/04/2024\n").await.unwrap();
    assert_fails(server.post("t/rows", "d\n04/13/2024\n13/04/2024\n").await, InvalidRows, "dateOrder mdy");
    assert_eq!(server.column("SELECT d FROM t ORDER BY d").await, json!(["2024-04-03", "2024-04-13"]));
}

#[tokio::test]
async fn a_table_with_a_damaged_open_log_can_be_listed_and_dropped() {
    let mut server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    for _ in 0..2 {
        server.post("t/rows", "v\na\n").await.unwrap();
    }
    server.kill();
    let log = server.objects(".log").remove(0);
    std::fs::write(&log, [b"X", &std::fs::read(&log).unwrap()[1..]].concat()).unwrap();
    server.crash().await;
    assert!(server.client.tables().await.unwrap()[0].status.error.as_ref().unwrap().contains("damaged"));
    server.client.drop_table("t").await.unwrap();
    assert_eq!(server.put("t", spec("v string")).await.unwrap()["status"]["rows"], 0);
}

#[tokio::test]
async fn damage_is_an_error_that_names_the_object_and_spares_other_tables() {
    for suffix in [".log", ".parquet", ".index"] {
        let mut server = Server::start().await;
        server.put("t", spec("v string")).await.unwrap();
        server.post("t/rows", "v\na\n").await.unwrap();
        if suffix != ".log" {
            server.client.optimize("t").await.unwrap();
        }
        server.crash().await;
        let object = server.objects(suffix).remove(0);
        std::fs::write(&object, vec![0; std::fs::read(&object).unwrap().len()]).unwrap();
        server.crash().await;
        assert_fails(
            server.client.query("SELECT * FROM t").await,
            DataDamaged,
            object.file_name().unwrap().to_str().unwrap(),
        );
        server.put("u", spec("v string")).await.unwrap();
        server.post("u/rows", "v\na\n").await.unwrap();
        server.client.drop_table("t").await.unwrap();
    }
}
