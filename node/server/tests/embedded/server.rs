//! The test harness: starts a private server process, and has helpers to talk to it.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use eddyline_api::client::{self, Client, ClientOptions};
use eddyline_api::wire::QueryReply;
use eddyline_api::{ErrorCode, Result};
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

pub struct Server {
    pub directory: TempDir,
    pub url: String,
    pub client: Client,
    http: reqwest::Client,
    flags: Vec<String>,
    process: Child,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

pub async fn wait_until<T>(what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check().await {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(120), "gave up waiting for {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// A table spec, from columns written as `name type; name type`.
pub fn spec(columns: &str) -> Value {
    let column = |column: &str| column.split_once(' ').map(|(name, kind)| json!({"name": name, "type": kind}));
    json!({"columns": columns.split("; ").map(column).collect::<Vec<_>>()})
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, code: ErrorCode, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code == code && error.message.contains(words), "{error:?}");
}

/// The settings that each switch one optimization on or off.
pub const SWITCHES: [&str; 17] = [
    "optimize_use_projections",
    "allow_experimental_json_lazy_type_hints",
    "allow_experimental_text_index_lazy_apply",
    "use_distributed_queries",
    "query_plan_optimize_lazy_materialization",
    "query_plan_optimize_lazy_final",
    "use_primary_key",
    "use_skip_indexes",
    "optimize_move_to_prewhere",
    "use_query_condition_cache",
    "use_top_k_dynamic_filtering",
    "query_plan_optimize_lazy_top_k_final",
    "use_column_cache",
    "optimize_scan_expressions",
    "optimize_aggregation_in_scan",
    "count_distinct_optimization",
    "optimize_aggregate_kernels",
];

pub fn all_off() -> String {
    SWITCHES.map(|switch| format!("{switch} = 0, ")).concat() + "group_by_two_level_threshold = 0"
}

/// `spec(columns)`, with the members of `options` added.
pub fn spec_with(columns: &str, options: Value) -> Value {
    let mut spec = spec(columns);
    options.as_object().unwrap().iter().for_each(|(key, value)| spec[key] = value.clone());
    spec
}

/// The number in the environment variable `variable`, or `usual` if it is unset. Tests read their sizes this way, so
/// that a developer can ask for a longer run.
pub fn number_from(variable: &str, usual: u64) -> u64 {
    std::env::var(variable).map_or(usual, |number| number.parse().unwrap())
}

/// Random hex text, which does not compress below half its `length`.
pub fn noise(random: &mut fastrand::Rng, length: usize) -> String {
    (0..length / 32).map(|_| format!("{:032x}", random.u128(..))).collect()
}

pub fn command(directory: &TempDir, flags: &[impl AsRef<str>]) -> Command {
    // `EDDYLINE_BINARY` lets long runs use a release build.
    let mut command =
        Command::new(std::env::var_os("EDDYLINE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_eddyline").into()));
    command.env_clear().current_dir(directory).env("EDDYLINE_LISTEN", "127.0.0.1:0");
    // Pass each variable `FOR_SERVER_X` to the server as `X`. The end-to-end suite uses this to make the server join a
    // cluster that the suite has started.
    command
        .envs(std::env::vars().filter_map(|(name, value)| Some((name.strip_prefix("FOR_SERVER_")?.to_owned(), value))));
    command.arg("serve").args(flags.iter().map(AsRef::as_ref));
    command
}

async fn spawn(directory: &TempDir, flags: &[String]) -> (Child, String) {
    let log = directory.path().join("log");
    let mut process = command(directory, flags).stderr(File::create(&log).unwrap()).spawn().unwrap();
    let url = wait_until("the server to listen", async || {
        let log = fs::read_to_string(&log).unwrap();
        assert!(process.try_wait().unwrap().is_none(), "{log}");
        log.lines().find_map(|line| Some(serde_json::from_str::<Value>(line).ok()?.get("url")?.as_str()?.to_owned()))
    });
    let url = url.await;
    (process, url)
}

impl Server {
    /// Starts a server without background compaction, so rows stay in the log until `optimize` or `convert`.
    pub async fn start() -> Self {
        Self::with(&["--role", "stream-server"], &[]).await
    }

    /// Starts a server with `flags`, after writing `files` into its working directory.
    pub async fn with(flags: &[&str], files: &[(&str, &str)]) -> Self {
        let (directory, flags) =
            (TempDir::new().unwrap(), flags.iter().map(|flag| flag.to_string()).collect::<Vec<_>>());
        files.iter().for_each(|(name, content)| fs::write(directory.path().join(name), content).unwrap());
        let (process, url) = spawn(&directory, &flags).await;
        let client = Client::new(&url, ClientOptions::default()).unwrap();
        Self { directory, url, client, http: reqwest::Client::builder().no_proxy().build().unwrap(), flags, process }
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap()
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// Kills the server with SIGKILL, and restarts it on the same directory.
    pub async fn crash(&mut self) {
        self.kill();
        (self.process, self.url) = spawn(&self.directory, &self.flags).await;
        self.client = Client::new(&self.url, ClientOptions::default()).unwrap();
    }

    /// Replaces a file atomically, as Kubernetes does.
    pub fn replace(&self, name: &str, content: &str) {
        fs::write(self.directory.path().join("new"), content).unwrap();
        fs::rename(self.directory.path().join("new"), self.directory.path().join(name)).unwrap();
    }

    /// The stored objects whose names end with `suffix`.
    pub fn objects(&self, suffix: &str) -> Vec<PathBuf> {
        let (mut pending, mut found) = (vec![self.directory.path().join("eddyline-data/store")], Vec::new());
        while let Some(path) = pending.pop() {
            match fs::read_dir(&path) {
                Ok(entries) => pending.extend(entries.map(|entry| entry.unwrap().path())),
                Err(_) => found.extend(path.to_str().unwrap().ends_with(suffix).then_some(path)),
            }
        }
        found
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    /// Sends a request to `/v1/tables/{path}`.
    pub async fn call(&self, method: Method, path: &str, body: impl ToString) -> Result<Value> {
        client::parse(client::send(self.request(method, &format!("/v1/tables/{path}")).body(body.to_string())).await?)
            .await
    }

    pub async fn put(&self, path: &str, body: impl ToString) -> Result<Value> {
        self.call(Method::PUT, path, body).await
    }

    pub async fn post(&self, path: &str, body: impl ToString) -> Result<Value> {
        self.call(Method::POST, path, body).await
    }

    /// The query's rows, each as a JSON array.
    pub async fn rows(&self, sql: &str) -> Value {
        arrays(self.client.query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}")))
    }

    /// The values of the query's first column.
    pub async fn column(&self, sql: &str) -> Value {
        self.rows(sql).await.as_array().unwrap().iter().map(|row| row[0].clone()).collect()
    }

    /// Runs a DELETE or an UPDATE, and returns how many rows it changed.
    pub async fn change(&self, sql: &str) -> u64 {
        self.column(sql).await[0].as_u64().unwrap()
    }

    /// Converts the table's logs to files, without settling or merging them. It runs a DELETE that matches no row,
    /// because every DELETE begins by converting the logs.
    pub async fn convert(&self, table: &str) {
        assert_eq!(self.change(&format!("DELETE FROM {table} WHERE false")).await, 0);
    }

    pub async fn assert_intact(&self, table: &str) {
        assert_eq!(self.client.verify(table).await.unwrap().problems, [""; 0]);
    }

    /// The sum of all metric series whose name and labels contain every one of `words`.
    pub async fn metric(&self, words: &[&str]) -> f64 {
        let text = self.request(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
        let series = text.lines().filter(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    /// Runs `sql` as it is, and again with the settings `off`. Asserts that both runs return the same rows, at least
    /// one, and that the first reads at most a tenth as many bytes as the second.
    pub async fn assert_reads_a_tenth(&self, sql: &str, off: &str) {
        let joint = if sql.contains("SETTINGS") { "," } else { " SETTINGS" };
        let on = self.client.query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
        let off = self.client.query(format!("{sql}{joint} {off}").as_str()).await.unwrap();
        assert!(!on.rows.is_empty() && on.rows == off.rows, "{sql}");
        assert!(on.stats.bytes_read * 10 <= off.stats.bytes_read, "{sql}: {:?} against {:?}", on.stats, off.stats);
    }

    pub async fn explain(&self, sql: &str) -> String {
        self.column(&format!("EXPLAIN {sql}"))
            .await
            .as_array()
            .unwrap()
            .iter()
            .map(|line| format!("{}\n", line.as_str().unwrap()))
            .collect()
    }
}

pub fn arrays(reply: QueryReply) -> Value {
    reply.rows.into_iter().map(|row| row.into_values().collect::<Value>()).collect()
}
