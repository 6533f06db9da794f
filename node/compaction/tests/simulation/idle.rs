//! What tables cost while nothing happens to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use eddyline_catalog::link::{InFlight, Link, Passage};
use eddyline_compaction::{Lane, Optimizer};

use crate::clients::body;
use crate::cluster::{Cluster, spec};
use crate::faults::Line;
use crate::node::{IDLE_AFTER, Node, Role};

const TABLES: u64 = 5;
const ROUNDS: u64 = 10;

struct Counting(Arc<Line>, AtomicU64);

impl Link for Counting {
    fn send(&self) -> Passage<'_, InFlight> {
        self.1.fetch_add(1, Relaxed);
        self.0.send()
    }

    fn receive(&self) -> Passage<'_, ()> {
        self.0.receive()
    }

    fn now(&self) -> u64 {
        self.0.now()
    }
}

async fn work_off(optimizer: &Optimizer) {
    for lane in Lane::ALL {
        while optimizer.step(lane).await.unwrap() {}
    }
    optimizer.report_due_work().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn idle_tables_cause_no_requests_until_one_changes() {
    let cluster = Cluster::without_nodes(0, None).await;
    let node = Node::join(&cluster, Role::Server, Line::new(&cluster.weather)).await.unwrap();
    node.start_upkeep(&cluster.checker);
    let link = Arc::new(Counting(node.line.clone(), AtomicU64::new(0)));
    let catalog = node.catalog.through(link.clone());
    let optimizer = Optimizer::new(catalog, node.storage.clone(), node.membership.clone(), 1, IDLE_AFTER);
    let append = async |name: &str| {
        node.streams.append(name, &body(0, 0..3, "")).await.unwrap();
        node.streams.seal_where(|_| true).await.unwrap();
    };
    for table in 0..TABLES {
        node.streams.put_table(&format!("t{table}"), spec(0)).await.unwrap();
        append(&format!("t{table}")).await;
    }
    work_off(&optimizer).await;
    work_off(&optimizer).await;

    link.1.store(0, Relaxed);
    for _ in 0..ROUNDS {
        tokio::time::sleep(Duration::from_secs(10)).await;
        work_off(&optimizer).await;
    }
    // Each lane and the report ask once whether anything has changed.
    assert_eq!(link.1.load(Relaxed), ROUNDS * (Lane::ALL.len() as u64 + 1));

    let files = async || node.catalog.snapshot("t3", None).await.unwrap().unwrap().files.len();
    append("t3").await;
    work_off(&optimizer).await;
    assert_eq!(files().await, 2);
    // Two files merge only once the table is idle, which no change in the catalog announces.
    assert_eq!(node.catalog.total_backlog().await.unwrap().0, 0);
    tokio::time::sleep(2 * IDLE_AFTER).await;
    optimizer.report_due_work().await.unwrap();
    assert!(node.catalog.total_backlog().await.unwrap().0 > 0);
    work_off(&optimizer).await;
    assert_eq!(files().await, 1);
}
