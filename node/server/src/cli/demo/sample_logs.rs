//! Invents the logs of a small shop, and ships them by the bulk API.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use chrono::{DateTime, TimeDelta, Timelike, Utc};
use eddyline_api::client::{Client, ClientOptions, http_client, parse, send};
use serde_json::{Value, json};

const TABLE: &str = "logs";
const ROWS_PER_REQUEST: u64 = 5_000;
const LIVE_INTERVAL: Duration = Duration::from_millis(200);
/// The level, the service and the message, in which `#` stands for a number. Later ones are rarer.
const EVENTS: [(&str, &str, &str); 12] = [
    ("info", "gateway", "GET /products/# answered 200"),
    ("info", "cart", "added item # to the cart"),
    ("debug", "search", "cache hit for query #"),
    ("info", "checkout", "order # placed"),
    ("info", "payments", "charge # authorized"),
    ("info", "gateway", "POST /sessions answered 201 for user #"),
    ("debug", "inventory", "reserved stock for order #"),
    ("warn", "search", "slow query # fell back to a full scan"),
    ("warn", "inventory", "stock of item # is running low"),
    ("warn", "payments", "retrying charge # after a timeout"),
    ("error", "checkout", "order # failed: card declined"),
    ("error", "payments", "connection reset by peer during charge #"),
];

pub struct Shipper {
    url: String,
    http: reqwest::Client,
    random: fastrand::Rng,
}

impl Shipper {
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { url: url.to_owned(), http: http_client(None, None)?.build()?, random: fastrand::Rng::with_seed(1) })
    }

    pub async fn send_past_hour(&mut self, rows: u64) -> Result<()> {
        let (now, rows) = (Utc::now(), rows.max(1));
        let time = |row: u64| now - TimeDelta::microseconds((3.6e9 * (rows - row) as f64 / rows as f64) as i64);
        for start in (0..rows).step_by(ROWS_PER_REQUEST as usize) {
            self.send((start..rows.min(start + ROWS_PER_REQUEST)).map(time)).await?;
        }
        Client::new(&self.url, ClientOptions::default())?.optimize(TABLE).await?;
        Ok(())
    }

    pub async fn send_for_ever(&mut self) -> Result<()> {
        loop {
            tokio::time::sleep(LIVE_INTERVAL).await;
            let rows = self.random.usize(1..10);
            self.send(std::iter::repeat_with(Utc::now).take(rows)).await?;
        }
    }

    async fn send(&mut self, times: impl Iterator<Item = DateTime<Utc>>) -> Result<()> {
        let mut body = Vec::new();
        for time in times {
            writeln!(body, "{{\"index\":{{}}}}\n{}", self.record(time))?;
        }
        let request = self.http.post(format!("{}/v1/elastic/{TABLE}/_bulk", self.url)).body(body);
        let reply: Value = parse(send(request).await?).await?;
        ensure!(reply["errors"] == false, "the server rejected a sample log");
        Ok(())
    }

    fn record(&mut self, time: DateTime<Utc>) -> Value {
        let random = &mut self.random;
        // Payments have an outage in three minutes of each half hour.
        let is_outage = time.minute() % 30 < 3 && random.f64() < 0.4;
        let usual = (random.f64().powi(3) * EVENTS.len() as f64) as usize;
        let (level, service, message) = EVENTS[if is_outage { [9, 11, 11][random.usize(..3)] } else { usual }];
        json!({
            "@timestamp": time.to_rfc3339(),
            "level": level,
            "service": service,
            "message": message.replace('#', &random.u32(1_000..100_000).to_string()),
            "trace_id": format!("{:032x}", random.u128(..)),
            "duration_ms": (5.0 / (random.f64() + 1e-3)).round() as u64,
            "user": {"id": random.u32(..5_000)},
            "resource": {"host.name": format!("{service}-{}", random.u8(..3)), "cloud.region": "eu-west"},
        })
    }
}
