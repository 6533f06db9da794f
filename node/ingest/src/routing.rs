//! Finding the writer for a stream: one here, a new one here, or another server's.

use std::collections::HashMap;
use std::sync::Arc;

use eddyline_api::wire::{StreamState, StreamType};
use eddyline_api::{Error, Result};
use eddyline_catalog::{Server, Stream, StreamId, Streamlet, StreamletId, Table, TableId};
use parking_lot::Mutex;

use crate::StreamServer;
use crate::writer::Writer;

/// How often a request starts over because a writer or the table changed under it.
pub const MAX_ATTEMPTS: usize = 8;

pub fn keeps_changing() -> Error {
    Error::unavailable("the table or the stream's writer keeps changing; retry")
}

/// The outcome of a request that writes.
#[derive(Debug)]
pub enum Routed<T> {
    Done(T),
    /// Nothing was done. Send the request to the server that writes the stream or the table.
    Elsewhere(Server),
}

#[derive(Clone)]
pub enum Route {
    Here(Arc<Writer>, Arc<Stream>),
    Elsewhere(Server),
    /// The stream takes no more changes, so the catalog's word on it is final.
    Ended(Stream),
    /// Something changed on the way; read the table again and start over.
    Stale,
}

/// A table's shared streamlet, or that of one buffered or pending stream.
type WriterKey = (TableId, Option<StreamId>);
type Slot = Arc<tokio::sync::Mutex<Option<Arc<Writer>>>>;

#[derive(Default)]
pub struct Writers {
    /// A slot is locked while its writer is being opened.
    slots: Mutex<HashMap<WriterKey, Slot>>,
    running: Mutex<HashMap<StreamletId, Arc<Writer>>>,
    routes: Mutex<HashMap<(TableId, String), Route>>,
}

impl Writers {
    /// Seals the writers that `matches` picks.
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
        let is_live = |slot: &Slot| {
            slot.try_lock().map_or(true, |writer| writer.as_ref().is_some_and(|writer| !writer.has_stopped()))
        };
        self.slots.lock().retain(|_, slot| Arc::strong_count(slot) > 1 || is_live(slot));
    }
}

impl Route {
    fn is_usable(&self) -> bool {
        matches!(self, Self::Here(writer, _) if writer.is_open())
    }
}

impl StreamServer {
    /// This server's writer under the table's present spec; `None` if `table` is not that.
    pub(crate) async fn writer(&self, table: &Table, stream: Option<StreamId>) -> Result<Option<Arc<Writer>>> {
        let slot = self.writers.slots.lock().entry((table.id, stream)).or_default().clone();
        let mut slot = slot.lock().await;
        match &*slot {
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
        if !self.catalog.open_streamlet(&streamlet, alone).await? {
            return Ok(None);
        }
        if alone {
            self.storage.log.begin_tenure(self.catalog.new_id().await?);
        }
        let writer = Writer::start(self.catalog.clone(), streamlet, log, self.options.clone());
        self.writers.running.lock().insert(writer.streamlet.id, writer.clone());
        *slot = Some(writer.clone());
        Ok(Some(writer))
    }

    /// For a table that one server writes at a time, that server if it is another. One that is leaving or gone is
    /// relieved instead.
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
        let wanted = table.definition.spec.has_one_writer().then_some(self.membership.id);
        // A stream that is being written needs no placing, which takes the table's lock.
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
            // The next attempt finds the stream free, and places it on another server.
            self.writers.seal_all(|streamlet| Some(streamlet.id) == stream.streamlet).await;
            return Ok(Route::Stale);
        }
        let Some(writer) = self.writer(table, own_streamlet).await? else { return Ok(Route::Stale) };
        if let Some(stream) = self.catalog.attach(stream.id, &writer.streamlet).await? {
            if !self.membership.takes_streams() {
                // The hand-over began meanwhile, and may have missed this writer.
                writer.seal().await;
            }
            return Ok(Route::Here(writer, Arc::new(stream)));
        }
        if self.catalog.streamlet(writer.streamlet.id).await?.is_none_or(|known| known.sealing) {
            writer.seal().await;
        }
        Ok(Route::Stale)
    }
}
