//! Tests that drive a lone compactor step by step.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eddyline_api::ErrorCode;
use eddyline_catalog::link::{InFlight, Link, LinkFuture};
use eddyline_catalog::{Author, Catalog, MutationKind};
use eddyline_cluster::Membership;
use eddyline_compaction::{Compactor, JobKind, Pending};
use eddyline_memory::Budget;
use eddyline_service::Role;
use eddyline_storage::{Journal, Keyring, Storage};

use crate::cluster::{Cluster, Features};
use crate::faults::NodeLink;
use crate::node::{IDLE_AFTER, MEMORY, SERVER_TIMEOUT, TABLE, lines};

const TABLES: u64 = 5;
const ROUNDS: u64 = 10;

struct Counting(Arc<NodeLink>, AtomicU64);

impl Link for Counting {
    fn send(&self) -> LinkFuture<'_, InFlight> {
        self.1.fetch_add(1, Relaxed);
        self.0.send()
    }

    fn receive(&self) -> LinkFuture<'_, ()> {
        self.0.receive()
    }

    fn incarnation(&self) -> u64 {
        self.0.incarnation()
    }

    fn now(&self) -> u64 {
        self.0.now()
    }
}

/// Returns a compactor that is the cluster's leader, the link that counts its catalog requests, and a catalog handle
/// whose requests are not counted.
async fn compactor(cluster: &Cluster) -> (Compactor, Arc<Counting>, Catalog) {
    let line = NodeLink::new(&cluster.injector);
    let (link, catalog) =
        (Arc::new(Counting(line.clone(), AtomicU64::new(0))), cluster.records.catalog.through(line.clone()));
    let applicant =
        eddyline_cluster::Applicant { url: "compactor".into(), cluster: String::new(), role: Role::CompactionWorker };
    let membership = Membership::join(catalog.clone(), applicant, SERVER_TIMEOUT).await.unwrap();
    let journal = Arc::new(Journal::new(cluster.store(&line), catalog.clone()));
    let storage = Storage::new(cluster.store(&line), Keyring::new(None), 1 << 20, None).unwrap();
    (
        Compactor::new(catalog.through(link.clone()), journal, storage, membership, Budget::new(MEMORY), 1, IDLE_AFTER),
        link,
        catalog,
    )
}

async fn work_off(compactor: &Compactor) {
    for kind in JobKind::ALL {
        while compactor.run_round(kind).await.unwrap().pending == Pending::More {}
    }
    compactor.report_due_work().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn idle_tables_cause_no_requests_until_one_changes() {
    let cluster = Cluster::without_nodes(0, None).await;
    let (compactor, link, catalog) = compactor(&cluster).await;
    let node = cluster.join(Role::StreamServer, NodeLink::new(&cluster.injector)).await.unwrap();
    node.service.purge_table(&node.caller, TABLE).await.unwrap();
    let append = async |name: &str| {
        node.append(name, lines(0, 0..3, 0, "")).await.unwrap();
        node.service.hand_over().await.unwrap();
    };
    for table in 0..TABLES {
        node.service.put_table(&node.caller, &format!("t{table}"), &Features::default().spec(0)).await.unwrap();
        append(&format!("t{table}")).await;
    }
    work_off(&compactor).await;
    work_off(&compactor).await;

    link.1.store(0, Relaxed);
    for _ in 0..ROUNDS {
        tokio::time::sleep(Duration::from_secs(10)).await;
        work_off(&compactor).await;
    }
    // In each round, every job kind and `report_due_work` make exactly one request: `tables_digest`.
    assert_eq!(link.1.load(Relaxed), ROUNDS * (JobKind::ALL.len() as u64 + 1));

    let files = async || catalog.table_state("t3", None).await.unwrap().unwrap().files.len();
    append("t3").await;
    work_off(&compactor).await;
    assert_eq!(files().await, 2);
    // Two files merge only once the table is idle. That depends on time alone, with no change in the catalog.
    assert_eq!(catalog.total_backlog().await.unwrap().0, 0);
    tokio::time::sleep(2 * IDLE_AFTER).await;
    compactor.report_due_work().await.unwrap();
    assert!(catalog.total_backlog().await.unwrap().0 > 0);
    work_off(&compactor).await;
    assert_eq!(files().await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_mutation_that_finds_no_rows_succeeds_only_if_it_kept_its_lock() {
    let cluster = Cluster::without_nodes(0, None).await;
    let (compactor, _, catalog) = compactor(&cluster).await;
    let table = catalog.table(TABLE).await.unwrap().unwrap();
    compactor.begin_mutation(&table).await.unwrap().commit(MutationKind::Delete, Author::default()).await.unwrap();

    let mutation = compactor.begin_mutation(&table).await.unwrap();
    catalog.revoke_stale_leases(Duration::ZERO).await.unwrap();
    assert_eq!(
        mutation.commit(MutationKind::Delete, Author::default()).await.unwrap_err().code,
        ErrorCode::Unavailable
    );
}
