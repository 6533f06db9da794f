//! Model-based test: random appends, patches, deletes, updates, undos, changes of columns, merges and crashes, compared
//! with an in-memory table. Set `EDDYLINE_MODEL_SEEDS` for a longer run.

mod table;

use fastrand::Rng;
use serde_json::json;
use table::{Kind, Model};

use crate::server::{Server, number_from, spec_with};

const STEPS: u64 = 70;

struct Run {
    server: Server,
    model: Model,
    random: Rng,
    /// The present name of the model's `extra`, or `None` while that is dropped.
    extra: Option<String>,
    context: String,
}

impl Run {
    async fn start(seed: u64, kind: Kind) -> Self {
        let mut random = Rng::with_seed(seed);
        // With the role `all`, conversions, merges and garbage collection run concurrently with the steps.
        let role = if seed.is_multiple_of(2) { "all" } else { "stream-server" };
        let flags = ["--role", role, "--fragment-bytes", "2000", "--idle-after", "50ms", "--garbage-grace", "1s"];
        let server = Server::with(&flags, &[]).await;
        let mut options = json!({"clusterBy": random.choice([&["value"][..], &["id", "version"], &[]])});
        if kind != Kind::Plain {
            (options["primaryKey"], options["versionColumn"]) =
                (json!(["id"]), json!((kind == Kind::ByVersion).then_some("version")));
        }
        server.put("t", spec_with("id uint64; version uint64; value uint64; extra uint64", options)).await.unwrap();
        server.put("t/streams/s", json!({})).await.unwrap();
        Self { server, model: Model::new(kind), random, extra: Some("extra".into()), context: String::new() }
    }

    async fn append(&mut self, path: &str) {
        let rows = self.model.new_rows(&mut self.random, self.extra.as_deref());
        self.server.post(path, rows).await.unwrap();
    }

    async fn commit(&mut self, name: String) {
        self.server.put(&format!("t/streams/{name}"), json!({"type": "pending"})).await.unwrap();
        self.append(&format!("t/streams/{name}/rows")).await;
        self.server.client.finalize("t", &name).await.unwrap();
        self.server.client.commit("t", vec![name]).await.unwrap();
    }

    async fn sql(&self, statement: &str) {
        self.server.client.query(statement).await.unwrap_or_else(|error| panic!("{}: {error}", self.context));
    }

    /// Runs a DELETE, an UPDATE or a TRUNCATE on the server, and on `model`.
    async fn mutate(&mut self, model: &mut Model) {
        let modulus = self.random.u64(2..9);
        let (statement, expected) = match self.random.u8(..7) {
            0 => {
                model.truncate();
                return self.sql("TRUNCATE t").await;
            }
            1..=3 => ("DELETE FROM t", model.delete(modulus)),
            _ => ("UPDATE t SET value = value + 3", model.update(modulus)),
        };
        let changed = self.server.change(&format!("{statement} WHERE value % {modulus} = 1")).await;
        assert_eq!(changed, expected, "{}", self.context);
    }

    async fn mutations(&self) -> Vec<serde_json::Value> {
        self.server.column("SELECT id FROM system.mutations").await.as_array().unwrap().clone()
    }

    /// Makes a change that the model never hears of, appends rows, and undoes the change.
    async fn make_a_mistake(&mut self) {
        let (before, extra) = (self.mutations().await, self.extra.clone());
        match (&extra, self.random.u8(..5)) {
            (Some(name), 0) => {
                self.sql(&format!("ALTER TABLE t DROP COLUMN {name}")).await;
                self.extra = None;
            }
            _ => self.mutate(&mut self.model.clone()).await,
        }
        // A patch would build on the mistake, and an older version would be lost to it.
        let rows = self.model.newest_whole_rows(&mut self.random, self.extra.as_deref());
        self.server.post("t/rows", rows).await.unwrap();
        self.server.convert("t").await;
        for id in self.mutations().await.iter().filter(|id| !before.contains(id)) {
            self.sql(&format!("UNDO MUTATION '{}'", id.as_str().unwrap())).await;
        }
        self.extra = extra;
    }

    /// Renames or drops `extra`, or adds it again under a name that it has had.
    async fn reshape(&mut self) {
        let other = if self.extra.as_deref() == Some("extra") { "other" } else { "extra" };
        let (alteration, extra) = match &self.extra {
            None => ("ADD COLUMN extra uint64".to_owned(), Some("extra")),
            Some(name) if self.random.bool() => (format!("RENAME COLUMN {name} TO {other}"), Some(other)),
            Some(name) => (format!("DROP COLUMN {name}"), None),
        };
        self.sql(&format!("ALTER TABLE t {alteration}")).await;
        self.extra = extra.map(str::to_owned);
        if extra.is_none() {
            self.model.drop_extra();
        }
    }

    async fn crash_while_merging(&mut self) {
        let client = self.server.client.clone();
        let merging = tokio::spawn(async move { client.optimize("t").await });
        tokio::time::sleep(std::time::Duration::from_millis(self.random.u64(..60))).await;
        merging.abort();
        self.server.crash().await;
    }

    async fn step(&mut self, step: u64) {
        match self.random.u8(..26) {
            0..=5 => self.append("t/rows").await,
            6..=10 => self.append("t/streams/s/rows").await,
            11 => self.commit(format!("p{step}")).await,
            12..=15 => {
                let mut model = self.model.clone();
                self.mutate(&mut model).await;
                self.model = model;
            }
            16 | 17 => drop(self.server.client.optimize("t").await.unwrap()),
            18 => self.server.crash().await,
            19 => self.crash_while_merging().await,
            20..=22 => self.make_a_mistake().await,
            _ => self.reshape().await,
        }
        let columns = format!("id, version, value, {}", self.extra.as_deref().unwrap_or("NULL"));
        let rows = self.server.rows(&format!("SELECT {columns} FROM t ORDER BY id, version")).await;
        assert_eq!(rows, self.model.visible(|_| true), "{}", self.context);
        let filtered = format!("SELECT {columns} FROM t WHERE value < 30 ORDER BY id, version LIMIT 1000");
        assert_eq!(
            self.server.rows(&filtered).await,
            self.model.visible(|value| value.is_some_and(|it| it < 30)),
            "{}",
            self.context
        );
    }
}

async fn run_seeds(kind: Kind) {
    for seed in 0..number_from("EDDYLINE_MODEL_SEEDS", 2) {
        let mut run = Run::start(seed, kind).await;
        for step in 0..STEPS {
            run.context = format!("seed {seed}, {kind:?}, step {step}");
            run.step(step).await;
        }
        run.server.assert_intact("t").await;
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
