//! OTLP and Elasticsearch's bulk API. The end-to-end tests have the real clients.

use reqwest::Method;
use serde_json::{Value, json};

use crate::server::Server;

const OTLP: &str = "otlp/v1/logs";

async fn send(server: &Server, path: &str, media_type: &str, body: impl Into<reqwest::Body>) -> (u16, Value) {
    let reply = server
        .request(Method::POST, &format!("/v1/{path}"))
        .header("content-type", media_type)
        .body(body)
        .send()
        .await
        .unwrap();
    (reply.status().as_u16(), serde_json::from_slice(&reply.bytes().await.unwrap()).unwrap_or_default())
}

async fn objects(server: &Server, sql: &str) -> Value {
    json!(server.client.query(sql).await.unwrap().rows)
}

fn otlp_json() -> String {
    let text = |key: &str, text: &str| json!({"key": key, "value": {"stringValue": text}});
    let list =
        json!({"arrayValue": {"values": [{"intValue": "-7"}, {"doubleValue": "NaN"}, {}, {"bytesValue": "AQI="}]}});
    let records = json!([
        {
            "timeUnixNano": "1700000000123456789", "observedTimeUnixNano": 1_700_000_001_000_000_000_u64,
            "severityNumber": 18, "body": {"stringValue": "disk \"full\""}, "flags": 1, "eventName": "crash",
            "traceId": "5B8EFFF798038103D269B633813FC60C", "spanId": "0000000000000000",
            "attributes": [{"key": "list", "value": list}, {"key": "ok", "value": {"boolValue": false}}],
        },
        {"traceId": "not hex", "body": {"stringValue": "lost?"}},
        {
            "observed_time_unix_nano": "1700000002000000000", "severity_number": "SEVERITY_NUMBER_INFO",
            "body": {"kvlistValue": {"values": [text("a", "b"), text("c", "d")]}}, "later": [1],
        },
    ]);
    let scope = json!({"scope": {"name": "lib", "attributes": [text("s", "t")]}, "logRecords": records});
    json!({"resourceLogs": [{"scopeLogs": [scope], "resource": {"attributes": [text("service.name", "cart")]}}]})
        .to_string()
}

const BULK: &str = r#"{"index": {"_id": 7}}
{"@timestamp": "2026-03-01T12:00:00Z", "ts": 1.5, "msg": "one", "log": {"level": "warn"}, "service": {"name": "cart"}}
{"delete": {"_id": "7"}}
{"create": {"_index": "Other-1.x"}}
{"@timestamp": 1772366400000, "message": "two", "Message": "twin", "attributes": "text"}
{"index": {}}
{"@timestamp": "yesterday", "message": "three"}
{"update": {"_id": "7"}}
{"doc": {}}
{"index": {}}
{"message":
{"index": {"_index": "no/name"}}
{}
"#;

#[tokio::test]
async fn otlp_keeps_every_field_and_diverts_a_bad_record() {
    let server = Server::start().await;
    let (status, reply) = send(&server, OTLP, "application/json", otlp_json()).await;
    assert_eq!((status, &reply["partialSuccess"]["rejectedLogRecords"]), (200, &json!("1")), "{reply}");

    let first = json!({
        "list": [-7, "NaN", null, "AQI="], "ok": false, "otel.flags": 1, "otel.event_name": "crash",
        "otel.severity_number": 18, "otel.observed_time_unix_nano": 1_700_000_001_000_000_000_u64,
        "otel.scope.name": "lib", "otel.scope.attributes": {"s": "t"},
    });
    let expected = json!([
        {
            "ts": "2023-11-14T22:13:20.123456Z", "level": "ERROR", "service": "cart", "message": "disk \"full\"",
            "trace_id": "5b8efff798038103d269b633813fc60c", "span_id": null, "attributes": first,
            "resource": {"service.name": "cart"},
        },
        {
            "ts": "2023-11-14T22:13:22Z", "level": "INFO", "service": "cart", "message": r#"{"a":"b","c":"d"}"#,
            "trace_id": null, "span_id": null, "resource": {"service.name": "cart"},
            "attributes": {"otel.scope.name": "lib", "otel.scope.attributes": {"s": "t"}},
        },
    ]);
    assert_eq!(objects(&server, "SELECT * FROM otel_logs ORDER BY ts").await, expected);
    assert_eq!(server.column("SELECT raw LIKE '%cart%lost?%' FROM otel_logs_rejected").await, json!([true]));

    for body in [r#"{"resourceSpans": []}"#, r#"{"resourceLogs": [1]}"#, "[]"] {
        let (status, reply) = send(&server, OTLP, "application/json", body).await;
        assert!(status == 400 && reply["message"].as_str().unwrap().contains("not OTLP logs"), "{body}: {reply}");
    }
}

#[tokio::test]
async fn each_bulk_item_gets_its_own_status_and_no_field_is_dropped() {
    let server = Server::start().await;
    let (status, reply) = send(&server, "elastic/logs/_bulk?refresh=true", "application/x-ndjson", BULK).await;
    let outcomes = reply["items"].as_array().unwrap().iter().flat_map(|item| item.as_object().unwrap());
    let outcomes = Vec::from_iter(outcomes.map(|(action, it)| format!("{action} {}", it["status"]))).join(", ");
    assert_eq!((status, &reply["errors"]), (200, &json!(true)));
    assert_eq!(outcomes, "index 201, delete 400, create 201, index 400, update 400, index 400, index 400");

    let select = "SELECT ts, level, service, message, attributes FROM";
    let kept = json!({"ts": 1.5, "log": {"level": "warn"}, "service": {"name": "cart"}, "_id": "7"});
    assert_eq!(
        objects(&server, &format!("{select} logs")).await,
        json!([{"ts": "2026-03-01T12:00:00Z", "level": "warn", "service": "cart", "message": "one", "attributes": kept}])
    );
    let kept = json!({"Message": "twin", "attributes": "text"});
    assert_eq!(
        objects(&server, &format!("{select} other_1_x")).await,
        json!([{"ts": "2026-03-01T12:00:00Z", "level": null, "service": null, "message": "two", "attributes": kept}])
    );
    assert_eq!(server.column("SELECT count(*) FROM logs_rejected").await, json!([2]));
}

#[tokio::test]
async fn a_bulk_document_gets_the_time_that_its_logger_meant_and_no_key_twice() {
    let server = Server::start().await;
    let timed = [
        r#"{"ts": 1772366400.5}"#,
        r#"{"ts": 1.7723664005e9}"#,
        r#"{"time": 1772366400500}"#,
        r#"{"@timestamp": "1772366400500000"}"#,
        r#"{"@timestamp": "", "ts": 1772366400500000000}"#,
        r#"{"timestamp": "2026-03-01T13:00:00.5+01:00"}"#,
    ];
    let untimed = r#"{"@timestamp": "", "ts": 12.5, "time": "5 ms", "_id": "own", "attributes": {"a": 1}, "a": 2}"#;
    let body = timed.iter().chain([&untimed]).map(|document| format!("{{\"index\": {{\"_id\": 7}}}}\n{document}\n"));
    assert_eq!(send(&server, "elastic/t/_bulk", "application/json", body.collect::<String>()).await.1["errors"], false);

    assert_eq!(server.column("SELECT count(*) FROM t WHERE ts = '2026-03-01T12:00:00.5Z'").await, json!([timed.len()]));
    let mut kept: Value = serde_json::from_str(untimed).unwrap();
    kept["_action_id"] = "7".into();
    assert_eq!(server.column("SELECT attributes FROM t WHERE ts > now() - INTERVAL '1 hour'").await, json!([kept]));

    let (_, reply) = send(&server, "elastic/u_rejected/_bulk", "application/json", "{\"index\": {}}\n{}").await;
    assert_eq!(reply["items"][0]["index"]["status"], 400);
}

#[tokio::test]
async fn seeded_edits_cause_no_panic() {
    // A resource with one attribute, and a record with a time, a level, a nested body and a trace id.
    let protobuf =
        b"\x0a\x33\x0a\x0a\x0a\x08\x0a\x01k\x12\x03\x0a\x01v\x12\x25\x12\x23\x09\x01\x02\x03\x04\x05\x06\x07\x08\
        \x10\x09\x1a\x04INFO\x2a\x0c\x2a\x0a\x0a\x02\x18\x05\x0a\x04\x0a\x02hi\x4a\x02\xab\xcd";
    let (server, mut random) = (Server::start().await, fastrand::Rng::with_seed(1));
    assert_eq!(send(&server, OTLP, "application/x-protobuf", &protobuf[..]).await.0, 200);
    assert_eq!(server.column("SELECT message || trace_id FROM otel_logs").await, json!([r#"[5,"hi"]abcd"#]));

    for (path, media_type, whole) in [
        (OTLP, "application/x-protobuf", protobuf.to_vec()),
        (OTLP, "application/json", otlp_json().into_bytes()),
        ("elastic/logs/_bulk", "application/x-ndjson", BULK.replace("Other-1.x", "logs").into_bytes()),
    ] {
        for _ in 0..300 {
            let mut body = whole.clone();
            for _ in 0..random.u8(1..4) {
                let (at, from) = (random.usize(..body.len()), random.usize(..body.len()));
                match random.u8(..4) {
                    0 => body[at] = random.u8(..),
                    1 => body[at] ^= 1 << random.u8(..8),
                    2 => body.insert(at, body[from]),
                    _ => drop(body.remove(at)),
                }
            }
            let (status, reply) = send(&server, path, media_type, body.clone()).await;
            assert!([200, 400].contains(&status), "{status} {reply} for {}", body.escape_ascii());
        }
    }
    assert!(!server.log().contains("panicked"));
}

#[tokio::test]
async fn a_small_body_cannot_grow_past_the_limit() {
    let server = Server::with(&["--max-body-bytes", "1Mi"], &[]).await;
    let resource = json!({"attributes": [{"key": "k", "value": {"stringValue": "x".repeat(100_000)}}]});
    let many =
        json!({"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": vec![json!({}); 99_000]}]}]});
    assert_eq!(send(&server, OTLP, "application/json", many.to_string()).await.0, 413);

    let compressed = zstd::encode_all(&vec![b' '; 100 << 20][..], 1).unwrap();
    for path in [OTLP, "elastic/_bulk"] {
        assert_eq!(send(&server, path, "application/json", compressed.clone()).await.0, 413);
        assert_eq!(send(&server, path, "application/json", vec![b' '; 2 << 20]).await.0, 413);
    }
}
