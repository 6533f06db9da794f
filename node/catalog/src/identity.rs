//! Schema migrations, and the catalog's `identity` row: its id, the nodes' secret and the id counter.

use eddyline_api::{Error, Result};
use uuid::Uuid;

use crate::Catalog;
use crate::database::{Database, Transaction, first_row, values};

/// The schema migrations, in order. A catalog's version is the number of them that it has run. Never change a released
/// one.
const MIGRATIONS: [&str; 4] = [
    include_str!("../migrations/0001.sql"),
    include_str!("../migrations/0002.sql"),
    include_str!("../migrations/0003.sql"),
    include_str!("../migrations/0004.sql"),
];
/// The first catalog version that uses SQLite's `secure_delete`. An older SQLite catalog may have deleted data in its
/// free pages, so `migrate` vacuums it.
const FIRST_WITH_SECURE_DELETE: usize = 3;

#[derive(Clone)]
pub struct CatalogIdentity {
    /// A random id, generated when the catalog is created. The store's marker holds a copy.
    pub catalog_id: String,
    /// The secret with which nodes authenticate to each other. Anyone who can read the catalog is trusted as a node.
    pub node_secret: String,
    /// The highest id allocated so far. It only grows, unless the catalog is rolled back.
    pub last_id: u64,
    /// The value of `last_id` that the store's marker is known to hold; 0 until the marker is first written.
    pub marked_id: u64,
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
        transaction.execute(&migration.replace("BYTES", database.dialect.bytes_type), values![]).await?;
        transaction.execute("INSERT INTO migrations VALUES ($1)", values![version]).await?;
    }
    if applied == 0 {
        let random = || Uuid::new_v4().simple().to_string();
        transaction
            .execute("INSERT INTO identity VALUES ($1, $2, 0, 0)", values![random(), random() + &random()])
            .await?;
    }
    transaction.commit().await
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
        let row = first_row(self.database.rows("SELECT * FROM identity", values![]).await?)?;
        Ok(CatalogIdentity {
            catalog_id: row.get("catalog_id")?,
            node_secret: row.get("node_secret")?,
            last_id: row.get("last_id")?,
            marked_id: row.get("marked_id")?,
        })
    }

    /// Records that the store's marker holds `last_id`.
    pub async fn set_marked_id(&self, last_id: u64) -> Result<()> {
        let mut transaction = self.database.write().await?;
        transaction.execute("UPDATE identity SET marked_id = $1", values![last_id]).await?;
        transaction.commit().await
    }

    pub async fn new_id(&self) -> Result<u64> {
        let mut transaction = self.database.write().await?;
        let id = transaction.new_id().await?;
        transaction.commit().await?;
        Ok(id)
    }
}
