//! The system tables.

use eddyline_api::ErrorCode::{Forbidden, TableNotFound};
use eddyline_api::client::{Client, ClientOptions};
use serde_json::json;

use crate::server::{Server, arrays, assert_fails, spec, spec_with};

#[tokio::test]
async fn they_show_files_streams_and_queries() {
    let server = Server::start().await;
    server.put("t", spec_with("k int32", json!({"clusterBy": ["k"]}))).await.unwrap();
    server.put("t/streams/s", json!({})).await.unwrap();
    server.post("t/streams/s/rows", "k\n7\n3\n5\n").await.unwrap();
    server.change("DELETE FROM t WHERE k = 5").await;
    server.post("t/rows", "k\n1\n").await.unwrap();
    assert_fails(server.client.query("SELECT * FROM system.nope").await, TableNotFound, "files, mutations, queries");

    let files =
        "SELECT table_name, stored_rows, removed_rows, min_key, max_key, converted_at > '2020-01-01' FROM SYSTEM.Files";
    assert_eq!(server.rows(files).await, json!([["t", 3, 1, "3", "7", true]]));
    assert_eq!(server.rows("SELECT name, rows, log_rows, files FROM system.tables").await, json!([["t", 3, 1, 1]]));
    assert_eq!(server.rows("SELECT name, type, next_offset FROM system.streams").await, json!([["s", "committed", 3]]));
    let queries = "SELECT state, bytes_read > 0, error IS NULL FROM system.queries WHERE sql ~ 'DELETE|nope' OR state = 'running' ORDER BY started_at";
    let expected = json!([["finished", true, true], ["failed", false, false], ["running", false, true]]);
    assert_eq!(server.rows(queries).await, expected);
    assert_eq!(server.column("DESCRIBE system.streams").await[0], "table_name");
}

#[tokio::test]
async fn a_token_sees_its_own_tables_and_queries_and_needs_rights_to_delete() {
    let tokens = "[{name: root, token: root, rights: admin}, {name: reader, token: reader, rights: read, tables: [a]}]";
    let server = Server::with(&["--tokens", "tokens.yaml"], &[("tokens.yaml", tokens)]).await;
    let [root, reader] = ["root", "reader"].map(|token| {
        let mut options = ClientOptions::default();
        options.token = Some(token.into());
        Client::new(&server.url, options).unwrap()
    });
    for table in ["a", "b"] {
        root.put_table(table, &serde_json::from_value(spec("k int8")).unwrap()).await.unwrap();
    }
    assert_eq!(arrays(root.query("SELECT name FROM system.tables").await.unwrap()), json!([["a"], ["b"]]));
    assert_eq!(arrays(reader.query("SELECT name FROM system.tables").await.unwrap()), json!([["a"]]));
    let callers = "SELECT DISTINCT caller FROM system.queries ORDER BY 1";
    assert_eq!(arrays(reader.query(callers).await.unwrap()), json!([["reader"]]));
    assert_eq!(arrays(root.query(callers).await.unwrap()), json!([["reader"], ["root"]]));
    assert_fails(reader.query("DELETE FROM a").await, Forbidden, "needs write");
}
