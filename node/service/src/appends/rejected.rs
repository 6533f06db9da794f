//! Diverts an append's bad rows to the table `{name}_rejected`.

use std::sync::Arc;

use eddyline_api::{BadRows, Error, ErrorCode, Result, TableSpec};
use eddyline_catalog::Table;
use eddyline_formats::batch_bytes;
use eddyline_formats::decode::{Admit, Decoded, Rejected, RowBuilder, Rows, Sink, Value};
use eddyline_ingest::{Operation, Write};
use eddyline_storage::usage::Usage;

use super::Admitted;
use crate::Service;
use crate::metrics::METRICS;
use crate::tables::rejected_table_name;

struct RejectedRows {
    at: String,
    rows: Vec<Rejected>,
}

impl Rows for RejectedRows {
    fn decode(&self, spec: &TableSpec, bad_rows: BadRows, admit: Admit<'_>) -> Result<Decoded> {
        // No size limit: these rows come from an append whose size was already checked.
        let mut builder = RowBuilder::new(spec, None, bad_rows, u64::MAX);
        for Rejected { error, raw } in &self.rows {
            builder.field("at", Value::Text(&self.at));
            builder.field("reason", Value::Text(&error.message));
            builder.field("column", error.column.as_deref().map_or(Value::Null, Value::Text));
            builder.field("raw", Value::Text(raw));
            builder.end_row(&mut || raw.clone());
        }
        let (batch, rejected) = builder.take_batch()?;
        admit(batch_bytes(&batch))?;
        builder.error().map_or(Ok(Decoded { batches: vec![batch], rejected, truncation: None }), Err)
    }
}

impl Service {
    /// Appends `rows` to the `_rejected` table of `table`, and creates the `_rejected` table if needed. The rows'
    /// memory is charged to the reservation of the `original` append.
    pub(super) async fn store_rejected(&self, table: &Table, rows: Vec<Rejected>, original: &Admitted) -> Result<()> {
        let count = rows.len() as u64;
        let body_bytes = original.memory.lock().bytes();
        let rows = Arc::new(RejectedRows { at: chrono::Utc::now().to_rfc3339(), rows });
        let admitted = &Admitted { rows, memory: original.memory.clone(), body_bytes };
        let attempt = |target: Arc<Table>, _| async move {
            if table.definition.spec.encryption.is_some() && target.definition.spec.encryption.is_none() {
                return Err(Error::invalid_request(format!("the table {:?} is not encrypted; drop it", target.name)));
            }
            let batches = admitted.decode(&target, BadRows::Error).await?.batches;
            let operation = Operation::Append { batches, offset: None, checkpoint: None };
            self.try_write(&target, Write { stream: None, operation, pipelined: false }).await
        };
        let name = rejected_table_name(&table.name);
        match self.with_table((&name, None), attempt).await {
            Err(error) if error.code == ErrorCode::TableNotFound => {
                self.define_rejected_table(&table.name, &table.definition.spec).await?;
                self.with_table((&name, None), attempt).await?
            }
            outcome => outcome?,
        };
        METRICS.rejected_rows.inc_by(count);
        Usage::RejectedRows.add(table.id, count);
        Ok(())
    }
}
