//! Name resolution: the columns in scope, and the lookup of a name through the enclosing queries.

use datafusion::common::plan_err;
use datafusion::error::Result;
use eddyline_api::{fold_case, sqlstate};
use sqlparser::ast::{Ident, TableAlias, TableAliasColumnDef};

use super::types::Typed;
use super::{Analyzer, Output, unsupported};
use crate::failure::refused;
use crate::sql::Schema;

#[derive(Clone, Default)]
pub struct Scope(pub Vec<Item>);

#[derive(Clone)]
pub struct Item {
    /// The table names that may qualify the column.
    pub tables: Vec<String>,
    pub name: String,
    pub value: Typed,
    pub reach: Reach,
}

/// How a column can be referred to.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    Everywhere,
    /// The column can be referred to only as `table.name`. A join's USING has merged it with the other table's column,
    /// and the bare name now means the merged column.
    OnlyQualified,
    /// The column can be referred to by name, but `*` leaves it out, because it is only a second name for another
    /// column.
    OnlyByName,
}

pub fn same_name(left: &str, right: &str) -> bool {
    if left.is_ascii() && right.is_ascii() {
        left.eq_ignore_ascii_case(right)
    } else {
        fold_case(left) == fold_case(right)
    }
}

impl Item {
    pub fn is_in(&self, table: &str) -> bool {
        self.tables.iter().any(|known| same_name(known, table))
    }

    pub fn output(&self) -> Output {
        Output { name: self.name.clone(), value: self.value.clone() }
    }
}

impl Scope {
    pub fn of(table: Option<&str>, outputs: Vec<Output>) -> Self {
        let tables = Vec::from_iter(table.map(str::to_owned));
        let item = |Output { name, value }| Item { tables: tables.clone(), name, value, reach: Reach::Everywhere };
        Self(outputs.into_iter().map(item).collect())
    }

    /// Applies the alias `AS name (a, b)`. In `FROM t FINAL`, `FINAL` could be ClickHouse's keyword or an alias, so
    /// both `t` and `final` then name the table.
    pub fn renamed(mut self, alias: Option<&TableAlias>) -> Result<Self> {
        let Some(alias) = alias else { return Ok(self) };
        let TableAlias { explicit, name, columns, at: None } = alias else { return unsupported(alias) };
        let is_final = !explicit && name.quote_style.is_none() && same_name(&name.value, "final");
        self.0.retain(|item| item.reach != Reach::OnlyQualified);
        for item in &mut self.0 {
            item.tables.retain(|_| is_final);
            item.tables.push(name.value.clone());
        }
        let mut items = self.0.iter_mut().filter(|item| item.reach == Reach::Everywhere);
        for column in columns {
            let TableAliasColumnDef { name: new_name, data_type: None } = column else { return unsupported(alias) };
            let Some(item) = items.next() else {
                return plan_err!("{name} has fewer columns than the names given for them");
            };
            item.name.clone_from(&new_name.value);
        }
        Ok(self)
    }

    /// The columns that `*` expands to.
    pub fn all(&self) -> impl Iterator<Item = &Item> {
        self.0.iter().filter(|item| item.reach == Reach::Everywhere)
    }

    pub fn find(&self, table: Option<&str>, name: &str) -> Result<Option<&Item>> {
        let is_reached = |item: &&Item| table.map_or(item.reach != Reach::OnlyQualified, |table| item.is_in(table));
        let mut found: Vec<_> = self.0.iter().filter(|item| same_name(&item.name, name)).filter(is_reached).collect();
        found.dedup_by(|second, first| second.reach == Reach::OnlyByName && second.value == first.value);
        match found[..] {
            [_, _, ..] => plan_err!("the column {name:?} is ambiguous; name its table"),
            _ => Ok(found.pop()),
        }
    }
}

impl Analyzer<'_> {
    /// Resolves the start of a dotted name to a column. Also returns the remaining parts, which are struct fields or
    /// JSON keys. An inner query's columns hide an outer query's.
    pub fn find_column<'p>(&self, parts: &'p [Ident]) -> Result<Option<(&Item, &'p [Ident])>> {
        let has_schema = parts.len() > 2
            && ["public"]
                .into_iter()
                .chain(Schema::ALL.map(Schema::name))
                .any(|schema| same_name(schema, &parts[0].value));
        for start in (0..=usize::from(has_schema)).rev() {
            let [table, name, rest @ ..] = &parts[start..] else { continue };
            let mut scopes = self.levels.iter().rev().map(|level| &level.scope);
            if let Some(scope) = scopes.find(|scope| scope.0.iter().any(|item| item.is_in(&table.value)))
                && let Some(item) = scope.find(Some(&table.value), &name.value)?
            {
                return Ok(Some((item, rest)));
            }
        }
        for level in self.levels.iter().rev() {
            if let Some(item) = level.scope.find(None, &parts[0].value)? {
                return Ok(Some((item, &parts[1..])));
            }
        }
        Ok(None)
    }

    /// Resolves a dotted name such as `doc.a.b`. Its start names a column or a select alias, and its remaining parts
    /// are struct fields or JSON keys. If a column and an alias have the same name, the column wins, unless
    /// [`prefers_aliases`](super::Level::prefers_aliases) is set.
    pub fn name(&self, parts: &[Ident]) -> Result<Typed> {
        let level = self.level();
        let alias = level.aliases.iter().find(|alias| same_name(&alias.name, &parts[0].value));
        let found = match alias {
            Some(alias) if level.prefers_aliases => Some((&alias.value, &parts[1..])),
            _ => self
                .find_column(parts)?
                .map(|(item, rest)| (&item.value, rest))
                .or(alias.map(|alias| (&alias.value, &parts[1..]))),
        };
        let Some((value, rest)) = found else {
            if let [word] = parts
                && word.quote_style.is_none()
                && ["user", "current_schema", "current_role"].iter().any(|name| same_name(name, &word.value))
            {
                return self.scalar(&word.value.to_ascii_lowercase(), Vec::new());
            }
            let written: Vec<_> = parts.iter().map(|part| part.value.as_str()).collect();
            let known: Vec<_> = level.scope.all().take(30).map(|item| item.name.as_str()).collect();
            let hint = if known.is_empty() { String::new() } else { format!("; the columns are {}", known.join(", ")) };
            return refused(sqlstate::UNDEFINED_COLUMN, format!("there is no column {:?}{hint}", written.join(".")));
        };
        self.fields(value.clone(), rest)
    }
}
