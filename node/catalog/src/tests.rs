//! The catalog's tests. They run on SQLite and, with the `postgres-tests` feature, again on the PostgreSQL server that
//! `EDDYLINE_TEST_POSTGRES` names.

use std::collections::BTreeMap;
use std::time::Duration;

use eddyline_api::wire::{StreamSpec, StreamState, StreamType};
use eddyline_api::{ColumnSpec, ColumnType, ErrorCode, Period, TableSpec};

use crate::Verdict::{Applied, Outdated};
use crate::database::values;
use crate::*;

const HOUR: Duration = Duration::from_secs(3_600);
const SERVER: ServerId = ServerId(1_000);

macro_rules! suite {
    ($($test:ident),+ $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                let directory = tempfile::Builder::new().prefix("a b?#%41é").tempdir().unwrap();
                let path = directory.path().join("catalog.db");
                super::$test(super::Fixture::new(crate::Catalog::open_sqlite(&path).await.unwrap()).await).await;
                assert!(path.exists());
            })+
        }

        #[cfg(feature = "postgres-tests")]
        mod postgres {
            $(#[tokio::test]
            async fn $test() {
                super::$test(super::Fixture::new(super::fresh_postgres().await).await).await;
            })+
        }
    };
}

suite!(
    a_table_changes_only_from_the_version_that_was_read,
    the_digest_of_the_tables_differs_after_each_change,
    a_stream_has_one_streamlet_until_it_is_sealed,
    late_and_repeated_reports_change_nothing,
    a_takeover_freezes_the_writer,
    streams_go_to_the_least_loaded_server,
    publishing_swaps_inputs_for_the_file,
    a_revoked_lease_cannot_publish,
    pending_files_stay_hidden_until_every_stream_commits,
    a_buffered_stream_converts_only_flushed_rows,
    only_a_stream_with_a_ttl_expires,
    a_new_ttl_counts_from_now,
    a_dropped_table_keeps_its_name_until_fenced,
    a_running_reader_keeps_garbage,
    a_file_written_during_its_collection_stays_garbage,
    a_newer_catalog_is_refused,
    work_on_a_file_whose_mask_has_changed_is_refused,
    a_job_that_loses_a_row_is_not_published,
    the_mutation_lock_is_granted_in_order,
    a_read_keeps_its_files_until_it_expires,
    a_server_that_writes_alone_waits_for_the_others_seals,
);

#[cfg(feature = "postgres-tests")]
async fn fresh_postgres() -> Catalog {
    let server = std::env::var("EDDYLINE_TEST_POSTGRES").expect("EDDYLINE_TEST_POSTGRES is postgres://user@host:port");
    let name = format!("catalog_{}", uuid::Uuid::new_v4().simple());
    let admin = Database::postgres(&format!("{server}/postgres"), 3).unwrap();
    admin.rows(&format!("CREATE DATABASE {name}"), values![]).await.unwrap();
    Catalog::open_postgres(&format!("{server}/{name}"), 5).await.unwrap()
}

struct Fixture {
    catalog: Catalog,
    table: Table,
}

impl Fixture {
    async fn new(catalog: Catalog) -> Self {
        let spec = TableSpec::new(vec![ColumnSpec::new("k", ColumnType::Int64)]);
        let columns = vec![StoredColumn { id: 1, fill: None }];
        let definition = TableDefinition {
            spec,
            columns,
            next_column_id: 2,
            schema_version: 1,
            wrapped_key: None,
            encrypted_defaults: None,
        };
        assert_eq!(
            catalog.create_table(TableId(catalog.new_id().await.unwrap()), "Events", &definition).await.unwrap(),
            Applied
        );
        let fixture = Self { table: catalog.table("events").await.unwrap().unwrap(), catalog };
        fixture.beat(SERVER, Duration::ZERO).await;
        fixture
    }

    async fn beat(&self, id: ServerId, pinned_for: Duration) {
        let pinned_since = self.catalog.now().await.unwrap() - pinned_for.as_millis() as u64;
        let heartbeat = Heartbeat {
            id,
            url: format!("http://{id}"),
            cluster: String::new(),
            takes_streams: true,
            is_query_server: false,
            bytes_per_second: 0,
            query_millis_per_second: 0,
            pinned_since,
        };
        self.catalog.heartbeat(&heartbeat).await.unwrap();
    }

    async fn stream(&self, name: &str) -> Stream {
        self.catalog.stream(self.table.id, name).await.unwrap().unwrap()
    }

    async fn placed(&self, name: &str, stream_type: StreamType) -> Stream {
        self.catalog.put_stream(&self.table, name, StreamSpec { stream_type, ttl: None }).await.unwrap();
        self.catalog.place(&self.stream(name).await, None, HOUR).await.unwrap().unwrap().0
    }

    async fn unopened(&self, stream: Option<StreamId>) -> Streamlet {
        let (id, table) = (StreamletId(self.catalog.new_id().await.unwrap()), self.table.id);
        Streamlet { id, table, server: SERVER, stream, spec_version: 1, sealing: false, entries: 0, closed_entries: 0 }
    }

    async fn writing(&self, name: &str, stream_type: StreamType) -> (StreamId, Streamlet) {
        let stream = self.placed(name, stream_type).await.id;
        let streamlet = self.unopened((stream_type != StreamType::Committed).then_some(stream)).await;
        assert_eq!(self.catalog.open_streamlet(&streamlet, false).await.unwrap(), Applied);
        self.catalog.attach(stream, &streamlet).await.unwrap().unwrap();
        (stream, streamlet)
    }

    async fn table_state(&self) -> std::sync::Arc<TableState> {
        self.catalog.table_state("events", None).await.unwrap().unwrap()
    }

    async fn lease_backlog(&self, term: Duration) -> Lease {
        let fragments = self.catalog.backlog(self.table.id, false).await.unwrap().fragments;
        self.lease(Inputs::Fragments(fragments), term).await
    }

    /// Takes a lease and registers one output file.
    async fn lease(&self, inputs: Inputs, term: Duration) -> Lease {
        let mut lease = self.catalog.lease(self.table.id, inputs, SERVER, term).await.unwrap().unwrap();
        self.catalog.add_output(&mut lease).await.unwrap().unwrap();
        lease
    }

    async fn publish(&self, lease: &Lease) -> Verdict {
        let rows = lease.fragments.iter().map(Fragment::live_rows).chain(lease.files.iter().map(File::live_rows)).sum();
        let written = vec![File::new(lease.outputs[0], rows, vec![0])];
        self.catalog.publish(lease, &JobOutput { written, ..JobOutput::default() }).await.unwrap()
    }

    /// Writes and converts ten rows, and returns the resulting file.
    async fn file(&self) -> File {
        let (stream, streamlet) = self.writing("s", StreamType::Committed).await;
        self.catalog.seal(&streamlet, &progress(stream, 1, 0, false)).await.unwrap();
        assert_eq!(self.publish(&self.lease_backlog(HOUR).await).await, Applied);
        self.table_state().await.files[0].clone()
    }

    async fn remove(&self, file: &File, rows: std::ops::Range<u32>) -> Verdict {
        let lock = self.catalog.lease(self.table.id, Inputs::MutationLock, SERVER, HOUR).await.unwrap().unwrap();
        let (removed_rows, changed) = (rows.len() as u64, vec![(file.clone(), file.without(&rows.collect()))]);
        self.catalog.publish(&lock, &JobOutput { changed, removed_rows, ..JobOutput::default() }).await.unwrap()
    }

    async fn garbage(&self) -> Vec<Garbage> {
        self.catalog.remove_server(SERVER).await.unwrap();
        self.catalog.collectable(Duration::ZERO).await.unwrap().into_iter().map(|retired| retired.object).collect()
    }
}

/// A report of a log with `entries` entries. The first entry is a closed fragment of ten rows.
fn progress(stream: StreamId, entries: u64, flushed_rows: u64, finalized: bool) -> Progress {
    let fragment = ClosedFragment { entries: 0..1, rows: 10, stored_bytes: 5, decoded_bytes: 80, first_offset: 0 };
    let checkpoint = Some(format!("'\0{entries}"));
    let position = Position { next_offset: 9 + entries, flushed_rows, finalized, checkpoint };
    Progress { entries, fragments: vec![fragment], streams: BTreeMap::from([(stream, position)]) }
}

async fn a_table_changes_only_from_the_version_that_was_read(fixture: Fixture) {
    let Fixture { catalog, table } = &fixture;
    let before = fixture.table_state().await;
    assert_eq!(catalog.create_table(TableId(99), "EVENTS", &table.definition).await.unwrap(), Outdated);
    assert_eq!(catalog.update_table(table, &table.definition, None).await.unwrap(), Applied);
    assert_eq!(catalog.update_table(table, &table.definition, None).await.unwrap(), Outdated);
    assert_eq!(catalog.open_streamlet(&fixture.unopened(None).await, false).await.unwrap(), Outdated);
    assert_eq!(catalog.table_state("events", Some(before)).await.unwrap().unwrap().table.spec_version, 2);
}

async fn the_digest_of_the_tables_differs_after_each_change(fixture: Fixture) {
    let Fixture { catalog, table } = &fixture;
    let (mut digests, versions) =
        (vec![catalog.tables_digest().await.unwrap()], catalog.table_versions().await.unwrap());
    let mut assert_new = async || {
        let digest = catalog.tables_digest().await.unwrap();
        assert!(!digests.contains(&digest));
        assert_eq!(catalog.tables_digest().await.unwrap(), digest);
        digests.push(digest);
    };
    assert_eq!(catalog.update_table(table, &table.definition, None).await.unwrap(), Applied);
    assert_new().await;
    catalog.begin_drop(table, None).await.unwrap();
    assert_new().await;
    catalog.finish_drop(table.id).await.unwrap();
    assert_new().await;
    let id = TableId(catalog.new_id().await.unwrap());
    assert_eq!(catalog.create_table(id, &table.name, &table.definition).await.unwrap(), Applied);
    assert_new().await;
    assert_ne!(catalog.table_versions().await.unwrap(), versions);
}

async fn a_stream_has_one_streamlet_until_it_is_sealed(fixture: Fixture) {
    let (stream, first) = fixture.writing("s", StreamType::Committed).await;
    let second = fixture.unopened(None).await;
    assert_eq!(fixture.catalog.open_streamlet(&second, false).await.unwrap(), Applied);
    assert_eq!(fixture.catalog.attach(stream, &second).await.unwrap(), None);
    assert_eq!(fixture.catalog.delete_stream(&fixture.table, "s").await.unwrap(), Attempt::SealFirst(vec![first.id]));

    let sealed = progress(stream, 1, 0, false);
    assert_eq!(fixture.catalog.seal(&first, &sealed).await.unwrap(), Applied);
    fixture.placed("s", StreamType::Committed).await;
    assert_eq!(fixture.catalog.attach(stream, &second).await.unwrap().unwrap().position, sealed.streams[&stream]);
}

async fn late_and_repeated_reports_change_nothing(fixture: Fixture) {
    let (stream, streamlet) = fixture.writing("s", StreamType::Committed).await;
    for entries in [3, 3, 2] {
        assert_eq!(fixture.catalog.report(&streamlet, &progress(stream, entries, 0, false)).await.unwrap(), Applied);
    }
    let state = fixture.table_state().await;
    assert_eq!((state.fragments.len(), state.streamlets[0].entries), (1, 3));
    assert_eq!(fixture.stream("s").await.position.next_offset, 12);
}

async fn a_takeover_freezes_the_writer(fixture: Fixture) {
    let (stream, streamlet) = fixture.writing("s", StreamType::Committed).await;
    let progress = progress(stream, 1, 0, false);
    let frozen = fixture.catalog.begin_takeover(&streamlet).await.unwrap().unwrap();
    assert_eq!(fixture.catalog.report(&streamlet, &progress).await.unwrap(), Outdated);
    assert_eq!(fixture.catalog.seal(&streamlet, &progress).await.unwrap(), Outdated);
    assert_eq!(fixture.catalog.seal(&frozen, &progress).await.unwrap(), Applied);
    assert_eq!(fixture.catalog.seal(&frozen, &progress).await.unwrap(), Outdated);
    assert_eq!(fixture.table_state().await.fragments.len(), 1);
}

async fn streams_go_to_the_least_loaded_server(fixture: Fixture) {
    fixture.beat(ServerId(1_001), Duration::ZERO).await;
    let mut servers = Vec::new();
    for name in ["a", "b", "c", "a"] {
        servers.push(fixture.placed(name, StreamType::Committed).await.server.unwrap().0);
    }
    assert_eq!(servers, [1_000, 1_001, 1_000, 1_000]);
    fixture.catalog.remove_server(SERVER).await.unwrap();
    assert_eq!(fixture.placed("a", StreamType::Committed).await.server, Some(ServerId(1_001)));
}

async fn publishing_swaps_inputs_for_the_file(fixture: Fixture) {
    let (stream, streamlet) = fixture.writing("s", StreamType::Committed).await;
    fixture.catalog.report(&streamlet, &progress(stream, 1, 0, false)).await.unwrap();
    let lease = fixture.lease_backlog(HOUR).await;
    let rival = fixture.catalog.lease(lease.table, Inputs::Fragments(lease.fragments.clone()), SERVER, HOUR);
    assert!(rival.await.unwrap().is_none());
    assert_eq!(fixture.publish(&lease).await, Applied);
    fixture.catalog.abandon(&lease, HOUR).await.unwrap();

    let state = fixture.table_state().await;
    assert_eq!((state.fragments.len(), state.files[0].rows), (0, 10));
    assert_eq!(
        fixture.garbage().await,
        [Garbage::Entries { table: lease.table, streamlet: streamlet.id, entries: 0..1 }]
    );
}

async fn a_revoked_lease_cannot_publish(fixture: Fixture) {
    let (stream, streamlet) = fixture.writing("s", StreamType::Committed).await;
    fixture.catalog.report(&streamlet, &progress(stream, 1, 0, false)).await.unwrap();
    let stalled = fixture.lease_backlog(Duration::ZERO).await;
    fixture.catalog.revoke_stale_leases(HOUR).await.unwrap();
    let successor = fixture.lease_backlog(HOUR).await;
    fixture.catalog.revoke_stale_leases(HOUR).await.unwrap();
    assert_eq!(fixture.publish(&stalled).await, Outdated);
    assert_eq!(fixture.publish(&successor).await, Applied);
    assert!(fixture.garbage().await.contains(&Garbage::File { table: stalled.table, file: stalled.outputs[0] }));
}

async fn pending_files_stay_hidden_until_every_stream_commits(fixture: Fixture) {
    let (done, streamlet) = fixture.writing("done", StreamType::Pending).await;
    fixture.catalog.seal(&streamlet, &progress(done, 1, 0, true)).await.unwrap();
    assert_eq!(fixture.publish(&fixture.lease_backlog(HOUR).await).await, Applied);
    fixture.placed("open", StreamType::Pending).await;

    let both = fixture.catalog.commit_streams(&fixture.table, &["done".into(), "open".into()]).await;
    assert_eq!(both.unwrap_err().code, ErrorCode::InvalidStreamState);
    let before = fixture.table_state().await;
    assert!(before.files.is_empty());
    for _ in 0..2 {
        assert_eq!(fixture.catalog.commit_streams(&fixture.table, &["done".into()]).await.unwrap(), Attempt::Done(10));
    }
    fixture.catalog.delete_stream(&fixture.table, "done").await.unwrap();
    assert_eq!(fixture.catalog.table_state("events", Some(before)).await.unwrap().unwrap().files[0].rows, 10);
}

async fn a_buffered_stream_converts_only_flushed_rows(fixture: Fixture) {
    let (stream, streamlet) = fixture.writing("s", StreamType::Buffered).await;
    fixture.catalog.report(&streamlet, &progress(stream, 1, 4, false)).await.unwrap();
    let state = fixture.table_state().await;
    assert_eq!(state.visible_part(&state.fragments[0]).unwrap().offsets, Some(0..4));
    assert_eq!(fixture.publish(&fixture.lease_backlog(HOUR).await).await, Applied);
    let state = fixture.table_state().await;
    assert_eq!((state.files[0].rows, state.fragments[0].offsets.clone()), (4, Some(4..10)));
    assert!(state.visible_part(&state.fragments[0]).is_none());

    let mut last = progress(stream, 2, 7, true);
    last.fragments.push(ClosedFragment { entries: 1..2, rows: 0, stored_bytes: 5, decoded_bytes: 0, first_offset: 10 });
    assert_eq!(fixture.catalog.seal(&streamlet, &last).await.unwrap(), Applied);
    let state = fixture.table_state().await;
    let left: Vec<_> = state.fragments.iter().map(|fragment| (fragment.offsets.clone(), fragment.held_by)).collect();
    assert_eq!(left, [(Some(4..7), None)]);
}

async fn only_a_stream_with_a_ttl_expires(fixture: Fixture) {
    let (stream, streamlet) = fixture.writing("s", StreamType::Pending).await;
    fixture.catalog.seal(&streamlet, &progress(stream, 1, 0, false)).await.unwrap();
    assert_eq!(fixture.catalog.overdue_streams().await.unwrap(), []);
    let lease = fixture.lease_backlog(HOUR).await;

    let spec = StreamSpec { stream_type: StreamType::Pending, ttl: Some(Period::from_millis(0)) };
    fixture.catalog.put_stream(&fixture.table, "s", spec).await.unwrap();
    fixture.catalog.expire_stream(&fixture.catalog.overdue_streams().await.unwrap()[0]).await.unwrap();
    assert_eq!(fixture.stream("s").await.state, StreamState::Expired);
    assert_eq!(fixture.publish(&lease).await, Outdated);
    assert_eq!(fixture.table_state().await.fragments, []);
}

async fn a_new_ttl_counts_from_now(fixture: Fixture) {
    fixture.placed("s", StreamType::Pending).await;
    let mut transaction = fixture.catalog.database.write().await.unwrap();
    transaction.execute("UPDATE streams SET active_at = 0", values![]).await.unwrap();
    transaction.commit().await.unwrap();
    let spec = StreamSpec { stream_type: StreamType::Pending, ttl: Some(Period::from_millis(3_600_000)) };
    fixture.catalog.put_stream(&fixture.table, "s", spec).await.unwrap();
    assert_eq!(fixture.catalog.overdue_streams().await.unwrap(), []);
}

async fn a_dropped_table_keeps_its_name_until_fenced(fixture: Fixture) {
    let Fixture { catalog, table } = &fixture;
    let (stream, streamlet) = fixture.writing("s", StreamType::Committed).await;
    catalog.begin_drop(table, None).await.unwrap();
    assert!(catalog.table_state("events", None).await.unwrap().is_none());
    assert!(catalog.finish_drop(table.id).await.unwrap_err().is_retryable());
    assert_eq!(catalog.create_table(TableId(99), "events", &table.definition).await.unwrap(), Outdated);

    catalog.seal(&streamlet, &progress(stream, 1, 0, false)).await.unwrap();
    let lease = fixture.lease_backlog(HOUR).await;
    catalog.finish_drop(table.id).await.unwrap();
    assert_eq!(fixture.publish(&lease).await, Outdated);
    assert_eq!(catalog.create_table(TableId(99), "events", &table.definition).await.unwrap(), Applied);
    assert_eq!(fixture.garbage().await.len(), 2);
}

async fn a_running_reader_keeps_garbage(fixture: Fixture) {
    fixture.catalog.abandon(&fixture.lease(Inputs::MutationLock, HOUR).await, Duration::ZERO).await.unwrap();
    fixture.beat(SERVER, HOUR).await;
    assert_eq!(fixture.catalog.collectable(Duration::ZERO).await.unwrap(), []);
    let garbage = fixture.garbage().await;
    assert_eq!((garbage.len(), fixture.catalog.collectable(HOUR).await.unwrap().len()), (1, 0));
    fixture.catalog.collected(&fixture.catalog.collectable(Duration::ZERO).await.unwrap()).await.unwrap();
    assert_eq!(fixture.garbage().await, []);
}

async fn a_file_written_during_its_collection_stays_garbage(fixture: Fixture) {
    let (catalog, stalled) = (&fixture.catalog, fixture.lease(Inputs::MutationLock, Duration::ZERO).await);
    let file = [Garbage::File { table: stalled.table, file: stalled.outputs[0] }];
    catalog.revoke_stale_leases(HOUR).await.unwrap();
    assert_eq!(fixture.garbage().await, file);

    let collecting = catalog.collectable(Duration::ZERO).await.unwrap();
    catalog.abandon(&stalled, Duration::ZERO).await.unwrap();
    catalog.collected(&collecting).await.unwrap();
    tokio::time::sleep(Duration::from_millis(2)).await;
    assert_eq!(fixture.garbage().await, file);
    catalog.collected(&catalog.collectable(Duration::ZERO).await.unwrap()).await.unwrap();
    assert_eq!(fixture.garbage().await, []);
}

async fn a_newer_catalog_is_refused(fixture: Fixture) {
    let database = &fixture.catalog.database;
    identity::migrate(database).await.unwrap();
    let mut transaction = database.write().await.unwrap();
    transaction.execute("INSERT INTO migrations SELECT MAX(version) + 1 FROM migrations", values![]).await.unwrap();
    transaction.commit().await.unwrap();
    assert!(identity::migrate(database).await.unwrap_err().message.contains("newer Eddyline"));
}

async fn work_on_a_file_whose_mask_has_changed_is_refused(fixture: Fixture) {
    let (file, before) = (fixture.file().await, fixture.table_state().await);
    let merge = fixture.lease(Inputs::Files(vec![file.id]), HOUR).await;
    assert_eq!(fixture.remove(&file, 0..4).await, Applied);
    assert_eq!((fixture.remove(&file, 4..5).await, fixture.publish(&merge).await), (Outdated, Outdated));
    fixture.catalog.abandon(&merge, Duration::ZERO).await.unwrap();

    let after = fixture.catalog.table_state("events", Some(before)).await.unwrap().unwrap();
    assert_eq!(after.files[0].live_rows(), 6);
    assert_eq!(fixture.remove(&after.files[0], 4..10).await, Applied);
    assert!(fixture.catalog.table_state("events", Some(after)).await.unwrap().unwrap().files.is_empty());
    assert_eq!(fixture.catalog.audit(fixture.table.id).await.unwrap().unwrap().removed_rows, 10);
}

async fn a_job_that_loses_a_row_is_not_published(fixture: Fixture) {
    let file = fixture.file().await;
    let merge = fixture.lease(Inputs::Files(vec![file.id]), HOUR).await;
    let outcome = JobOutput { written: vec![File::new(merge.outputs[0], 9, vec![0])], ..JobOutput::default() };
    assert!(fixture.catalog.publish(&merge, &outcome).await.unwrap_err().message.contains("kept 9"));
    assert_eq!(*fixture.table_state().await.files, [file]);
}

async fn the_mutation_lock_is_granted_in_order(fixture: Fixture) {
    let (first, second) =
        (fixture.lease(Inputs::MutationLock, HOUR).await, fixture.lease(Inputs::MutationLock, HOUR).await);
    let lock_state = async |lease| fixture.catalog.lock_state(lease).await.unwrap();
    assert_eq!([lock_state(&first).await, lock_state(&second).await], [LockState::Held, LockState::Waiting]);
    fixture.catalog.abandon(&first, Duration::ZERO).await.unwrap();
    assert_eq!([lock_state(&first).await, lock_state(&second).await], [LockState::Revoked, LockState::Held]);
}

async fn a_read_keeps_its_files_until_it_expires(fixture: Fixture) {
    let Fixture { catalog, table } = &fixture;
    assert_eq!(fixture.remove(&fixture.file().await, 0..4).await, Applied);
    let (now, state) = (catalog.now().await.unwrap(), fixture.table_state().await);
    let read = Read::new(&state, Vec::new(), "SELECT 1".into(), 1, now);
    let (open, expired) =
        (catalog.open_read(&read, u64::MAX).await.unwrap(), catalog.open_read(&read, now).await.unwrap());
    assert_eq!(fixture.remove(&state.files[0], 4..10).await, Applied);

    let retired = Garbage::File { table: table.id, file: state.files[0].id };
    assert_eq!(catalog.read(table, &open).await.unwrap().unwrap().state.files[0].live_rows(), 6);
    assert!(catalog.read(table, &expired).await.unwrap().is_none());
    catalog.close_expired_reads().await.unwrap();
    assert!(!fixture.garbage().await.contains(&retired));
    catalog.close_read(table.id, &open).await.unwrap();
    assert!(fixture.garbage().await.contains(&retired));
}

async fn a_server_that_writes_alone_waits_for_the_others_seals(fixture: Fixture) {
    let (stream, first) = fixture.writing("s", StreamType::Committed).await;
    let rival = Streamlet { server: ServerId(1_001), ..fixture.unopened(None).await };
    assert_eq!(fixture.catalog.open_streamlet(&rival, true).await.unwrap(), Outdated);
    fixture.catalog.seal(&first, &progress(stream, 1, 0, false)).await.unwrap();
    assert_eq!(fixture.catalog.open_streamlet(&rival, true).await.unwrap(), Applied);
}
