//! Tokens and rights, cross-site protection, and the checks at startup.

use eddyline_api::ErrorCode::{Forbidden, Unauthenticated};
use eddyline_api::client::{Client, ClientOptions, send};
use eddyline_api::wire::Format;
use reqwest::Method;
use serde_json::json;

use crate::server::{Server, arrays, assert_fails, command, spec, wait_until};

const TOKENS: &str = "- {name: root, token: a, rights: admin}\n\
                      - {name: shipper, token: w, rights: write, tables: [Logs]}\n\
                      - {name: owner, token: o, rights: admin, tables: [logs]}\n\
                      - {name: analyst, token: r, rights: read, tables: [logs]}\n";

fn client(server: &Server, token: &str) -> Client {
    let mut options = ClientOptions::default();
    options.token = Some(token.into());
    Client::new(&server.url, options).unwrap()
}

#[tokio::test]
async fn a_token_has_its_rights_on_its_tables_in_routes_and_in_sql() {
    let server = Server::with(&["--tokens", "tokens.yaml"], &[("tokens.yaml", TOKENS)]).await;
    let [admin, writer, reader] = ["a", "w", "r"].map(|token| client(&server, token));
    let table = serde_json::from_value(spec("v string")).unwrap();
    for name in ["logs", "secrets"] {
        admin.put_table(name, &table).await.unwrap();
    }
    writer.append("logs", Format::Csv, "v\na\n".into()).await.unwrap();
    assert_eq!(arrays(reader.query("SELECT v FROM LOGS").await.unwrap()), json!([["a"]]));
    assert_eq!(arrays(reader.query("SHOW TABLES").await.unwrap()), json!([["logs"]]));
    assert_eq!(reader.tables().await.unwrap().len(), 1);

    assert_fails(server.client.tables().await, Unauthenticated, "Bearer");
    assert_fails(reader.append("logs", Format::Csv, "v\na\n".into()).await, Forbidden, "needs append");
    assert_fails(writer.append("secrets", Format::Csv, "v\na\n".into()).await, Forbidden, "secrets");
    assert_fails(writer.drop_table("logs").await, Forbidden, "needs admin");
    let diverting =
        serde_json::from_value(json!({"columns": spec("v string")["columns"], "input": {"badRows": "divert"}}))
            .unwrap();
    assert_fails(client(&server, "o").put_table("logs", &diverting).await, Forbidden, "logs_rejected");
    assert_fails(reader.settings(Some("secrets")).await, Forbidden, "secrets");
    for sql in [
        "SELECT * FROM logs WHERE v IN (SELECT v FROM secrets)",
        "WITH secrets AS (SELECT * FROM secrets) SELECT * FROM secrets",
        "EXPLAIN SELECT * FROM public.secrets",
        "DESCRIBE secrets",
    ] {
        assert_fails(reader.query(sql).await, Forbidden, "secrets");
    }
    assert_fails(
        send(server.request(Method::POST, "/internal/v1/streamlets/1/seal").bearer_auth("a")).await,
        Unauthenticated,
        "",
    );

    server.replace("tokens.yaml", TOKENS.lines().next().unwrap());
    wait_until("the token to be revoked", async || {
        reader.tables().await.err().filter(|error| error.code == Unauthenticated)
    })
    .await;
}

#[tokio::test]
async fn tokens_of_one_name_see_only_the_queries_on_tables_that_they_cover() {
    let tokens = "- {name: app, token: a, rights: read, tables: [a]}\n\
                  - {name: app, token: b, rights: read, tables: [b]}\n\
                  - {name: app, token: ab, rights: read, tables: [a, b]}\n";
    let server = Server::with(&["--tokens", "tokens.yaml"], &[("tokens.yaml", tokens)]).await;
    client(&server, "a").query("SELECT 1").await.unwrap();
    for (token, count) in [("a", 1), ("b", 0), ("ab", 1)] {
        let seen = client(&server, token).query("SELECT count(*) FROM system.queries WHERE sql = 'SELECT 1'").await;
        assert_eq!(arrays(seen.unwrap()), json!([[count]]), "{token}");
    }
}

#[tokio::test]
async fn other_sites_pages_cannot_use_a_local_server() {
    let server = Server::start().await;
    let query =
        |name, value: &str| send(server.request(Method::POST, "/v1/query").header(name, value).body("SELECT 1"));
    assert_fails(query("origin", "https://elsewhere.example").await, Forbidden, "another site");
    assert_fails(query("origin", "null").await, Forbidden, "another site");
    assert_fails(query("sec-fetch-site", "cross-site").await, Forbidden, "another site");
    assert_fails(query("host", "rebound.example:8740").await, Forbidden, "localhost");
    query("origin", &server.url).await.unwrap();
}

#[tokio::test]
async fn a_server_refuses_to_start_open_to_all_or_on_a_directory_in_use() {
    let server = Server::start().await;
    for (flags, cause) in [(&["--listen", "0.0.0.0:0"][..], "--no-auth"), (&[], "has locked it")] {
        let output = command(&server.directory, flags).output().unwrap();
        assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause), "{output:?}");
    }
}
