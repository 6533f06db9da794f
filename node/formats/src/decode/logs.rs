//! The formats of log shippers: [`otlp`], and Elasticsearch's [`bulk`] API. A bad record never fails the others.

pub mod bulk;
pub mod otlp;

use std::sync::{Mutex, PoisonError};

use chrono::{DateTime, SecondsFormat, Utc};
use eddyline_api::{BadRows, Result, RowError, TableSpec};

use super::body::Gathering;
use super::{Admit, BATCH_BYTES, Body, Decoded, RowBuilder, Rows, Sink};

/// The log records of one request for one table.
pub trait Records: Send + Sync {
    fn read(&self, table: &mut Destination<'_>) -> Result<()>;
}

/// Takes the rows that [`Records`] make.
pub struct Destination<'a> {
    spec: &'a TableSpec,
    /// The time of a record that has none.
    received_at: &'a str,
    row: RowBuilder,
    gathering: Gathering<'a>,
}

impl Destination<'_> {
    fn end_row(&mut self, raw: &mut dyn FnMut() -> String) -> Result<()> {
        self.row.end_row(raw);
        if self.row.bytes() < BATCH_BYTES { Ok(()) } else { self.gathering.add(self.row.take_batch()?) }
    }
}

/// [`Records`] as the rows of an append.
pub struct Shipment<R> {
    records: R,
    received_at: String,
    max_bytes: u64,
    errors: Mutex<Vec<RowError>>,
}

impl<R> Shipment<R> {
    pub fn new(records: R, max_body_bytes: u64) -> Self {
        let max_bytes = Body::max_decoded_bytes(max_body_bytes);
        Self { records, received_at: rfc_3339(Utc::now()), max_bytes, errors: Mutex::default() }
    }

    /// What was wrong with the bad records when they were last decoded.
    pub fn take_errors(&self) -> Vec<RowError> {
        std::mem::take(&mut self.errors.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl<R: Records> Rows for Shipment<R> {
    fn decode(&self, spec: &TableSpec, _: BadRows, admit: Admit<'_>) -> Result<Decoded> {
        let mut table = Destination {
            spec,
            received_at: &self.received_at,
            row: RowBuilder::new(spec, None, BadRows::Divert, self.max_bytes),
            gathering: Gathering::new(self.max_bytes, admit),
        };
        self.records.read(&mut table)?;
        table.gathering.add(table.row.take_batch()?)?;
        let mut decoded = table.gathering.decoded;
        decoded.batches.retain(|batch| batch.num_rows() > 0);
        let errors = decoded.rejected.iter().map(|row| row.error.clone()).collect();
        *self.errors.lock().unwrap_or_else(PoisonError::into_inner) = errors;
        Ok(decoded)
    }
}

fn rfc_3339(time: DateTime<Utc>) -> String {
    time.to_rfc3339_opts(SecondsFormat::Micros, true)
}
