//! The catalog's database, seen through a connection of the simulation's own.

use std::sync::Arc;
use std::time::Duration;

use eddyline_catalog::Catalog;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::faults::Weather;

pub struct Records {
    pub catalog: Catalog,
    connection: Mutex<SqliteConnection>,
    weather: Arc<Weather>,
    _directory: TempDir,
}

impl Records {
    pub async fn create(weather: &Arc<Weather>) -> Arc<Self> {
        let _still = weather.hold_time();
        // In memory where there is such a folder, since syncs would take most of the time.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let path = directory.path().join("catalog.db");
        let catalog = Catalog::open_sqlite(&path).await.unwrap();
        let connection = SqliteConnectOptions::new().filename(path).connect().await.unwrap().into();
        Arc::new(Self { catalog, connection, weather: weather.clone(), _directory: directory })
    }

    async fn numbers(&self, sql: &str) -> Vec<i64> {
        let _still = self.weather.hold_time();
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(&mut *self.connection.lock().await).await.unwrap()
    }

    pub async fn files(&self) -> Vec<i64> {
        self.numbers("SELECT id FROM files").await
    }

    /// The first kind of work that is left.
    pub async fn unfinished(&self) -> Option<&'static str> {
        let kinds = ["streamlets", "fragments", "leases", "outputs", "garbage"];
        let counts = kinds.map(|kind| format!("SELECT COUNT(*) FROM {kind}")).join(" UNION ALL ");
        kinds.into_iter().zip(self.numbers(&counts).await).find(|(_, count)| *count > 0).map(|(kind, _)| kind)
    }

    /// Takes the retiring of converted fragments out of the transaction that publishes their files.
    pub async fn swap_in_two_steps(self: Arc<Self>) {
        let put_off = "CREATE TRIGGER put_off BEFORE DELETE ON fragments WHEN OLD.lease_id > 0 BEGIN \
                       UPDATE fragments SET lease_id = 0 \
                       WHERE streamlet_id = OLD.streamlet_id AND first_entry = OLD.first_entry; \
                       SELECT RAISE(IGNORE); END";
        self.numbers(put_off).await;
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            self.numbers("DELETE FROM fragments WHERE lease_id = 0").await;
        }
    }
}
