//! CREATE, ALTER and DROP, for tables and views.
//!
//! Unlike a PUT, each of these depends on what exists: CREATE needs a free name, and ALTER changes the spec that it
//! read. A table that is managed elsewhere refuses them, since its manager would undo the change or trip over it.

use eddyline_api::wire::Managers;
use eddyline_api::{Cause, Error, ErrorCode, Result, Rights, TableSpec, check_table_name, fold_case, sqlstate};
use eddyline_catalog::{Purpose, TableId, TextCipher, Verdict, View, ViewDefinition};
use eddyline_query::{Alter, Definition, Kind, Removal, edited};
use eddyline_storage::TextKey;
use eddyline_table::{MAX_ATTEMPTS, keeps_changing};

use crate::Service;
use crate::access::Caller;

fn already_exists(name: &str) -> Error {
    Error::sql(sqlstate::DUPLICATE_TABLE, format!("there is already a table {name:?}"))
}

impl Service {
    /// Replaces the list of the tables that are managed elsewhere. Safe to repeat.
    pub async fn set_managers(&self, caller: &Caller, managers: &Managers) -> Result<()> {
        caller.check(Rights::Admin, None)?;
        if caller.tables().is_some() {
            return Err(Error::new(ErrorCode::Forbidden, "this needs an admin of all tables"));
        }
        managers.tables.keys().try_for_each(|name| check_table_name(name))?;
        self.catalog.set_managers(&managers.tables).await
    }

    /// `zone` is the session's.
    pub(crate) async fn apply(&self, caller: &Caller, definition: Definition, zone: Option<&str>) -> Result<()> {
        match definition {
            Definition::Table { name, spec, if_not_exists } => match self.create_table(caller, &name, &spec).await {
                Err(error) if if_not_exists && error.cause == Some(Cause::Sql(sqlstate::DUPLICATE_TABLE)) => Ok(()),
                outcome => outcome.map(drop),
            },
            Definition::Alter(alter) => match self.alter_table(caller, &alter, zone).await {
                Err(error) if alter.if_exists && error.code == ErrorCode::TableNotFound => Ok(()),
                outcome => outcome,
            },
            Definition::View { name, definition, or_replace } => {
                self.create_view(caller, &name, definition, or_replace).await
            }
            Definition::Drop(removal) => self.remove(caller, &removal).await,
        }
    }

    async fn check_may_define(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.check(Rights::Admin, Some(name))?;
        match self.catalog.managers().await?.get(&fold_case(name)) {
            Some(manager) => {
                let fault = format!("the table {name:?} is managed by {manager}; change it there");
                Err(Error::sql(sqlstate::OBJECT_IN_USE, fault))
            }
            None => Ok(()),
        }
    }

    pub(crate) async fn create_table(&self, caller: &Caller, name: &str, spec: &TableSpec) -> Result<TableId> {
        caller.check(Rights::Admin, Some(name))?;
        for _ in 0..MAX_ATTEMPTS {
            match self.catalog.table(name).await? {
                Some(table) if table.dropping => self.streams.finish_drop(table.id).await?,
                Some(_) => return Err(already_exists(name)),
                None => {
                    self.check_may_define(caller, name).await?;
                    self.prepare_for(caller, name, spec).await?;
                    if let Some(id) = self.tables.create(name, spec).await? {
                        return Ok(id);
                    }
                }
            }
        }
        Err(keeps_changing())
    }

    async fn alter_table(&self, caller: &Caller, Alter { name, edits, .. }: &Alter, zone: Option<&str>) -> Result<()> {
        self.check_may_define(caller, name).await?;
        for _ in 0..MAX_ATTEMPTS {
            let table = self.tables.get(name).await?;
            let spec = edited(&table.definition.spec, edits, zone)?;
            if spec == table.definition.spec {
                return Ok(());
            }
            self.prepare_for(caller, name, &spec).await?;
            if self.tables.evolve(&table, &spec).await? == Verdict::Applied {
                return self
                    .streams
                    .seal_where(|old| old.table == table.id && old.spec_version <= table.spec_version)
                    .await;
            }
        }
        Err(keeps_changing())
    }

    /// Checks everything before it drops anything.
    async fn remove(&self, caller: &Caller, removal: &Removal) -> Result<()> {
        let (views, mut names) = (self.catalog.views().await?, Vec::new());
        for name in &removal.names {
            self.check_may_define(caller, name).await?;
            let is_view = views.iter().any(|view| fold_case(&view.name) == fold_case(name));
            let is_table = self.catalog.table(name).await?.is_some();
            match (removal.kind, is_table, is_view) {
                (Kind::Table, true, _) | (Kind::View, _, true) => names.push(fold_case(name)),
                (_, false, false) if removal.if_exists => {}
                (_, false, false) => return Err(Error::table_not_found(name)),
                _ => {
                    let kind = if is_view { "VIEW" } else { "TABLE" };
                    return Err(Error::sql(sqlstate::WRONG_OBJECT_TYPE, format!("{name:?} needs DROP {kind}")));
                }
            }
        }
        let is_named = |view: &View| names.contains(&fold_case(&view.name));
        let is_doomed = |view: &&View| is_named(view) || view.definition.reads.iter().any(|read| names.contains(read));
        let doomed = Vec::from_iter(views.iter().filter(is_doomed));
        for view in doomed.iter().filter(|view| !is_named(view)) {
            let shown = if caller.may_see(&view.name) { format!("the view {:?}", view.name) } else { "a view".into() };
            if !removal.cascades || caller.check(Rights::Admin, Some(&view.name)).is_err() {
                let advice =
                    if removal.cascades { "this token may not drop that" } else { "drop that too, as with CASCADE" };
                return Err(Error::sql(sqlstate::HAS_DEPENDENTS, format!("{shown} reads it; {advice}")));
            }
        }
        for view in doomed {
            self.catalog.drop_view(view).await?;
        }
        for name in names.iter().filter(|_| removal.kind == Kind::Table) {
            self.drop_table(caller, name).await?;
        }
        Ok(())
    }

    async fn create_view(
        &self,
        caller: &Caller,
        name: &str,
        mut view: ViewDefinition,
        may_replace: bool,
    ) -> Result<()> {
        check_table_name(name)?;
        self.check_may_define(caller, name).await?;
        if let Some(key) = self.key_of(name, &view).await? {
            view.query = key.encrypt(Purpose::View, &view.query)?;
        }
        self.catalog.put_view(name, &view, may_replace).await
    }

    /// The views that the caller may read, which needs the right to read their tables too. Queries stay encrypted.
    pub(crate) async fn visible_views(&self, caller: &Caller) -> Result<Vec<View>> {
        let mut views = self.catalog.views().await?;
        views.retain(|view| view.definition.reads.iter().chain([&view.name]).all(|name| caller.may_see(name)));
        Ok(views)
    }

    pub(crate) async fn decrypted_view(&self, mut view: View) -> Result<View> {
        if let Some(key) = self.key_of(&view.name, &view.definition).await? {
            view.definition.query = key.decrypt(Purpose::View, &view.definition.query)?;
        }
        Ok(view)
    }

    /// A view's query may hold values of an encrypted table that it reads, so it is stored under that table's key.
    async fn key_of(&self, name: &str, view: &ViewDefinition) -> Result<Option<TextKey>> {
        let Some((id, table)) = &view.encrypted_with else { return Ok(None) };
        match self.catalog.table(table).await?.filter(|table| table.id == *id) {
            Some(table) => self.storage.keys.text_key(&table).await,
            None => Err(Error::invalid_query(format!("the table {table:?} of the view {name:?} was dropped"))),
        }
    }
}
