//! The HTTP layer: result formats, request errors, memory limits and the OpenAPI document.

use std::io::Write;

use eddyline_api::ErrorCode::{InvalidRequest, MethodNotAllowed, Overloaded, RouteNotFound, TooLarge};
use eddyline_api::client::{parse, send};
use eddyline_api::wire::Format;
use reqwest::Method;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::server::{Server, assert_fails, spec, wait_until};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test]
async fn a_result_in_any_format_appends_back_unchanged() {
    let server = Server::start().await;
    let columns =
        "k uint64; f float64; d decimal(20,9); s string; y bytes; at timestamp; j json; l list<struct<a date>>";
    let rows = json!([
        {"k": 1, "f": "NaN", "d": "-0.000000001", "s": "", "y": "AP8=", "at": "1400-01-01T00:00:00.000001Z", "j": "text", "l": [{"a": "2024-03-01"}]},
        {"k": 2, "f": 1e300, "d": null, "s": " =\"a\",\r\n\u{0}é", "y": "", "at": null, "j": {"a": [null]}, "l": []},
        {"k": u64::MAX, "f": null, "d": null, "s": null, "y": null, "at": null, "j": null, "l": null},
    ]);
    server.put("t", spec(columns)).await.unwrap();
    server.post("t/rows", &rows).await.unwrap();
    server.client.optimize("t").await.unwrap();
    for (number, format) in [Format::Ndjson, Format::Csv, Format::Arrow, Format::Parquet].into_iter().enumerate() {
        let result = server.client.query_as(&"SELECT * FROM t".into(), format).await.unwrap().bytes().await.unwrap();
        server.put(&format!("copy{number}"), spec(columns)).await.unwrap();
        for (encoding, body) in [("gzip", gzip(&result)), ("zstd", zstd::encode_all(&*result, 1).unwrap())] {
            let request = server.request(Method::POST, &format!("/v1/tables/copy{number}/rows"));
            send(request.header("content-encoding", encoding).body(body)).await.unwrap();
        }
        let copy =
            server.client.query(format!("SELECT DISTINCT * FROM copy{number} ORDER BY k").as_str()).await.unwrap();
        assert_eq!(json!(copy.rows), rows, "{format:?}");
    }
}

#[tokio::test]
async fn a_result_that_fails_midway_never_looks_complete() {
    let server = Server::start().await;
    let sql = "SELECT repeat('x', 100) AS pad, 1 / (40000 - value) AS n FROM unnest(range(50000)) AS t(value)";
    for format in [Format::Json, Format::Ndjson, Format::Csv, Format::Arrow] {
        let (mut response, mut body) = (server.client.query_as(&sql.into(), format).await.unwrap(), Vec::new());
        while let Ok(chunk) = response.chunk().await {
            body.extend(chunk.expect("the body must not end cleanly"));
        }
        let is_whole = match format {
            Format::Arrow => {
                arrow::ipc::reader::StreamReader::try_new(&*body, None).unwrap().all(|batch| batch.is_ok())
            }
            Format::Csv => body.ends_with(b"\n"),
            _ => serde_json::Deserializer::from_slice(&body).into_iter::<Value>().all(|value| value.is_ok()),
        };
        assert!(!body.is_empty() && !is_whole, "{format:?}");
    }
}

#[tokio::test]
async fn a_wrong_request_says_what_is_wrong() {
    let server = Server::with(&["--max-body-bytes", "1Mi"], &[]).await;
    server.put("t", spec("v string")).await.unwrap();
    for (method, path, body, code, cause) in [
        (Method::POST, "t/rows?offset=0", "v\na\n", InvalidRequest, "\"offset\" is unknown"),
        (Method::POST, "t/rows?header=1&header=0", "v\na\n", InvalidRequest, "twice"),
        (Method::POST, "t/streams/s/rows?offset=-1", "v\na\n", InvalidRequest, "whole number"),
        (Method::POST, &format!("t/streams/s/rows?checkpoint={}", "x".repeat(1_025)), "v\na\n", TooLarge, "1024"),
        (Method::POST, "t/rows", &"a".repeat(5 << 20), TooLarge, "1048576"),
        (Method::PUT, "u", r#"{"columns": [], "clusterby": []}"#, InvalidRequest, "clusterby"),
        (Method::PUT, "a%2Fb", "{}", InvalidRequest, "not a table name"),
        (Method::POST, "t", "", MethodNotAllowed, "openapi"),
        (Method::GET, "t/nothing", "", RouteNotFound, "openapi"),
    ] {
        assert_fails(server.call(method, path, body).await, code, cause);
    }
    let bomb = gzip(&[b'a'; 1 << 20]).repeat(100);
    assert_fails(send(server.request(Method::POST, "/v1/tables/t/rows").body(bomb)).await, TooLarge, "decompressed");
}

#[tokio::test]
async fn appends_beyond_the_memory_budget_get_429_until_it_is_free() {
    let server = Server::with(&["--append-memory", "1Mi"], &[]).await;
    server.put("t", spec("v string")).await.unwrap();
    let body = format!("v\n{}\n", "a".repeat(100_000));
    let append = async || server.request(Method::POST, "/v1/tables/t/rows").body(body.clone()).send().await.unwrap();
    let mut stalled = tokio::net::TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
    let head = "POST /v1/tables/t/rows HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000001\r\n\r\n";
    stalled.write_all(format!("{head}{}", "v".repeat(1_000_000)).as_bytes()).await.unwrap();
    let metrics = async || server.request(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    wait_until("the reservation", async || metrics().await.contains("eddyline_append_memory_bytes 100").then_some(()))
        .await;

    let refused = append().await;
    assert_eq!((refused.status().as_u16(), refused.headers().contains_key("retry-after")), (429, true));
    assert_fails(server.post("t/rows", &body).await, Overloaded, "retry");
    drop(stalled);
    wait_until("room", async || append().await.status().is_success().then_some(())).await;
    assert_eq!(server.column("SELECT count(*) FROM t").await, json!([1]));
}

#[tokio::test]
async fn the_openapi_document_describes_routes_that_exist() {
    let server = Server::start().await;
    let document: Value = parse(send(server.request(Method::GET, "/openapi.json")).await.unwrap()).await.unwrap();
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        assert!(document.pointer(reference.split('"').next().unwrap()).is_some(), "{reference:.50}");
    }
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/tables/{table}/streams/{stream}/rows"));
    for (path, methods) in paths {
        for method in methods.as_object().unwrap().keys() {
            let request = server.request(method.to_uppercase().parse().unwrap(), &path.replace(['{', '}'], ""));
            let code = send(request).await.err().map(|error| error.code);
            assert!(!matches!(code, Some(RouteNotFound | MethodNotAllowed)), "{method} {path}");
        }
    }
}
