//! Model-based test: random appends, upserts, deletes, updates, merges and crashes, compared with an in-memory table.
//! Set `EDDYLINE_MODEL_SEEDS` for a longer run.

use std::collections::BTreeMap;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::server::{Server, number_from, spec_with};

const STEPS: u64 = 70;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    ByArrival,
    ByVersion,
}

#[derive(Debug, Clone, Copy)]
struct Row {
    id: u64,
    version: u64,
    /// `None` if the row was deleted.
    value: Option<u64>,
}

struct Model {
    kind: Kind,
    /// Keyed by `(id, 0)` if the table has a primary key, and by `(id, version)` otherwise.
    rows: BTreeMap<(u64, u64), Row>,
    appended: u64,
}

impl Model {
    fn new_rows(&mut self, random: &mut Rng) -> Value {
        let mut sent = Vec::new();
        for _ in 0..random.usize(1..30) {
            self.appended += 1;
            // Versions are unique, and arrive out of order.
            let version = (self.appended + random.u64(..200)) * 100_000 + self.appended;
            let value = (self.kind == Kind::Plain || random.u8(..5) > 0).then(|| random.u64(..100));
            let row = Row { id: random.u64(..60), version, value };
            let known = self.rows.entry((row.id, if self.kind == Kind::Plain { version } else { 0 })).or_insert(row);
            if self.kind == Kind::ByArrival || version > known.version {
                *known = row;
            }
            sent.push(match value {
                Some(value) => json!({"id": row.id, "version": version, "value": value}),
                None => json!({"id": row.id, "version": version, "_change_type": "delete"}),
            });
        }
        sent.into()
    }

    /// Applies `change` to the rows with `value % modulus == 1`, and returns how many there were.
    fn change(&mut self, modulus: u64, change: fn(u64) -> Option<u64>) -> u64 {
        let matching = self.rows.values_mut().filter(|row| row.value.is_some_and(|value| value % modulus == 1));
        matching.map(|row| row.value = row.value.and_then(change)).count() as u64
    }

    fn visible(&self) -> Value {
        self.rows.values().filter_map(|row| Some(json!([row.id, row.version, row.value?]))).collect()
    }
}

async fn run(seed: u64, kind: Kind) {
    let mut random = Rng::with_seed(seed);
    // With the role `all`, conversions, merges and garbage collection run concurrently with the steps.
    let role = if seed.is_multiple_of(2) { "all" } else { "stream-server" };
    let flags = ["--role", role, "--fragment-bytes", "2000", "--idle-after", "50ms", "--garbage-grace", "1s"];
    let (mut server, mut model) = (Server::with(&flags, &[]).await, Model { kind, rows: BTreeMap::new(), appended: 0 });
    let mut options = json!({"clusterBy": random.choice([&["value"][..], &["id", "version"], &[]])});
    if kind != Kind::Plain {
        (options["primaryKey"], options["versionColumn"]) =
            (json!(["id"]), json!((kind == Kind::ByVersion).then_some("version")));
    }
    server.put("t", spec_with("id uint64; version uint64; value uint64", options)).await.unwrap();
    server.put("t/streams/s", json!({})).await.unwrap();
    for step in 0..STEPS {
        let (modulus, context) = (random.u64(2..9), format!("seed {seed}, {kind:?}, step {step}"));
        match random.u8(..20) {
            0..=5 => drop(server.post("t/rows", model.new_rows(&mut random)).await.unwrap()),
            6..=10 => drop(server.post("t/streams/s/rows", model.new_rows(&mut random)).await.unwrap()),
            11 => {
                let name = format!("p{step}");
                server.put(&format!("t/streams/{name}"), json!({"type": "pending"})).await.unwrap();
                server.post(&format!("t/streams/{name}/rows"), model.new_rows(&mut random)).await.unwrap();
                server.client.finalize("t", &name).await.unwrap();
                server.client.commit("t", vec![name]).await.unwrap();
            }
            12 | 13 => {
                let deleted = server.change(&format!("DELETE FROM t WHERE value % {modulus} = 1")).await;
                assert_eq!(deleted, model.change(modulus, |_| None), "{context}");
            }
            14 | 15 => {
                let updated =
                    server.change(&format!("UPDATE t SET value = value + 3 WHERE value % {modulus} = 1")).await;
                assert_eq!(updated, model.change(modulus, |value| Some(value + 3)), "{context}");
            }
            16 | 17 => drop(server.client.optimize("t").await.unwrap()),
            18 => server.crash().await,
            _ => {
                let client = server.client.clone();
                let merging = tokio::spawn(async move { client.optimize("t").await });
                tokio::time::sleep(std::time::Duration::from_millis(random.u64(..60))).await;
                merging.abort();
                server.crash().await;
            }
        }
        assert_eq!(server.rows("SELECT * FROM t ORDER BY id, version").await, model.visible(), "{context}");
    }
    server.assert_intact("t").await;
}

async fn run_seeds(kind: Kind) {
    for seed in 0..number_from("EDDYLINE_MODEL_SEEDS", 2) {
        run(seed, kind).await;
    }
}

#[tokio::test]
async fn a_plain_table_agrees_with_the_model() {
    run_seeds(Kind::Plain).await;
}

#[tokio::test]
async fn a_table_with_a_key_agrees_with_the_model() {
    run_seeds(Kind::ByArrival).await;
}

#[tokio::test]
async fn a_table_with_versions_agrees_with_the_model() {
    run_seeds(Kind::ByVersion).await;
}
