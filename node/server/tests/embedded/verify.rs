//! The `verify` route and command.

use std::process::Command;

use serde_json::json;

use crate::server::{Server, spec};

#[tokio::test]
async fn rows_stored_and_removed_add_up_to_those_acknowledged() {
    let server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    for (name, kind) in [("ended", "buffered"), ("deleted", "pending"), ("waiting", "pending")] {
        server.put(&format!("t/streams/{name}"), json!({"type": kind})).await.unwrap();
        server.post(&format!("t/streams/{name}/rows"), "v\na\nb\nc\n").await.unwrap();
    }
    server.client.flush("t", "ended", 0).await.unwrap();
    server.client.optimize("t").await.unwrap();
    server.client.flush("t", "ended", 1).await.unwrap();
    server.client.finalize("t", "ended").await.unwrap();
    for name in ["ended", "deleted"] {
        server.client.delete_stream("t", name).await.unwrap();
    }
    server.post("t/rows", "v\nd\n").await.unwrap();

    let found = server.client.verify("t").await.unwrap();
    assert_eq!((found.rows_stored, found.rows_removed, found.rows_acknowledged, found.problems), (6, 4, 10, vec![]));
}

#[tokio::test]
async fn damage_that_no_query_would_notice_fails_the_command() {
    let server = Server::start().await;
    server.put("t", spec("v string")).await.unwrap();
    server.post("t/rows", "v\na\n").await.unwrap();
    server.client.optimize("t").await.unwrap();
    let verify = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_eddyline"));
        let output = command.env_clear().args(["verify", "t", "--url", &server.url]).output().unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap())
    };
    assert!(verify().0);

    let file = server.objects(".parquet").remove(0);
    let mut bytes = std::fs::read(&file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&file, bytes).unwrap();
    assert_eq!(server.column("SELECT v FROM t").await, json!(["a"]));
    let (is_intact, printed) = verify();
    assert!(!is_intact && printed.contains(".parquet is damaged: the footer"), "{printed}");
}
