//! The query engine's access to tables, restricted to one caller's rights.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use arrow::array::RecordBatch;
use async_trait::async_trait;
use eddyline_api::{Result, Rights, TableSpec, fold_case};
use eddyline_catalog::{Author, TableId, TableState, View};
use eddyline_compaction::Mutation;
use eddyline_query::{Definition, Insertion, Schema, Session, TableAccess};
use eddyline_storage::Meter;
use eddyline_storage::usage::Usage;
use eddyline_table::Snapshot;
use parking_lot::Mutex;

use crate::Service;
use crate::access::Caller;
use crate::insertion::Inserter;
use crate::system_tables::SystemTables;

pub struct CallersTables<'a> {
    service: &'a Arc<Service>,
    caller: &'a Caller,
    session: &'a Session,
    statement: &'a str,
    system_tables: SystemTables<'a>,
    /// What the statement's mutation covers, once that has begun.
    mutated: Mutex<Option<Arc<TableState>>>,
    /// Set once an attempt at the query has been distributed, so that the retry runs on this server alone.
    was_distributed: AtomicBool,
    read: Mutex<HashSet<TableId>>,
}

impl<'a> CallersTables<'a> {
    pub fn new(service: &'a Arc<Service>, caller: &'a Caller, session: &'a Session, statement: &'a str) -> Self {
        let system_tables = SystemTables::new(service, caller, session);
        Self {
            service,
            caller,
            session,
            statement,
            system_tables,
            mutated: Mutex::default(),
            was_distributed: AtomicBool::new(false),
            read: Mutex::default(),
        }
    }

    /// Counts the statement for each table that it read, with an equal part of its time, once the result is dropped.
    pub fn count_when_dropped(&self) -> impl Drop {
        struct Count<'a>(&'a Mutex<HashSet<TableId>>, Instant);
        impl Drop for Count<'_> {
            fn drop(&mut self) {
                let read = self.0.lock();
                for table in read.iter() {
                    Usage::Queries.add(*table, 1);
                    Usage::QueryMicros.add(*table, self.1.elapsed().as_micros() as u64 / read.len() as u64);
                }
            }
        }
        Count(&self.read, Instant::now())
    }

    pub fn was_distributed(&self) -> bool {
        self.was_distributed.load(Relaxed)
    }
}

#[async_trait]
impl TableAccess for CallersTables<'_> {
    async fn snapshot(&self, name: &str, meter: &Meter) -> Result<Snapshot> {
        self.caller.check(Rights::Read, Some(name))?;
        let mutated = self.mutated.lock().clone().filter(|state| fold_case(&state.table.name) == fold_case(name));
        let snapshot = match mutated {
            Some(state) => Snapshot::of_state(state, self.service.membership.pin()),
            None => self.service.tables.snapshot(name, meter).await?,
        };
        self.read.lock().insert(snapshot.state.table.id);
        Ok(snapshot)
    }

    async fn spec(&self, name: &str) -> Result<TableSpec> {
        self.service.table_spec(self.caller, name).await
    }

    async fn view(&self, name: &str) -> Result<Option<View>> {
        self.caller.check(Rights::Read, Some(name))?;
        let Some(view) = self.service.catalog.view(name).await? else { return Ok(None) };
        view.definition.reads.iter().try_for_each(|table| self.caller.check(Rights::Read, Some(table)))?;
        self.service.decrypted_view(view).await.map(Some)
    }

    async fn names(&self) -> Result<Vec<String>> {
        let mut names = self.service.table_names(self.caller).await?;
        names.extend(self.service.visible_views(self.caller).await?.into_iter().map(|view| view.name));
        names.sort_by_key(|name| fold_case(name));
        Ok(names)
    }

    async fn system_table(&self, schema: Schema, name: &str) -> Result<RecordBatch> {
        self.caller.check(Rights::Read, None)?;
        self.system_tables.rows(schema, name).await
    }

    fn may_distribute(&self) -> bool {
        !self.was_distributed.swap(true, Relaxed)
    }

    async fn begin_mutation(&self, name: &str) -> Result<Mutation> {
        self.caller.check(Rights::Write, Some(name))?;
        let table = self.service.tables.get(name).await?;
        self.service.seal_logs(&table).await?;
        let mutation = self.service.compactor.begin_mutation(&table).await?;
        *self.mutated.lock() = Some(mutation.state());
        Ok(mutation)
    }

    async fn begin_insertion(&self, name: &str, new: Option<TableSpec>) -> Result<Box<dyn Insertion>> {
        self.caller.check(if new.is_some() { Rights::Admin } else { Rights::Append }, Some(name))?;
        self.service.back_pressure.admit(name)?;
        Ok(Box::new(Inserter::new(self.service.clone(), self.caller.clone(), name, new)))
    }

    async fn define(&self, definition: Definition) -> Result<()> {
        let (service, caller, author) = (self.service.clone(), self.caller.clone(), self.author());
        let zone = self.session.zone().map(str::to_owned);
        let define =
            async move { service.journal.durably(service.apply(&caller, definition, &author, zone.as_deref())).await };
        self.service.main_threads.spawn(define).await?
    }

    async fn undo(&self, mutation: String) -> Result<u64> {
        let (service, caller) = (self.service.clone(), self.caller.clone());
        let undo = async move { service.journal.durably(service.undo(&caller, &mutation)).await };
        self.service.main_threads.spawn(undo).await?
    }

    fn author(&self) -> Author {
        self.caller.author(self.statement)
    }
}
