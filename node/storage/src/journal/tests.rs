use std::collections::BTreeMap;
use std::path::PathBuf;

use eddyline_catalog::Catalog;
use tempfile::TempDir;

use super::*;

/// A store, and catalogs by the names of their files. The managers stand for any content.
struct Fixture(TempDir);

impl Fixture {
    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn store(&self) -> Store {
        Store::directory(&self.path("store")).unwrap()
    }

    async fn catalog(&self, name: &str) -> Catalog {
        Catalog::open_sqlite(&self.path(name)).await.unwrap()
    }

    async fn open(&self, name: &str) -> Result<Journal> {
        Journal::open(self.store(), self.catalog(name).await).await
    }

    /// Makes a catalog with the value "former", copies it to `old.db`, and opens it again.
    async fn with_old_copy() -> (Self, Journal) {
        let fixture = Self(TempDir::new().unwrap());
        let journal = fixture.open("own.db").await.unwrap();
        set(&journal, "former").await.unwrap();
        journal.catalog.close().await;
        std::fs::copy(fixture.path("own.db"), fixture.path("old.db")).unwrap();
        let journal = fixture.open("own.db").await.unwrap();
        (fixture, journal)
    }

    async fn recovered(&self) -> Result<String> {
        let catalog = self.catalog("new.db").await;
        Journal::recover(self.store(), &catalog).await?;
        value(&catalog).await
    }

    fn objects(&self) -> Vec<PathBuf> {
        let objects = std::fs::read_dir(self.path("store/journal")).unwrap();
        let mut objects = Vec::from_iter(objects.map(|object| object.unwrap().path()));
        objects.sort();
        objects
    }
}

async fn set(journal: &Journal, value: &str) -> Result<()> {
    journal.durably(journal.catalog.set_managers(&BTreeMap::from([("t".to_owned(), value.to_owned())]))).await
}

async fn value(catalog: &Catalog) -> Result<String> {
    catalog.managers().await.map(|managers| managers["t"].clone())
}

#[tokio::test]
async fn a_store_takes_only_its_own_catalog() {
    let (fixture, journal) = Fixture::with_old_copy().await;
    let refusal = fixture.open("foreign.db").await.err().unwrap();
    assert!(refusal.message.contains("another catalog"), "{refusal}");
    let refusal = Journal::open(Store::directory(&fixture.path("empty")).unwrap(), journal.catalog).await;
    assert!(refusal.err().unwrap().message.contains("is empty"));
}

#[tokio::test]
async fn an_old_catalog_is_mended_and_its_rival_acknowledges_nothing_more() {
    let (fixture, journal) = Fixture::with_old_copy().await;
    set(&journal, "new").await.unwrap();
    let unjournaled_id = journal.catalog.new_id().await.unwrap();

    let mended = fixture.open("old.db").await.unwrap();
    assert_eq!(value(&mended.catalog).await.unwrap(), "new");
    assert!(mended.catalog.new_id().await.unwrap() > unjournaled_id);
    assert!(set(&journal, "fenced").await.unwrap_err().is_retryable());
    assert!(value(&journal.catalog).await.unwrap_err().is_retryable());
}

#[tokio::test]
async fn a_number_that_a_checkpoint_freed_does_not_let_an_old_catalog_in() {
    let (fixture, journal) = Fixture::with_old_copy().await;
    let stale = Journal::new(fixture.store(), fixture.catalog("old.db").await);
    for value in ["a", "b"] {
        set(&journal, value).await.unwrap();
    }
    journal.tidy(Duration::ZERO).await.unwrap();
    assert!(set(&stale, "stale").await.unwrap_err().is_retryable());
    assert_eq!(fixture.recovered().await.unwrap(), "b");
}

#[tokio::test]
async fn a_checkpoint_erases_what_the_catalog_no_longer_has() {
    let (fixture, journal) = Fixture::with_old_copy().await;
    set(&journal, "new").await.unwrap();
    journal.tidy(Duration::ZERO).await.unwrap();
    let stored = Vec::from_iter(fixture.objects().iter().map(|path| std::fs::read(path).unwrap()));
    assert!(stored.len() == 2 && !stored.concat().windows(6).any(|bytes| bytes == b"former"));
    assert_eq!(fixture.recovered().await.unwrap(), "new");
}

#[tokio::test]
async fn a_damaged_entry_fails_a_recovery_and_is_replaced_while_the_catalog_lives() {
    let (fixture, journal) = Fixture::with_old_copy().await;
    set(&journal, "new").await.unwrap();
    std::fs::write(&fixture.objects()[1], "damage").unwrap();
    assert_eq!(fixture.recovered().await.unwrap_err().code, ErrorCode::DataDamaged);

    // The failed recovery has fenced the live catalog, which lacks nothing.
    journal.reconcile().await.unwrap();
    journal.tidy(Duration::ZERO).await.unwrap();
    assert_eq!(fixture.recovered().await.unwrap(), "new");
}
