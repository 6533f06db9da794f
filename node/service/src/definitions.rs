//! CREATE, ALTER and DROP, for tables and views.
//!
//! Unlike a PUT, each of these depends on what exists: CREATE needs a free name, and ALTER changes the spec that it
//! read. A table that is managed elsewhere refuses them, since its manager would undo the change or trip over it.

use eddyline_api::wire::Managers;
use eddyline_api::{Cause, Error, ErrorCode, Result, Rights, TableSpec, check_table_name, fold_case, sqlstate};
use eddyline_catalog::{Author, Purpose, Table, TableId, TextCipher, View, ViewDefinition};
use eddyline_query::{Alter, Definition, Kind, Removal, edited};
use eddyline_storage::TextKey;
use eddyline_table::{MAX_ATTEMPTS, keeps_changing};

use crate::Service;
use crate::access::Caller;

fn already_exists(name: &str) -> Error {
    Error::sql(sqlstate::DUPLICATE_TABLE, format!("there is already a table {name:?}"))
}

/// A view as an error may name it to the caller.
fn shown(caller: &Caller, view: &str) -> String {
    if caller.may_see(view) { format!("the view {view:?}") } else { "a view".into() }
}

fn has_word(text: &str, word: &str) -> bool {
    let is_in_name = |character: char| character.is_alphanumeric() || character == '_';
    let stands_alone =
        |at: usize| !text[..at].ends_with(is_in_name) && !text[at + word.len()..].starts_with(is_in_name);
    text.match_indices(word).any(|(at, _)| stands_alone(at))
}

impl Service {
    /// Replaces the list of the tables that are managed elsewhere. Safe to repeat.
    pub async fn set_managers(&self, caller: &Caller, managers: &Managers) -> Result<()> {
        caller.check_is_admin_of_all()?;
        managers.tables.keys().try_for_each(|name| check_table_name(name))?;
        self.journal.durably(self.catalog.set_managers(&managers.tables)).await
    }

    /// `zone` is the session's.
    pub(crate) async fn apply(
        &self,
        caller: &Caller,
        definition: Definition,
        author: &Author,
        zone: Option<&str>,
    ) -> Result<()> {
        match definition {
            Definition::Table { name, spec, if_not_exists } => match self.create_table(caller, &name, &spec).await {
                Err(error) if if_not_exists && error.cause == Some(Cause::Sql(sqlstate::DUPLICATE_TABLE)) => Ok(()),
                outcome => outcome.map(drop),
            },
            Definition::Alter(alter) => match self.alter_table(caller, &alter, author, zone).await {
                Err(error) if alter.if_exists && error.code == ErrorCode::TableNotFound => Ok(()),
                outcome => outcome,
            },
            Definition::View { name, definition, or_replace } => {
                self.create_view(caller, &name, definition, or_replace).await
            }
            Definition::Drop(removal) => self.remove(caller, &removal).await,
            Definition::Undrop(name) => self.undrop(caller, &name).await,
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
                    if let Some(id) = self.journal.durably(self.tables.create(name, spec)).await? {
                        return Ok(id);
                    }
                }
            }
        }
        Err(keeps_changing())
    }

    async fn alter_table(&self, caller: &Caller, alter: &Alter, author: &Author, zone: Option<&str>) -> Result<()> {
        self.check_may_define(caller, &alter.name).await?;
        self.edit_spec(caller, &alter.name, author, |spec| edited(spec, &alter.edits, zone)).await
    }

    /// Fails unless the table can evolve to `spec`, and no view of it names a column that is dropped or renamed.
    pub(crate) async fn check_views_outlast(&self, caller: &Caller, table: &Table, spec: &TableSpec) -> Result<()> {
        let (old, origins) = (&table.definition.spec, table.definition.spec.origins(spec)?);
        let stays = |position, name: &str| spec.position(name).is_some_and(|new| origins[new] == Some(position));
        let gone = old.columns.iter().enumerate().filter(|(position, column)| !stays(*position, &column.name));
        let gone = Vec::from_iter(gone.map(|(_, column)| fold_case(&column.name)));
        let views = if gone.is_empty() { Vec::new() } else { self.catalog.views().await? };
        for view in views.into_iter().filter(|view| view.definition.reads.contains(&fold_case(&table.name))) {
            let View { name, definition, .. } = self.decrypted_view(view).await?;
            let sources = definition.columns.iter().map(|column| column.source.as_str());
            let text = fold_case(&Vec::from_iter(sources.chain([definition.query.as_str()])).join(" "));
            if let Some(column) = gone.iter().find(|column| has_word(&text, column)) {
                let fault = format!("{} uses the column {column:?}; drop or replace that first", shown(caller, &name));
                return Err(Error::sql(sqlstate::HAS_DEPENDENTS, fault));
            }
        }
        Ok(())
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
            let shown = shown(caller, &view.name);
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
