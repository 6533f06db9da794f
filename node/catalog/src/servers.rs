//! Server heartbeats, and the placement of streams on servers.

use std::time::Duration;

use eddyline_api::{Error, Result};

use crate::database::{Transaction, values};
use crate::streams::stream_by_id;
use crate::{Catalog, ServerId, Stream};

/// When `place` compares the loads of servers, each stream on a server counts as this much extra traffic.
const BYTES_PER_SECOND_PER_STREAM: u64 = 1 << 20;

/// The status that a node reports periodically.
#[derive(Debug, Clone)]
pub struct Heartbeat {
    pub id: ServerId,
    pub url: String,
    /// The name of the node's cluster, or empty.
    pub cluster: String,
    /// False for compaction workers, query servers, and servers that are shutting down.
    pub takes_streams: bool,
    /// False again once the server is shutting down.
    pub is_query_server: bool,
    pub bytes_per_second: u64,
    /// 1,000 for each query that ran or waited all the time since the last heartbeat.
    pub query_millis_per_second: u64,
    /// A time on the catalog's clock that is no later than the start of the node's oldest running reader. Garbage
    /// collection keeps the objects that were retired after this time.
    pub pinned_since: u64,
}

/// A node whose heartbeat is fresh.
#[derive(Debug, Clone, PartialEq)]
pub struct Server {
    pub id: ServerId,
    pub url: String,
    pub takes_streams: bool,
    pub is_query_server: bool,
    pub bytes_per_second: u64,
    pub query_millis_per_second: u64,
    /// How many streams are placed on it.
    pub streams: u64,
}

impl Catalog {
    /// Records a heartbeat, and returns the time on the catalog's clock.
    pub async fn heartbeat(&self, heartbeat: &Heartbeat) -> Result<u64> {
        let mut transaction = self.database.write_heartbeat().await?;
        let now = transaction.now().await?;
        let Heartbeat { id, url, cluster, takes_streams, is_query_server, pinned_since, .. } = heartbeat.clone();
        let (bytes, queries) = (heartbeat.bytes_per_second, heartbeat.query_millis_per_second);
        let sql = "INSERT INTO servers VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (id) DO UPDATE \
                   SET takes_streams = $3, bytes_per_second = $4, heartbeat_at = $5, pinned_since = $6, \
                   is_query_server = $8, query_millis_per_second = $9";
        let values = values![id, url, takes_streams, bytes, now, pinned_since, cluster, is_query_server, queries];
        transaction.execute(sql, values).await?;
        transaction.commit().await.map(|()| now)
    }

    /// Among the registered nodes of other named clusters, the one that was heard last: its cluster, and how long ago.
    pub async fn other_cluster(&self, own: &str) -> Result<Option<(String, Duration)>> {
        let sql = "SELECT * FROM servers WHERE cluster NOT IN ('', $1) ORDER BY heartbeat_at DESC LIMIT 1";
        let Some(row) = self.database.rows(sql, values![own.to_owned()]).await?.pop() else { return Ok(None) };
        let silence = self.now().await?.saturating_sub(row.get("heartbeat_at")?);
        Ok(Some((row.get("cluster")?, Duration::from_millis(silence))))
    }

    /// The nodes that sent a heartbeat within `timeout`.
    pub async fn live_servers(&self, timeout: Duration) -> Result<Vec<Server>> {
        let mut transaction = self.database.read().await?;
        let servers = live_servers(&mut transaction, timeout).await?;
        transaction.commit().await.map(|()| servers)
    }

    /// Deregisters a node that is shutting down.
    pub async fn remove_server(&self, server: ServerId) -> Result<()> {
        let mut transaction = self.database.write().await?;
        transaction.execute("DELETE FROM servers WHERE id = $1", values![server]).await?;
        transaction.commit().await
    }

    /// Deregisters the nodes that sent no heartbeat for `timeout`. Garbage collection then stops keeping objects for
    /// those nodes' readers.
    pub async fn remove_silent_servers(&self, timeout: Duration) -> Result<()> {
        let mut transaction = self.database.write_heartbeat().await?;
        let cutoff = transaction.now().await?.saturating_sub(timeout.as_millis() as u64);
        transaction.execute("DELETE FROM servers WHERE heartbeat_at <= $1", values![cutoff]).await?;
        transaction.commit().await
    }

    /// Assigns the stream to a server. A server is *eligible* if it is live and takes streams. The first rule that
    /// applies decides:
    ///
    /// 1. A stream that has a streamlet stays where it is.
    /// 2. If `wanted` is eligible, the stream goes there.
    /// 3. If `wanted` is `None` and the stream's current server is eligible, the stream stays there.
    /// 4. The stream goes to the least loaded eligible server.
    ///
    /// Returns the updated stream, with its server if that server is live. `None` if the stream no longer exists.
    pub async fn place(
        &self,
        stream: &Stream,
        wanted: Option<ServerId>,
        timeout: Duration,
    ) -> Result<Option<(Stream, Option<Server>)>> {
        let Some(mut transaction) = self.database.write_table(stream.table).await? else { return Ok(None) };
        let Some(mut stream) = stream_by_id(&mut transaction, stream.id).await? else { return Ok(None) };
        let servers = live_servers(&mut transaction, timeout).await?;
        let current = servers.iter().find(|server| Some(server.id) == stream.server).cloned();
        let is_wanted = |server: &Server| wanted.is_none_or(|wanted| wanted == server.id);
        if stream.streamlet.is_some()
            || current.as_ref().is_some_and(|server| server.takes_streams && is_wanted(server))
        {
            return transaction.commit().await.map(|()| Some((stream, current)));
        }
        let load = |server: &Server| {
            (!is_wanted(server), server.streams * BYTES_PER_SECOND_PER_STREAM + server.bytes_per_second)
        };
        let chosen = servers.into_iter().filter(|server| server.takes_streams).min_by_key(load);
        let chosen = chosen.ok_or_else(|| Error::unavailable("no stream server is ready; retry"))?;
        transaction.execute("UPDATE streams SET server_id = $1 WHERE id = $2", values![chosen.id, stream.id]).await?;
        stream.server = Some(chosen.id);
        transaction.commit().await.map(|()| Some((stream, Some(chosen))))
    }
}

async fn live_servers(transaction: &mut Transaction, timeout: Duration) -> Result<Vec<Server>> {
    let cutoff = transaction.now().await?.saturating_sub(timeout.as_millis() as u64);
    let sql = "SELECT *, (SELECT COUNT(*) FROM streams WHERE server_id = servers.id) AS streams \
               FROM servers WHERE heartbeat_at > $1 ORDER BY id";
    let mut servers = Vec::new();
    for row in transaction.rows(sql, values![cutoff]).await? {
        servers.push(Server {
            id: row.get("id")?,
            url: row.get("url")?,
            takes_streams: row.get("takes_streams")?,
            is_query_server: row.get("is_query_server")?,
            bytes_per_second: row.get("bytes_per_second")?,
            query_millis_per_second: row.get("query_millis_per_second")?,
            streams: row.get("streams")?,
        });
    }
    Ok(servers)
}
