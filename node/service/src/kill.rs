//! Lists the queries of all servers, and kills one.

use eddyline_api::wire::KillReply;
use eddyline_api::{Error, ErrorCode, Result, Rights, check_query_id};
use eddyline_catalog::Server;
use eddyline_cluster::PeerRequest;
use futures::future::join_all;

use crate::Service;
use crate::access::Caller;
use crate::query_log::{QueryId, QueryRecord};

impl Service {
    /// Asks each live server for its queries. Pairs each server with the queries that the caller may see, or
    /// with an error if it did not answer.
    pub(crate) async fn visible_queries(&self, caller: &Caller) -> Result<Vec<(Server, Result<Vec<QueryRecord>>)>> {
        let is_visible =
            |record: &QueryRecord| caller.may_see_queries_of(record.caller.as_deref(), record.caller_tables.as_deref());
        let ask = |server: Server| async move {
            let records = match server.id == self.membership.id {
                true => Ok(self.query_log.records()),
                false => self.peers.call::<Vec<QueryRecord>>(&server, PeerRequest::Queries).await,
            };
            (server, records.map(|records| records.into_iter().filter(is_visible).collect()))
        };
        let mut servers = self.catalog.live_servers(self.membership.timeout).await?;
        servers.retain(|server| server.takes_streams || server.is_query_server || server.id == self.membership.id);
        Ok(join_all(servers.into_iter().map(ask)).await)
    }

    /// Kills the running queries whose ids were made [for `session`](QueryId::in_session), on any server. This checks
    /// no rights: the protocol must have made sure that the request comes from the session's client.
    pub async fn cancel(&self, session: u64) -> Result<()> {
        let is_wanted = |id: &String| QueryId::is_of_session(id, session);
        if self.query_log.running().into_iter().filter(is_wanted).filter(|id| self.query_log.kill(id)).count() > 0 {
            return Ok(());
        }
        let Ok(_permit) = self.cancel_permits.try_acquire() else { return Ok(()) };
        for (server, records) in self.visible_queries(&Caller::node()).await? {
            let running = records.into_iter().flatten().filter(|record| record.state == "running");
            for id in running.filter_map(|record| record.id).filter(is_wanted) {
                self.peers.call::<bool>(&server, PeerRequest::Kill(id)).await?;
            }
        }
        Ok(())
    }

    /// Cancels a query on any server. The caller may kill the queries that it may see. A killed DELETE or UPDATE fails
    /// and changes nothing, unless it has already begun to commit, in which case it succeeds.
    pub async fn kill_query(&self, caller: &Caller, id: &str) -> Result<KillReply> {
        caller.check(Rights::Read, None)?;
        check_query_id(id)?;
        let is_wanted = |record: &QueryRecord| {
            record.id.as_deref() == Some(id)
                && caller.may_see_queries_of(record.caller.as_deref(), record.caller_tables.as_deref())
        };
        // Look on this server first. That needs no list of servers from the catalog, so it works while the catalog is
        // down.
        if self.query_log.records().iter().any(is_wanted) {
            return Ok(KillReply { killed: self.query_log.kill(id) });
        }
        let mut failure = Error::new(ErrorCode::QueryNotFound, format!("system.queries has no query {id:?}"));
        for (server, records) in self.visible_queries(caller).await? {
            match records {
                Ok(records) if records.iter().any(is_wanted) => {
                    return Ok(KillReply { killed: self.peers.call(&server, PeerRequest::Kill(id.to_owned())).await? });
                }
                Ok(_) => {}
                Err(error) => failure = error.within("the query may be on a server that does not answer"),
            }
        }
        Err(failure)
    }
}
