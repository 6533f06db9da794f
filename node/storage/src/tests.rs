//! Fixtures for the crate's tests, and tests of encryption keys.

use std::sync::Arc;

use eddyline_api::{ErrorCode, TableSpec};
use eddyline_catalog::{StoredColumn, Table, TableDefinition, TableId};
use serde_json::json;
use tempfile::TempDir;

use crate::ros::DiskCacheConfig;
use crate::{Keyring, Layout, Storage, Store};

pub struct Fixture {
    pub directory: TempDir,
    pub storage: Storage,
}

impl Fixture {
    pub fn on_disk() -> Self {
        let directory = TempDir::new().unwrap();
        let store = Store::directory(&directory.path().join("store")).unwrap();
        Self::new(directory, store)
    }

    pub fn in_bucket() -> Self {
        let store = Store::of_objects(Arc::new(object_store::memory::InMemory::new()), "memory://bucket");
        Self::new(TempDir::new().unwrap(), store)
    }

    fn new(directory: TempDir, store: Store) -> Self {
        std::fs::write(directory.path().join("a"), format!("{}=\n", "A".repeat(43))).unwrap();
        std::fs::write(directory.path().join("b"), format!("{}=", "Q".repeat(43))).unwrap();
        let disk = DiskCacheConfig { directory: directory.path().into(), max_bytes: 1 << 24 };
        let storage = Storage::new(store, Keyring::new(Some(directory.path().into())), 1 << 24, Some(&disk)).unwrap();
        Self { directory, storage }
    }

    /// The same store with cold caches and no writers, as another process sees it.
    pub fn reopened(&self) -> Storage {
        Storage::new(self.storage.store.clone(), self.storage.keys.clone(), 1 << 24, None).unwrap()
    }

    pub async fn table(&self, spec: serde_json::Value) -> Table {
        let (id, spec) = (TableId(1), serde_json::from_value::<TableSpec>(spec).unwrap());
        let wrapped_key = match &spec.encryption {
            Some(encryption) => Some(self.storage.keys.create(id, &encryption.key).await.unwrap()),
            None => None,
        };
        let next_column_id = spec.columns.len() as u32;
        let columns = (0..next_column_id).map(|id| StoredColumn { id, fill: None }).collect();
        let definition =
            TableDefinition { spec, columns, next_column_id, schema_version: 1, wrapped_key, encrypted_defaults: None };
        Table { id, name: "t".into(), definition, spec_version: 1, dropping: false }
    }

    pub async fn layout(&self, spec: serde_json::Value) -> Arc<Layout> {
        self.storage.layout(&self.table(spec).await).await.unwrap()
    }
}

#[tokio::test]
async fn rotation_keeps_the_data_key_and_a_wrong_key_is_named() {
    let fixture = Fixture::on_disk();
    let keys = &fixture.storage.keys;
    let mut table =
        fixture.table(json!({"columns": [{"name": "k", "type": "int8"}], "encryption": {"key": "a"}})).await;
    let data_key = keys.data_key(&table).await.unwrap().unwrap().0;
    let rewrapped = keys.rewrap(&table, "b").await.unwrap();

    table.definition.spec.encryption.as_mut().unwrap().key = "b".into();
    let wrong = keys.data_key(&table).await.err().unwrap();
    assert_eq!(wrong.code, ErrorCode::KeyUnavailable);
    assert!(wrong.message.contains("\"b\" is not the one"), "{wrong}");

    table.definition.wrapped_key = Some(rewrapped);
    assert_eq!(keys.data_key(&table).await.unwrap().unwrap().0, data_key);
}
