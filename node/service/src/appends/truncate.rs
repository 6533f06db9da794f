//! Applies a truncate that came among a mirror's change events.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use eddyline_api::wire::{QueryRequest, QueryStats, StreamState, StreamType};
use eddyline_api::{Error, Result};
use eddyline_catalog::Table;
use eddyline_formats::decode::Truncation;
use eddyline_query::quote_identifier;

use crate::access::Caller;
use crate::{QueryId, ResultSink, Service};

impl Service {
    /// With versions, this deletes the rows from before the truncate, which is safe to repeat. Without, it deletes all,
    /// which is safe only for a sender that then repeats all later events too. `stream` has the append's
    /// offset, and nothing is deleted if the stream is going to refuse that.
    pub(super) async fn truncate(
        self: &Arc<Self>,
        caller: &Caller,
        table: &Table,
        stream: Option<(&str, Option<u64>)>,
        truncation: Truncation,
    ) -> Result<()> {
        let (name, column) = (quote_identifier(&table.name), table.definition.spec.version_column.as_deref());
        let is_visible_at_once = match stream {
            Some((name, offset)) => match (self.streams.stream(&table.name, name).await?, offset) {
                (stream, _) if stream.state != StreamState::Open => return Ok(()),
                (stream, Some(offset)) if offset != stream.next_offset => {
                    return Err(Error::offset_conflict(offset, stream.next_offset, stream.checkpoint));
                }
                (stream, _) => stream.stream_type == StreamType::Committed,
            },
            None => true,
        };
        let sql = match column.zip(truncation.version) {
            Some((column, version)) if is_visible_at_once => {
                format!("DELETE FROM {name} WHERE {} < {version}", quote_identifier(column))
            }
            None if stream.is_none() => format!("TRUNCATE {name}"),
            _ => {
                let rule = "a truncate event needs the default stream, or a committed stream and a versionColumn";
                return Err(Error::invalid_request(rule));
            }
        };
        // Boxed, or every append would carry a statement's large future.
        let request = QueryRequest::from(sql.as_str()).into();
        let outcome = Box::pin(self.query(caller, QueryId::random(), request, Discard)).await;
        outcome.map(drop).map_err(|error| error.within("cannot apply a truncate event"))
    }
}

struct Discard;

#[async_trait]
impl ResultSink for Discard {
    fn begin(&mut self, _: &SchemaRef) -> Result<()> {
        Ok(())
    }

    async fn write(&mut self, _: RecordBatch) -> Result<()> {
        Ok(())
    }

    async fn finish(&mut self, _: &QueryStats) -> Result<()> {
        Ok(())
    }

    fn has_sent(&self) -> bool {
        false
    }
}
