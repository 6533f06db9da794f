//! Finds a stream's writer while the catalog is down, by asking the other servers.
//!
//! An open writer accepts rows without asking the catalog, and using one during an outage is safe. Its spec is current,
//! because a change of spec is acknowledged only after all older writers are sealed. If a takeover has fenced its log,
//! the write stores nothing.

use std::sync::Arc;

use eddyline_api::{Cause, Result};
use eddyline_catalog::{Server, Table};
use eddyline_cluster::PeerRequest;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::Service;

impl Service {
    /// Returns the result of `usual`, a future that needs the catalog.
    ///
    /// If the catalog is down, this asks the other servers which of them has an open writer for `stream` (`None` is the
    /// default stream). If one has, this passes that server and its copy of the table to `instead`, and returns what
    /// `instead` returns.
    pub(crate) async fn or_ask_peers<T>(
        &self,
        (table, stream): (&str, Option<&str>),
        usual: impl Future<Output = Result<T>>,
        instead: impl Fn(Server, Arc<Table>) -> T,
    ) -> Result<T> {
        let ask = || async { self.find_writer(table, stream).await.map(|(server, table)| instead(server, table)) };
        // If the catalog is known to be down, ask the other servers first: a catalog request can take many seconds to
        // fail.
        if self.membership.is_cut_off()
            && let Some(found) = ask().await
        {
            return Ok(found);
        }
        match usual.await {
            Err(error) if error.cause == Some(Cause::Catalog) => ask().await.ok_or(error),
            outcome => outcome,
        }
    }

    async fn find_writer(&self, table: &str, stream: Option<&str>) -> Option<(Server, Arc<Table>)> {
        let ask = |server: Server| async move {
            let request = PeerRequest::FindWriter { table: table.to_owned(), stream: stream.map(str::to_owned) };
            let table = self.peers.call::<Option<Table>>(&server, request).await.ok()??;
            Some((server, table))
        };
        let mut answers: FuturesUnordered<_> = self.membership.other_stream_servers().into_iter().map(ask).collect();
        loop {
            if let Some((server, table)) = answers.next().await? {
                return Some((server, self.tables.remember(table)));
            }
        }
    }

    /// Answers another server's `find_writer`: returns the cached table if this server has an open writer for the
    /// stream.
    pub(crate) fn table_of_writer(&self, table: &str, stream: Option<&str>) -> Option<Arc<Table>> {
        self.tables.cached(table).filter(|table| self.streams.is_ready_for(table, stream))
    }
}
