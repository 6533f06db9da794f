//! Schema migrations, and the catalog's `identity` row: its id, the nodes' secret and the id counter.

use eddyline_api::{Error, Result};
use uuid::Uuid;

use crate::Catalog;
use crate::database::{Database, Dialect, Row, Transaction, first_row, values};

/// The schema migrations, in order. A catalog's version is the number of them that it has run. Never change a released
/// one.
const MIGRATIONS: [&str; 5] = [
    include_str!("../migrations/0001.sql"),
    include_str!("../migrations/0002.sql"),
    include_str!("../migrations/0003.sql"),
    include_str!("../migrations/0004.sql"),
    include_str!("../migrations/0005.sql"),
];
/// The first catalog version that uses SQLite's `secure_delete`. An older SQLite catalog may have deleted data in its
/// free pages, so `migrate` vacuums it.
const FIRST_WITH_SECURE_DELETE: usize = 3;

/// The first catalog version with a journal. Older nodes acknowledge changes without it, so `migrate` stops them.
const FIRST_WITH_JOURNAL: usize = 5;

#[derive(Clone)]
pub struct CatalogIdentity {
    /// A random id, generated when the catalog is created. The store's marker holds a copy.
    pub catalog_id: String,
    /// The secret with which nodes authenticate to each other. Anyone who can read the catalog is trusted as a node.
    pub node_secret: String,
    /// The highest id allocated so far. It only grows, unless the catalog is rolled back.
    pub last_id: u64,
    /// Whether a store's marker names this catalog.
    pub has_store: bool,
}

impl CatalogIdentity {
    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            catalog_id: row.get("catalog_id")?,
            node_secret: row.get("node_secret")?,
            last_id: row.get("last_id")?,
            has_store: row.get("marked_id")?,
        })
    }
}

pub(crate) async fn migrate(database: &Database) -> Result<()> {
    let (mut transaction, mut applied) = lock_version(database).await?;
    if database.dialect.is_embedded && (1..FIRST_WITH_SECURE_DELETE).contains(&applied) {
        transaction.commit().await?;
        database.maintain("VACUUM").await?;
        (transaction, applied) = lock_version(database).await?;
    }
    if applied > MIGRATIONS.len() {
        return Err(Error::invalid_request(format!(
            "the catalog has format version {applied} and this release knows {}; run a newer Eddyline",
            MIGRATIONS.len()
        )));
    }
    for (migration, version) in MIGRATIONS.iter().zip(1_u64..).skip(applied) {
        transaction.execute(&in_dialect(migration, database.dialect), values![]).await?;
        transaction.execute("INSERT INTO migrations VALUES ($1)", values![version]).await?;
    }
    let random = || Uuid::new_v4().simple().to_string();
    if (1..FIRST_WITH_JOURNAL).contains(&applied) {
        // A running node exits when the secret changes.
        transaction.execute("UPDATE identity SET node_secret = $1", values![random() + &random()]).await?;
    }
    if applied == 0 {
        transaction
            .execute("INSERT INTO identity VALUES ($1, $2, 0, 0)", values![random(), random() + &random()])
            .await?;
        transaction.execute(&format!("UPDATE journal SET trusted = {}", database.incarnation()), values![]).await?;
    }
    transaction.commit().await
}

/// Spells out the two shorthands of the migrations: `BYTES`, and lines that start with `TRACK`.
fn in_dialect(migration: &str, dialect: &Dialect) -> String {
    let line = |line: &str| match Vec::from_iter(line.split(' '))[..] {
        ["TRACK", relation, key, columns] => triggers(relation, key, columns, dialect),
        _ => line.replace("BYTES", dialect.bytes_type),
    };
    Vec::from_iter(migration.lines().map(line)).join("\n")
}

fn triggers(relation: &str, key: &str, columns: &str, dialect: &Dialect) -> String {
    let key_of = |row: &str| if key == "0" { key.to_owned() } else { format!("{row}.{key}") };
    let update = format!("UPDATE OF {columns}");
    if dialect.is_embedded {
        let trigger = |(event, row): (&str, &str)| {
            let insert = format!("INSERT INTO changes VALUES (abs(random() / 2), '{relation}', {})", key_of(row));
            format!("CREATE TRIGGER {relation}_{event:.6} AFTER {event} ON {relation} BEGIN {insert}; END;")
        };
        return [("INSERT", "NEW"), (update.as_str(), "NEW"), ("DELETE", "OLD")].map(trigger).concat();
    }
    let key = format!("CASE TG_OP WHEN 'DELETE' THEN {} ELSE {} END", key_of("OLD"), key_of("NEW"));
    format!(
        "CREATE FUNCTION track_{relation}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN \
         INSERT INTO changes VALUES (CAST(random() * 4e18 AS BIGINT), '{relation}', {key}); RETURN NULL; END $$; \
         CREATE TRIGGER track AFTER INSERT OR DELETE OR {update} ON {relation} \
         FOR EACH ROW EXECUTE FUNCTION track_{relation}();"
    )
}

/// Begins a transaction that keeps other nodes from running migrations. Also returns the catalog's version.
async fn lock_version(database: &Database) -> Result<(Transaction, usize)> {
    let mut transaction = database.write().await?;
    transaction.execute(database.dialect.lock_migrations, values![]).await?;
    transaction.execute("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)", values![]).await?;
    let version = transaction.rows("SELECT version FROM migrations", values![]).await?.len();
    Ok((transaction, version))
}

impl Catalog {
    pub async fn identity(&self) -> Result<CatalogIdentity> {
        CatalogIdentity::from_row(&first_row(
            self.database.without_gate().rows("SELECT * FROM identity", values![]).await?,
        )?)
    }

    /// Records that a store's marker names this catalog. Does nothing if the catalog no longer has this id, since an
    /// empty one that has replaced it must stay fit for a recovery.
    pub async fn set_has_store(&self, catalog_id: &str) -> Result<()> {
        let mut transaction = self.database.without_gate().write().await?;
        let sql = "UPDATE identity SET marked_id = 1 WHERE marked_id = 0 AND catalog_id = $1";
        transaction.execute(sql, values![catalog_id]).await?;
        transaction.commit().await
    }

    /// Gives a catalog that never had a store the id of a lost one. It cannot be used until
    /// it is mended from that catalog's journal.
    pub async fn take_place_of(&self, catalog_id: &str) -> Result<()> {
        let mut transaction = self.database.without_gate().write().await?;
        transaction.execute("UPDATE journal SET trusted = ''", values![]).await?;
        transaction.execute("UPDATE identity SET catalog_id = $1 WHERE marked_id = 0", values![catalog_id]).await?;
        transaction.commit().await
    }

    pub async fn new_id(&self) -> Result<u64> {
        let mut transaction = self.database.write().await?;
        let id = transaction.new_id().await?;
        transaction.commit().await?;
        Ok(id)
    }
}
