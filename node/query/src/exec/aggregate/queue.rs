//! Lets the partitions of a scan take parts as they get free. With fixed shares, one thread that starts late or is
//! interrupted would hold up the query.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use datafusion::common::internal_err;
use datafusion::error::Result;
use futures::StreamExt;
use futures::stream::Fuse;
use parking_lot::Mutex;

use crate::exec::provider::ScanExec;
use crate::exec::scan::plain::{self, Parts};

/// The unread parts of one run of a scan.
pub struct PartQueue {
    parts: Arc<tokio::sync::Mutex<Fuse<Parts>>>,
    joined: Mutex<HashSet<usize>>,
}

impl PartQueue {
    pub fn new(scan: &ScanExec) -> Arc<Self> {
        Arc::new(Self { parts: Arc::new(scan.parts().fuse().into()), joined: Mutex::default() })
    }

    /// The parts for `partition` to read. Fails on a second run, which would find the parts taken.
    pub fn join(&self, partition: usize) -> Result<Parts> {
        match self.joined.lock().insert(partition) {
            true => Ok(plain::taken(self.parts.clone())),
            false => internal_err!("a scan was run again without being reset"),
        }
    }
}

impl fmt::Debug for PartQueue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("PartQueue")
    }
}
