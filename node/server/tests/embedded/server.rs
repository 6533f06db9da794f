//! A server of the test's own, and short ways to talk to it.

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

/// From columns written as `name type; name type`.
pub fn spec(columns: &str) -> Value {
    let column = |column: &str| column.split_once(' ').map(|(name, kind)| json!({"name": name, "type": kind}));
    json!({"columns": columns.split("; ").map(column).collect::<Vec<_>>()})
}

#[track_caller]
pub fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, code: ErrorCode, words: &str) {
    let error = outcome.unwrap_err();
    assert!(error.code == code && error.message.contains(words), "{error:?}");
}

pub fn command(directory: &TempDir, flags: &[impl AsRef<str>]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_eddyline"));
    command.env_clear().current_dir(directory).env("EDDYLINE_LISTEN", "127.0.0.1:0");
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
    /// Rows stay in the log until `optimize`.
    pub async fn start() -> Self {
        Self::with(&["--role", "stream-server"], &[]).await
    }

    /// `files` are written into the server's working directory first.
    pub async fn with(flags: &[&str], files: &[(&str, &str)]) -> Self {
        let (directory, flags) =
            (TempDir::new().unwrap(), flags.iter().map(|flag| flag.to_string()).collect::<Vec<_>>());
        files.iter().for_each(|(name, content)| fs::write(directory.path().join(name), content).unwrap());
        let (process, url) = spawn(&directory, &flags).await;
        let client = Client::new(&url, ClientOptions::default()).unwrap();
        Self { directory, url, client, http: reqwest::Client::builder().no_proxy().build().unwrap(), flags, process }
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// SIGKILL, then a new process on the same directory.
    pub async fn crash(&mut self) {
        self.kill();
        (self.process, self.url) = spawn(&self.directory, &self.flags).await;
        self.client = Client::new(&self.url, ClientOptions::default()).unwrap();
    }

    /// Replaces a file at once, as Kubernetes does.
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

    /// `path` is below /v1/tables.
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

    /// Each row as an array.
    pub async fn rows(&self, sql: &str) -> Value {
        arrays(self.client.query(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}")))
    }

    /// The values of the first column.
    pub async fn column(&self, sql: &str) -> Value {
        self.rows(sql).await.as_array().unwrap().iter().map(|row| row[0].clone()).collect()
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
