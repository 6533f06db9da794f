//! Managing tables and their streams.

use eddyline_api::wire::{RowCount, StreamInfo, StreamSpec, TableInfo, TableStatus, VerifyReply};
use eddyline_api::{
    BadRows, ColumnSpec, ColumnType, Error, ErrorCode, Result, Rights, TableSpec, check_table_name, fold_case,
    from_json,
};
use eddyline_catalog::{Author, Mutation, MutationKind, Stream, Table, Verdict};
use eddyline_ingest::WithoutKey;
use eddyline_storage::Meter;
use eddyline_table::{Defined, MAX_ATTEMPTS, check_spec, keeps_changing};
use futures::{StreamExt, TryStreamExt, stream};

use crate::Service;
use crate::access::Caller;
use crate::appends::as_passing;

const CONCURRENT_DESCRIPTIONS: usize = 8;
const REJECTED_COLUMNS: [(&str, ColumnType); 4] = [
    ("at", ColumnType::Timestamp),
    ("reason", ColumnType::String),
    ("column", ColumnType::String),
    ("raw", ColumnType::String),
];

/// The name of the table that receives the bad rows of `table`.
pub fn rejected_table_name(table: &str) -> String {
    format!("{table}_rejected")
}

impl Service {
    /// The names of the tables that the caller may read.
    pub async fn table_names(&self, caller: &Caller) -> Result<Vec<String>> {
        caller.check(Rights::Read, None)?;
        let names = self.catalog.table_versions().await?.into_iter().map(|(name, _)| name);
        Ok(names.filter(|name| caller.may_see(name)).collect())
    }

    /// Describes the tables that the caller may read. A table that is damaged, or whose defaults cannot be decrypted,
    /// is listed with its error.
    pub async fn list_tables(&self, caller: &Caller) -> Result<Vec<TableInfo>> {
        let describe = |name: String| async move {
            match self.table(caller, &name).await {
                Err(error) if error.code == ErrorCode::TableNotFound => Ok(None),
                Err(error) if matches!(error.code, ErrorCode::DataDamaged | ErrorCode::KeyUnavailable) => {
                    let status = TableStatus { error: Some(error.message), ..TableStatus::default() };
                    self.catalog.table(&name).await?.map(|table| table_info(&table, status)).transpose()
                }
                outcome => outcome.map(Some),
            }
        };
        let described = stream::iter(self.table_names(caller).await?).map(describe).buffered(CONCURRENT_DESCRIPTIONS);
        Ok(described.try_collect::<Vec<_>>().await?.into_iter().flatten().collect())
    }

    pub async fn table(&self, caller: &Caller, name: &str) -> Result<TableInfo> {
        caller.check(Rights::Read, Some(name))?;
        let snapshot = self.tables.snapshot(name, &Meter::default()).await?;
        let files = &snapshot.state.files;
        let status = TableStatus {
            rows: snapshot.rows(),
            wos_bytes: snapshot.wos_bytes(),
            ros_bytes: files.iter().map(|file| file.stored_bytes).sum(),
            ros_files: files.len() as u64,
            ..TableStatus::default()
        };
        table_info(&self.storage.keys.decrypted(snapshot.state.table.clone()).await?, status)
    }

    pub async fn table_spec(&self, caller: &Caller, name: &str) -> Result<TableSpec> {
        caller.check_may_use(Some(name))?;
        Ok(self.tables.get(name).await.map_err(as_passing)?.definition.spec.clone())
    }

    /// Creates the table, or evolves its spec. Once this returns, no server writes under an earlier spec. Safe to
    /// repeat.
    pub async fn put_table(&self, caller: &Caller, name: &str, spec: &TableSpec) -> Result<TableInfo> {
        self.prepare_for(caller, name, spec).await?;
        self.journal.durably(self.define(name, spec, &caller.author(format!("PUT /v1/tables/{name}")))).await?;
        self.table(caller, name).await
    }

    /// Changes the table's spec by a JSON merge patch (RFC 7396), and otherwise acts like [`Self::put_table`].
    pub async fn patch_table(&self, caller: &Caller, name: &str, patch: &serde_json::Value) -> Result<TableInfo> {
        caller.check(Rights::Admin, Some(name))?;
        let patched = |spec: &TableSpec| {
            let mut spec = serde_json::to_value(spec).map_err(Error::internal)?;
            // A patch replaces a list whole, and should not have to repeat the columns to drop one.
            let dropped =
                Vec::from_iter(patch["dropColumns"].as_array().into_iter().flatten().filter_map(|it| it.as_str()));
            let is_dropped = |name: &str| dropped.iter().any(|dropped| fold_case(dropped) == fold_case(name));
            if let Some(columns) = spec["columns"].as_array_mut() {
                columns.retain(|column| !column["name"].as_str().is_some_and(is_dropped));
            }
            json_patch::merge(&mut spec, patch);
            from_json(spec.to_string().as_bytes())
        };
        let author = caller.author(format!("PATCH /v1/tables/{name}"));
        self.journal.durably(self.edit_spec(caller, name, &author, patched)).await?;
        self.table(caller, name).await
    }

    /// Gives the table the spec that `edit` makes of its present one, which no other change may come between.
    pub(crate) async fn edit_spec(
        &self,
        caller: &Caller,
        name: &str,
        author: &Author,
        edit: impl Fn(&TableSpec) -> Result<TableSpec>,
    ) -> Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            let table = self.tables.get(name).await?;
            let spec = edit(&table.definition.spec)?;
            if spec.settled() == table.definition.spec {
                spec.validate().and_then(|()| table.definition.spec.check_evolves_to(&spec))?;
                return self.seal_logs_before(&table, table.spec_version).await;
            }
            self.prepare_for(caller, name, &spec).await?;
            if self.tables.evolve(&table, &spec, author).await? == Verdict::Applied {
                return self.seal_logs_before(&table, table.spec_version + 1).await;
            }
        }
        Err(keeps_changing())
    }

    /// Checks that the caller may give the table this spec, and creates the `_rejected` table if the spec needs one.
    pub(crate) async fn prepare_for(&self, caller: &Caller, name: &str, spec: &TableSpec) -> Result<()> {
        let diverts = spec.input.bad_rows == BadRows::Divert;
        caller.check(Rights::Admin, Some(name))?;
        if diverts {
            caller.check(Rights::Admin, Some(&rejected_table_name(name)))?;
        }
        check_table_name(name)?;
        check_spec(spec)?;
        // This comes first, so that a refused spec leaves no `_rejected` table behind.
        if let Some(old) = self.catalog.table(name).await?.filter(|old| !old.dropping) {
            self.check_views_outlast(caller, &old, spec).await?;
        }
        if diverts {
            self.define_rejected_table(name, spec).await?;
        }
        Ok(())
    }

    /// Deletes the table with its rows and streams. It can be brought back within its `undoWindow`.
    pub async fn drop_table(&self, caller: &Caller, name: &str) -> Result<TableInfo> {
        caller.check(Rights::Admin, Some(name))?;
        let drop = async {
            let table = self.catalog.table(name).await?.ok_or_else(|| Error::table_not_found(name))?;
            // The statement has no values, so a table can be dropped without its key.
            let author = caller.author(format!("DROP TABLE {}", table.name));
            self.catalog.begin_drop(&table, Some(&Mutation::new(table.id, MutationKind::DropTable, author, 0))).await?;
            self.streams.finish_drop(table.id).await?;
            table_info(&table, TableStatus::default())
        };
        self.journal.durably(drop).await
    }

    /// Deletes the table for good. If there is none of that name, this deletes those that were dropped under it.
    pub async fn purge_table(&self, caller: &Caller, name: &str) -> Result<TableInfo> {
        caller.check(Rights::Admin, Some(name))?;
        let purge = async {
            let tables = match self.catalog.table(name).await? {
                Some(table) => vec![table],
                None => self.dropped_tables(name).await?,
            };
            for table in &tables {
                self.catalog.begin_drop(table, None).await?;
                self.streams.finish_drop(table.id).await?;
            }
            table_info(tables.first().ok_or_else(|| Error::table_not_found(name))?, TableStatus::default())
        };
        self.journal.durably(purge).await
    }

    /// Returns once all rows that are visible now are in merged files.
    pub async fn optimize(&self, caller: &Caller, name: &str) -> Result<TableInfo> {
        caller.check(Rights::Admin, Some(name))?;
        let table = self.tables.get(name).await?;
        self.seal_logs(&table).await?;
        self.journal.durably(self.compactor.optimize(&table)).await?;
        self.table(caller, name).await
    }

    /// Checks every row that was acknowledged before the call. Damage is listed in the reply's `problems`, not returned
    /// as an error.
    pub async fn verify(&self, caller: &Caller, name: &str) -> Result<VerifyReply> {
        caller.check(Rights::Admin, Some(name))?;
        let table = self.tables.get(name).await?;
        let damaged_log = match self.seal_logs(&table).await {
            Err(error) if error.code == ErrorCode::DataDamaged => Some(error.message),
            outcome => outcome.map(|()| None)?,
        };
        let mut found = self.compactor.verify(&table).await?;
        found.problems.extend(damaged_log);
        Ok(found)
    }

    pub async fn list_streams(&self, caller: &Caller, table: &str) -> Result<Vec<StreamInfo>> {
        caller.check_may_use(Some(table))?;
        self.streams.streams(table, None, WithoutKey::Fail).await.map_err(as_passing)
    }

    pub async fn stream(&self, caller: &Caller, table: &str, name: &str) -> Result<StreamInfo> {
        caller.check_may_use(Some(table))?;
        self.streams.stream(table, name).await.map_err(as_passing)
    }

    /// Creates a stream. Safe to repeat.
    pub async fn put_stream(&self, caller: &Caller, table: &str, name: &str, spec: StreamSpec) -> Result<StreamInfo> {
        caller.check(Rights::Append, Some(table))?;
        self.streams.put_stream(table, name, spec).await.map_err(as_passing)
    }

    /// Deletes the stream, and discards any of its rows that are not visible yet. Returns the stream's last state.
    pub async fn delete_stream(&self, caller: &Caller, table: &str, name: &str) -> Result<StreamInfo> {
        caller.check(Rights::Append, Some(table))?;
        let delete = async {
            let last_state = self.streams.streams(table, Some(name), WithoutKey::OmitCheckpoints).await?.pop();
            let last_state = last_state.ok_or_else(|| Stream::not_found(name))?;
            self.streams.delete_stream(table, name).await.map(|()| last_state)
        };
        self.journal.durably(delete).await
    }

    /// Makes the rows of finalized pending streams visible, atomically. Safe to repeat.
    pub async fn commit(&self, caller: &Caller, table: &str, streams: Vec<String>) -> Result<RowCount> {
        caller.check(Rights::Append, Some(table))?;
        self.streams.commit(table, streams).await.map_err(as_passing)
    }

    /// Seals the table's streamlets on all servers, so that every row appended so far is in a closed fragment or a
    /// file.
    pub(crate) async fn seal_logs(&self, table: &Table) -> Result<()> {
        self.streams.seal_where(|streamlet| streamlet.table == table.id).await
    }

    /// Returns once no server writes to the table under a spec before `spec_version`.
    pub(crate) async fn seal_logs_before(&self, table: &Table, spec_version: u64) -> Result<()> {
        self.streams.seal_where(|old| old.table == table.id && old.spec_version < spec_version).await
    }

    /// Encrypts the column defaults, checkpoints and bulk reads of encrypted tables, where version 2 of the catalog's
    /// format left them as plain text. If one table's key is missing, the other tables are still processed.
    pub(crate) async fn encrypt_clear_values(&self) -> Result<()> {
        let mut first_error = Ok(());
        for table in self.catalog.tables_with_clear_values().await? {
            let encrypt = async {
                let Some(key) = self.storage.keys.text_key(&table).await? else { return Ok(()) };
                // Seal the logs first, because they may hold unencrypted checkpoints too. Sealing copies those
                // checkpoints to the catalog, where `encrypt_clear_values` finds them. The sealed logs are later
                // converted and deleted.
                self.seal_logs(&table).await?;
                self.journal.durably(self.catalog.encrypt_clear_values(&table, &key)).await?;
                self.catalog.scrub().await
            };
            first_error = first_error.and(encrypt.await);
        }
        first_error
    }

    /// Waits a while for `encrypt_clear_values`, since the journal lacks those values until then. A background task
    /// reports a failure, and tries again.
    pub async fn finish_upgrade(&self) {
        _ = tokio::time::timeout(std::time::Duration::from_secs(10), self.encrypt_clear_values()).await;
    }

    /// Creates or updates the `_rejected` table of `table`, keeping any columns that a user has added. If `table` is
    /// encrypted, the `_rejected` table gets the same key.
    pub(crate) async fn define_rejected_table(&self, table: &str, table_spec: &TableSpec) -> Result<()> {
        let name = rejected_table_name(table);
        check_table_name(&name)?;
        let needed =
            TableSpec::new(REJECTED_COLUMNS.map(|(name, column_type)| ColumnSpec::new(name, column_type)).into());
        let existing = self.catalog.table(&name).await?.filter(|table| !table.dropping);
        let mut spec = match existing {
            Some(table) => self.storage.keys.decrypted(table).await?.definition.spec,
            None => needed.clone(),
        };
        let context = format!("badRows: divert needs the table {name:?}");
        needed.check_evolves_to(&TableSpec::new(spec.columns.clone())).map_err(|error| error.within(&context))?;
        if table_spec.encryption.is_some() {
            spec.encryption.clone_from(&table_spec.encryption);
        }
        self.define(&name, &spec, &Author::default()).await.map_err(|error| error.within(&context))
    }

    async fn define(&self, name: &str, spec: &TableSpec, author: &Author) -> Result<()> {
        for _ in 0..MAX_ATTEMPTS {
            match self.tables.define(name, spec, author).await? {
                Defined::Dropping(table) => self.streams.finish_drop(table).await?,
                Defined::Done(table) => return self.seal_logs_before(&table, table.spec_version).await,
            }
        }
        Err(keeps_changing())
    }
}

fn table_info(table: &Table, status: TableStatus) -> Result<TableInfo> {
    Ok(TableInfo {
        name: table.name.clone(),
        spec: serde_json::to_value(&table.definition.spec).map_err(Error::internal)?,
        status: TableStatus { schema_version: table.definition.schema_version, ..status },
    })
}
