//! `UNDO MUTATION`, `UNDROP TABLE`, and the list of what can be undone.

use eddyline_api::{Error, Result, Rights, fold_case, sqlstate};
use eddyline_catalog::{Mutation, MutationKind, Purpose, Table, TextCipher, Verdict};
use eddyline_table::{MAX_ATTEMPTS, keeps_changing};
use serde_json::{Value, json};

use crate::Service;
use crate::access::Caller;

fn unknown_mutation(id: &str) -> Error {
    let causes =
        "it was undone, its undoWindow has passed, or the table was optimized; system.mutations lists the rest";
    Error::sql(sqlstate::UNDEFINED_OBJECT, format!("there is no mutation {id:?} to undo: {causes}"))
}

impl Service {
    /// Returns the number of rows that come back.
    pub(crate) async fn undo(&self, caller: &Caller, id: &str) -> Result<u64> {
        for _ in 0..MAX_ATTEMPTS {
            let mutation = self.catalog.mutations(None).await?.into_iter().find(|it| it.id.to_string() == id);
            let mutation = mutation.ok_or_else(|| unknown_mutation(id))?;
            let table = self.catalog.table_by_id(mutation.table).await?.filter(|table| caller.may_see(&table.name));
            if let Some(rows) = self.try_undo(caller, table.ok_or_else(|| unknown_mutation(id))?, &mutation).await? {
                return Ok(rows);
            }
        }
        Err(keeps_changing())
    }

    async fn try_undo(&self, caller: &Caller, table: Table, mutation: &Mutation) -> Result<Option<u64>> {
        let is_drop = mutation.kind == MutationKind::DropTable;
        let needed = if is_drop || mutation.kind.changes_spec() { Rights::Admin } else { Rights::Write };
        caller.check(needed, Some(&table.name))?;
        if is_drop {
            return Ok((self.bring_back(&table).await? == Verdict::Applied).then_some(0));
        } else if table.dropping {
            let fault = format!("the table {:?} was dropped; UNDROP it first", table.name);
            return Err(Error::sql(sqlstate::OBJECT_IN_USE, fault));
        } else if !mutation.kind.changes_spec() {
            if mutation.kind == MutationKind::Delete && !table.definition.spec.primary_key.is_empty() {
                self.seal_logs(&table).await?;
            }
            return self.compactor.undo(&table, mutation, None).await;
        }
        let table = self.storage.keys.decrypted(table).await?;
        let rows = self.compactor.undo(&table, mutation, Some(self.tables.before(&table, mutation).await?)).await?;
        self.seal_logs_before(&table, table.spec_version + u64::from(rows.is_some())).await.map(|()| rows)
    }

    /// Brings back the table that was dropped last under this name.
    pub(crate) async fn undrop(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.check(Rights::Admin, Some(name))?;
        match self.dropped_tables(name).await?.first() {
            Some(table) if self.bring_back(table).await? == Verdict::Applied => Ok(()),
            _ => Err(Error::table_not_found(name).within("no dropped table of that name is within its undoWindow")),
        }
    }

    /// Those of this name that can be brought back, the last dropped first.
    pub(crate) async fn dropped_tables(&self, name: &str) -> Result<Vec<Table>> {
        let mut tables = self.catalog.dropped_tables().await?;
        tables.retain(|table| fold_case(&table.name) == fold_case(name));
        Ok(tables)
    }

    async fn bring_back(&self, table: &Table) -> Result<Verdict> {
        if let Some(holder) = self.catalog.table(&table.name).await?.filter(|holder| holder.dropping) {
            self.streams.finish_drop(holder.id).await?;
        }
        self.catalog.undrop(table).await
    }

    /// The rows of `system.mutations`. A statement can reveal data, so it is shown as in `system.queries`: to its own
    /// caller and to an admin of all tables. It is NULL too if the table's key is unavailable.
    pub(crate) async fn describe_mutations(&self, caller: &Caller) -> Result<Vec<Value>> {
        let (mutations, mut rows) = (self.catalog.mutations(None).await?, Vec::new());
        let mut tables = self.catalog.tables().await?;
        tables.extend(self.catalog.dropped_tables().await?);
        for table in tables.iter().filter(|table| caller.may_see(&table.name)) {
            for Mutation { id, author, rows: count, finished_at, undo_until, .. } in
                mutations.iter().filter(|mutation| mutation.table == table.id)
            {
                let name = Some(author.caller.as_str()).filter(|name| !name.is_empty());
                let statement = match self.storage.keys.text_key(table).await {
                    _ if !caller.may_see_queries_of(name, caller.tables()) => None,
                    Ok(Some(key)) => key.decrypt(Purpose::Mutation, &author.statement).ok(),
                    Ok(None) => Some(author.statement.clone()),
                    Err(_) => None,
                };
                rows.push(json!({
                    "id": id.to_string(),
                    "table_name": table.name,
                    "caller": name,
                    "sql": statement,
                    "rows": count,
                    "finished_at": finished_at * 1_000,
                    "undo_until": undo_until * 1_000,
                }));
            }
        }
        Ok(rows)
    }
}
