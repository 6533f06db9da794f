//! One job: lease, read, write, publish.

use std::sync::Arc;
use std::time::Duration;

use eddyline_api::{Error, Result};
use eddyline_catalog::{Inputs, Lease, NewFile, Table};
use eddyline_storage::Meter;
use futures::{StreamExt, TryStreamExt, stream};

use crate::Optimizer;
use crate::metrics::METRICS;

const LEASE_TERM: Duration = Duration::from_secs(600);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);
/// Damage or a missing key takes a person to fix.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(30);
const CONCURRENT_READS: usize = 4;

impl Optimizer {
    /// Does nothing if another node has leased an input meanwhile.
    pub(crate) async fn run(&self, table: &Table, inputs: Inputs) -> Result<()> {
        let _turn = self.jobs.acquire().await.map_err(Error::internal)?;
        let kind = if matches!(inputs, Inputs::Files(_)) { "merge" } else { "convert" };
        let Some(lease) = self.catalog.lease(table.id, inputs, self.membership.id, LEASE_TERM).await? else {
            return Ok(());
        };
        let timer = METRICS.job_seconds.with_label_values(&[kind]).start_timer();
        let published = async { self.catalog.publish(&lease, self.rewrite(&table.name, &lease).await?).await }.await;
        timer.observe_duration();
        let (outcome, pause) = match &published {
            Ok(true) => ("published", None),
            Ok(false) => ("revoked", Some(Duration::ZERO)),
            Err(error) => ("failed", Some(if error.is_retryable() { PAUSE_AFTER_FAULT } else { PAUSE_AFTER_ERROR })),
        };
        METRICS.jobs.with_label_values(&[kind, outcome]).inc();
        if let Some(pause) = pause {
            self.catalog.keep_abandoning(lease.table, lease.output, pause, LEASE_TERM).await;
        }
        published.map(drop)
    }

    async fn rewrite(&self, name: &str, lease: &Lease) -> Result<NewFile> {
        let _pin = self.membership.pin();
        // Read after the lease, so that it has every column that an input has.
        let table = self.catalog.table(name).await?.filter(|table| table.id == lease.table);
        let layout = self.storage.layout(&table.ok_or_else(|| Error::table_not_found(name))?).await?;
        let (log, meter) = (&self.storage.log, Arc::new(Meter::default()));
        let mut batches = Vec::new();
        for fragment in &lease.fragments {
            let blocks = log.fragment_blocks(lease.table, fragment, &meter).await?;
            let rows: Vec<_> = blocks.iter().map(|block| log.file_rows(&layout, block)).collect();
            batches.extend(stream::iter(rows).buffered(CONCURRENT_READS).try_collect::<Vec<_>>().await?);
        }
        for file in &lease.files {
            let reader = Arc::new(self.storage.files.open(&layout, file, &meter)?);
            for row_group in 0..reader.row_groups().len() {
                // Decoding takes a while, and must not hold up the threads that answer requests.
                let (reader, runtime) = (reader.clone(), tokio::runtime::Handle::current());
                batches
                    .push(tokio::task::spawn_blocking(move || runtime.block_on(reader.file_rows(row_group))).await??);
            }
        }
        let file = self.storage.files.write(layout, lease.output, batches).await?;
        let in_fragments: u64 = lease.fragments.iter().map(|fragment| fragment.live_rows()).sum();
        let expected = in_fragments + lease.files.iter().map(|file| file.rows).sum::<u64>();
        if file.rows != expected {
            return Err(Error::internal(format!("a job made {} rows of {expected}, and was not published", file.rows)));
        }
        METRICS.written_bytes.inc_by(file.stored_bytes);
        Ok(file)
    }
}
