//! Direct SQL access to the catalog's database, for the simulation's checks and sabotages.

use std::sync::Arc;
use std::time::Duration;

use eddyline_catalog::Catalog;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, SqliteConnection};
use tempfile::TempDir;
use tokio::sync::Mutex;

use crate::faults::FaultInjector;

/// The catalog's tables, each after those that it references. `changes` comes last, since writing the others adds to it.
const TABLES: [&str; 17] = [
    "identity",
    "journal",
    "servers",
    "tables",
    "streams",
    "streamlets",
    "fragments",
    "files",
    "leases",
    "outputs",
    "garbage",
    "reads",
    "views",
    "managers",
    "mutations",
    "backups",
    "changes",
];

pub struct CatalogProbe {
    pub catalog: Catalog,
    connection: Mutex<SqliteConnection>,
    injector: Arc<FaultInjector>,
    pub directory: TempDir,
}

impl CatalogProbe {
    pub async fn create(injector: &Arc<FaultInjector>) -> Arc<Self> {
        let _still = injector.hold_time();
        // Use tmpfs if available, since fsyncs would dominate the run time.
        let directory = TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap();
        let path = directory.path().join("catalog.db");
        let catalog = Catalog::open_sqlite(&path).await.unwrap();
        let connection = SqliteConnectOptions::new().filename(path).connect().await.unwrap().into();
        let records = Arc::new(Self { catalog, connection, injector: injector.clone(), directory });
        records.numbers("CREATE TABLE lapsed (id BIGINT)").await;
        records
            .numbers("CREATE TRIGGER lapse AFTER DELETE ON servers BEGIN INSERT INTO lapsed VALUES (OLD.id); END")
            .await;
        records
    }

    async fn numbers(&self, sql: &str) -> Vec<i64> {
        let _still = self.injector.hold_time();
        sqlx::query_scalar(AssertSqlSafe(sql)).fetch_all(&mut *self.connection.lock().await).await.unwrap()
    }

    /// Makes the copy that [`Self::roll_back`] goes back to, unless the catalog is lost right now.
    pub async fn copy(&self) {
        if self.numbers("SELECT marked_id FROM identity").await == [1] {
            let copy =
                |name| format!("DROP TABLE IF EXISTS copy_{name}; CREATE TABLE copy_{name} AS SELECT * FROM {name};");
            self.numbers(&format!("BEGIN IMMEDIATE; {} COMMIT", TABLES.map(copy).concat())).await;
        }
    }

    /// Replaces the catalog with its last copy, and then runs the statements `after`.
    pub async fn roll_back(&self, after: &str) {
        let fill = |name| format!("DELETE FROM {name}; INSERT INTO {name} SELECT * FROM copy_{name};");
        self.replace(&(TABLES.map(fill).concat() + after)).await;
    }

    /// Replaces the catalog with one that has only just been migrated.
    pub async fn wipe(&self) {
        let new = "INSERT INTO identity VALUES (hex(randomblob(16)), hex(randomblob(32)), 0, 0); \
                   INSERT INTO journal VALUES (1, 0, 0, 1, 0, ''); DELETE FROM changes;";
        self.replace(new).await;
    }

    async fn replace(&self, fill: &str) {
        let empty = String::from_iter(TABLES.iter().rev().map(|name| format!("DELETE FROM {name};")));
        let sql = format!("BEGIN IMMEDIATE; {empty} {fill} COMMIT");
        self.injector.replace_catalog(async { drop(self.numbers(&sql).await) }).await;
    }

    pub async fn files(&self) -> Vec<i64> {
        self.numbers("SELECT id FROM files").await
    }

    /// The ids of all nodes that were ever removed from the catalog, and so lost their pins.
    pub async fn lapsed_servers(&self) -> Vec<i64> {
        self.numbers("SELECT id FROM lapsed").await
    }

    /// Sabotage: makes every heartbeat report that its node has no running reader.
    pub async fn ignore_pins(&self) {
        for event in ["INSERT", "UPDATE"] {
            let body = "UPDATE servers SET pinned_since = 1 << 60 WHERE id = NEW.id";
            self.numbers(&format!("CREATE TRIGGER unpin_{event} AFTER {event} ON servers BEGIN {body}; END")).await;
        }
    }

    /// The first kind of background work that is still outstanding, if any.
    pub async fn unfinished(&self) -> Option<&'static str> {
        let kinds = ["streamlets", "fragments", "leases", "outputs", "garbage", "files WHERE settled = 0"];
        let counts = kinds.map(|kind| format!("SELECT COUNT(*) FROM {kind}")).join(" UNION ALL ");
        kinds.into_iter().zip(self.numbers(&counts).await).find(|(_, count)| *count > 0).map(|(kind, _)| kind)
    }

    /// Sabotage: retires converted fragments only some time after the transaction that publishes their files.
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
