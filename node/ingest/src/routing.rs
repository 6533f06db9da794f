//! Routes a stream to its writer: an existing local writer, a newly opened one, or another server.

use std::collections::HashMap;
use std::sync::Arc;

use eddyline_api::wire::{StreamState, StreamType};
use eddyline_api::{Period, Result};
use eddyline_catalog::{Server, Stream, StreamId, Streamlet, StreamletId, Table, TableId, Verdict};
use eddyline_cluster::Role;
use parking_lot::Mutex;

use crate::StreamServer;
use crate::writer::Writer;

#[derive(Clone)]
pub enum Route {
    Here(Arc<Writer>, Arc<Stream>),
    Elsewhere(Server),
    /// The stream is no longer open and has no writer, so its position in the catalog is final.
    Ended(Stream),
    /// The table or the stream's writer changed during routing. Reload the table and retry.
    Stale,
}

/// `(table, None)` is the key of the streamlet that a table's default and committed streams share. A buffered or
/// pending stream has a streamlet of its own, with the key `(table, Some(stream))`.
type WriterKey = (TableId, Option<StreamId>);
type WriterCell = Arc<tokio::sync::Mutex<Option<Arc<Writer>>>>;

#[derive(Default)]
pub struct Writers {
    /// A cell is locked while its writer is being opened.
    cells: Mutex<HashMap<WriterKey, WriterCell>>,
    running: Mutex<HashMap<StreamletId, Arc<Writer>>>,
    routes: Mutex<HashMap<(TableId, String), Route>>,
}

impl Writers {
    /// Seals every local writer whose streamlet satisfies `matches`.
    pub async fn seal_all(&self, matches: impl Fn(&Streamlet) -> bool) {
        let writers: Vec<_> =
            self.running.lock().values().filter(|writer| matches(&writer.streamlet)).cloned().collect();
        futures::future::join_all(writers.iter().map(|writer| writer.seal())).await;
    }

    fn writes(&self, table: TableId) -> bool {
        self.running.lock().values().any(|writer| writer.streamlet.table == table && writer.is_open())
    }

    pub fn forget_stopped(&self) {
        self.running.lock().retain(|_, writer| !writer.has_stopped());
        self.routes.lock().retain(|_, route| route.is_usable());
        let is_live = |cell: &WriterCell| {
            cell.try_lock().map_or(true, |writer| writer.as_ref().is_some_and(|writer| !writer.has_stopped()))
        };
        self.cells.lock().retain(|_, cell| Arc::strong_count(cell) > 1 || is_live(cell));
    }
}

impl Route {
    fn is_usable(&self) -> bool {
        matches!(self, Self::Here(writer, _) if writer.is_open())
    }
}

impl StreamServer {
    /// Whether this server has an open writer for `table`'s spec version. If so, `table` is up to date even if it came
    /// from a cache, because a spec change is acknowledged only after the writers of older versions are sealed.
    pub fn has_open_writer(&self, table: &Table) -> bool {
        let is_current =
            |streamlet: &Streamlet| streamlet.table == table.id && streamlet.spec_version == table.spec_version;
        self.writers.running.lock().values().any(|writer| is_current(&writer.streamlet) && writer.is_open())
    }

    /// Whether a write to `stream` can go straight to an open writer on this server, without asking the catalog. `None`
    /// stands for the default stream.
    pub fn is_ready_for(&self, table: &Table, stream: Option<&str>) -> bool {
        let is_current = |writer: &Writer| writer.is_open() && writer.streamlet.spec_version == table.spec_version;
        let Some(name) = stream else {
            let is_shared = |streamlet: &Streamlet| streamlet.table == table.id && streamlet.stream.is_none();
            return self
                .writers
                .running
                .lock()
                .values()
                .any(|writer| is_shared(&writer.streamlet) && is_current(writer));
        };
        let routes = self.writers.routes.lock();
        matches!(routes.get(&(table.id, name.to_owned())), Some(Route::Here(writer, _)) if is_current(writer))
    }

    /// Returns `stream` with its checkpoint decrypted. The table's encryption key is needed only if the stream has a
    /// checkpoint.
    pub(crate) async fn with_clear_checkpoint(&self, table: &Table, mut stream: Stream) -> Result<Stream> {
        if stream.position.checkpoint.is_some()
            && let Some(key) = self.storage.keys.text_key(table).await?
        {
            key.decrypt_checkpoint(stream.id, &mut stream.position)?;
        }
        Ok(stream)
    }

    /// Returns this server's writer for the [`WriterKey`] `(table.id, stream)`, opening one if needed. Returns `None`
    /// if `table` has an outdated spec, or if the catalog refuses to open a streamlet.
    pub(crate) async fn writer(&self, table: &Table, stream: Option<StreamId>) -> Result<Option<Arc<Writer>>> {
        let cell = self.writers.cells.lock().entry((table.id, stream)).or_default().clone();
        let mut cell = cell.lock().await;
        match &*cell {
            Some(writer) if writer.streamlet.spec_version > table.spec_version => return Ok(None),
            Some(writer) if writer.is_open() && writer.streamlet.spec_version == table.spec_version => {
                return Ok(Some(writer.clone()));
            }
            Some(writer) => writer.seal().await,
            None => {}
        }
        let layout = self.storage.layout(table).await?;
        let streamlet = Streamlet {
            id: StreamletId(self.catalog.new_id().await?),
            table: table.id,
            server: self.membership.id,
            stream,
            spec_version: table.spec_version,
            sealing: false,
            entries: 0,
            closed_entries: 0,
        };
        let log = self.storage.log.writer(streamlet.id, layout);
        let alone = table.definition.spec.has_one_writer();
        // Without the journal's entry, a rebuilt catalog would not know of the log.
        if self.journal.durably(self.catalog.open_streamlet(&streamlet, alone)).await? == Verdict::Outdated {
            return Ok(None);
        }
        if alone {
            self.storage.log.begin_writer_epoch(self.catalog.new_id().await?);
        }
        let delay = table.definition.spec.commit_delay.map(Period::duration).unwrap_or_default();
        let writer =
            Writer::start(self.catalog.clone(), self.membership.clone(), streamlet, log, self.options.clone(), delay);
        self.writers.running.lock().insert(writer.streamlet.id, writer.clone());
        *cell = Some(writer.clone());
        Ok(Some(writer))
    }

    /// For a table that only one server at a time may write (`has_one_writer`), returns the other server that is
    /// writing it now. Writes must be forwarded there. `None` means that this server may write.
    ///
    /// If the other server is leaving, gone or being taken over, seals that server's streamlets of the table and
    /// returns `None`.
    pub(crate) async fn other_writer(&self, table: &Table) -> Result<Option<Server>> {
        if !table.definition.spec.has_one_writer() || self.writers.writes(table.id) {
            return Ok(None);
        }
        let is_foreign = |streamlet: &Streamlet| streamlet.table == table.id && streamlet.server != self.membership.id;
        let Some(foreign) = self.catalog.streamlets().await?.into_iter().find(is_foreign) else { return Ok(None) };
        match self.membership.find(foreign.server).await {
            Some(server) if server.takes_streams && !foreign.sealing => Ok(Some(server)),
            _ => self
                .seal_where(|streamlet| is_foreign(streamlet) && streamlet.server == foreign.server)
                .await
                .map(|()| None),
        }
    }

    pub(crate) async fn route(&self, table: &Table, name: &str) -> Result<Route> {
        let key = (table.id, name.to_owned());
        let known = self.writers.routes.lock().get(&key).cloned().filter(Route::is_usable);
        let is_new = known.is_none();
        let route = match known {
            Some(route) => route,
            None => self.find_route(table, name).await?,
        };
        if let Route::Here(writer, _) = &route {
            if writer.streamlet.spec_version < table.spec_version {
                writer.seal().await;
            }
            if writer.streamlet.spec_version != table.spec_version {
                return Ok(Route::Stale);
            }
            if is_new {
                self.writers.routes.lock().insert(key, route.clone());
            }
        }
        Ok(route)
    }

    async fn find_route(&self, table: &Table, name: &str) -> Result<Route> {
        let stream = self.catalog.stream(table.id, name).await?.ok_or_else(|| Stream::not_found(name))?;
        if stream.state != StreamState::Open {
            return Ok(Route::Ended(stream));
        }
        if let Some(writer) = self.other_writer(table).await? {
            return Ok(Route::Elsewhere(writer));
        }
        let may_write = self.membership.role != Role::QueryServer;
        let wanted = (may_write && table.definition.spec.has_one_writer()).then_some(self.membership.id);
        // `place` chooses the stream's server, and locks the table in the catalog to do so. Skip it if the stream
        // already has a streamlet on a live server.
        let (stream, owner) = match stream.streamlet.and(stream.server).and_then(|id| self.membership.live(id)) {
            Some(owner) => (stream, Some(owner)),
            None => match self.catalog.place(&stream, wanted, self.membership.timeout).await? {
                Some(placed) => placed,
                None => return Ok(Route::Stale),
            },
        };
        match (owner, stream.streamlet) {
            (Some(owner), _) if owner.id != self.membership.id => Ok(Route::Elsewhere(owner)),
            (_, Some(streamlet)) if !self.storage.log.is_written_here(streamlet) => {
                self.take_over(streamlet).await.map(|()| Route::Stale)
            }
            _ => self.attach(table, &stream).await,
        }
    }

    async fn attach(&self, table: &Table, stream: &Stream) -> Result<Route> {
        let own_streamlet = (stream.stream_type != StreamType::Committed).then_some(stream.id);
        if !self.membership.takes_streams() {
            // This server is leaving. Release the stream, so that the retry places it on another server.
            self.writers.seal_all(|streamlet| Some(streamlet.id) == stream.streamlet).await;
            return Ok(Route::Stale);
        }
        let Some(writer) = self.writer(table, own_streamlet).await? else { return Ok(Route::Stale) };
        if let Some(stream) = self.journal.durably(self.catalog.attach(stream.id, &writer.streamlet)).await? {
            if !self.membership.takes_streams() {
                // This server began to leave after the check above. `hand_over` may have missed the new writer, so seal
                // it here.
                writer.seal().await;
            }
            return Ok(Route::Here(writer, Arc::new(self.with_clear_checkpoint(table, stream).await?)));
        }
        if self.catalog.streamlet(writer.streamlet.id).await?.is_none_or(|known| known.sealing) {
            writer.seal().await;
        }
        Ok(Route::Stale)
    }
}
