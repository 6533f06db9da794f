//! Appends from log shippers, whose first write creates the table.

use std::sync::Arc;

use eddyline_api::{Error, ErrorCode, Result, Rights, RowError, TableSpec, fold_case, from_json, sqlstate};
use eddyline_formats::decode::logs::{Records, Shipment};
use eddyline_memory::Reservation;
use parking_lot::Mutex;

use super::Admitted;
use crate::Service;
use crate::access::Caller;
use crate::tables::rejected_table_name;

/// A token that is neither an admin nor limited to named tables creates none once there are this many.
const MAX_TABLES: usize = 256;

const SPEC: &str = r#"{
    "columns": [
        {"name": "ts", "type": "timestamp", "epochUnit": "ms"},
        {"name": "level", "type": "string"},
        {"name": "service", "type": "string"},
        {"name": "message", "type": "string"},
        {"name": "trace_id", "type": "string"},
        {"name": "span_id", "type": "string"},
        {"name": "attributes", "type": "json"},
        {"name": "resource", "type": "json"}
    ],
    "clusterBy": ["ts"],
    "indexes": [{"column": "message", "type": "text"}, {"column": "trace_id", "type": "bloom"}],
    "input": {"unknownFields": "keep", "keepIn": "attributes", "badRows": "divert"}
}"#;

impl Service {
    /// Reserves memory for a body that names its tables itself.
    pub fn admit_body(&self, caller: &Caller) -> Result<Reservation> {
        caller.check(Rights::Append, None)?;
        self.memory.admit_append()
    }

    /// Like [`Self::append`], but creates a missing table, and always diverts bad records. Returns what is wrong with
    /// those.
    pub async fn append_logs(
        self: &Arc<Self>,
        caller: &Caller,
        table: &str,
        records: impl Records + 'static,
        memory: Reservation,
    ) -> Result<Vec<RowError>> {
        caller.check(Rights::Append, Some(table))?;
        self.back_pressure.delay(table).await;
        let shipment = Arc::new(Shipment::new(records, self.config.max_body_bytes));
        let (admitted, diverted) = (Admitted::new(shipment.clone(), memory), Mutex::default());
        let append = || {
            self.with_table((table, None), |table, origin| self.try_append(caller, table, origin, &admitted, &diverted))
        };
        match append().await {
            Err(error) if error.code == ErrorCode::TableNotFound => {
                self.create_log_table(caller, table).await?;
                append().await.map_err(|error| match error.code {
                    ErrorCode::TableNotFound => Error::unavailable(format!("{}; retry", error.message)),
                    _ => error,
                })?
            }
            outcome => outcome?,
        };
        Ok(shipment.take_errors())
    }

    /// Succeeds too if another request has just created the table, or the operator is about to.
    async fn create_log_table(&self, caller: &Caller, name: &str) -> Result<()> {
        if fold_case(name).ends_with(&rejected_table_name("")) {
            return Err(Error::invalid_request(format!("a name like {name:?} is kept for another table's bad rows")));
        }
        if !caller.is_admin() && caller.tables().is_none() && self.catalog.table_versions().await?.len() >= MAX_TABLES {
            let fault = format!("there are {MAX_TABLES} tables or more, so an admin must create the table {name:?}");
            return Err(Error::new(ErrorCode::Forbidden, fault));
        }
        let spec: TableSpec = from_json(SPEC.as_bytes())?;
        match self.create_table(&Caller::node(), name, &spec).await {
            Err(error) if error.sqlstate() == sqlstate::OBJECT_IN_USE => Ok(()),
            Err(error) if error.sqlstate() == sqlstate::DUPLICATE_TABLE && self.tables.get(name).await.is_ok() => {
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }
}
