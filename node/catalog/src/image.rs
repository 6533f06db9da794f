//! A copy of catalog rows that is independent of the database: the content of the journal and of a backup.

use std::collections::{BTreeMap, HashSet};

use eddyline_api::Result;
use serde::{Deserialize, Serialize};

use crate::database::{Transaction, Value, unreadable, values};
use crate::encryption::{encrypted_tables, withheld_values};

/// The tables that the journal records, each with the expression by which `changes` names its rows. A table comes after
/// those that it references.
const RELATIONS: [(&str, &str); 11] = [
    ("tables", "id"),
    ("streams", "id"),
    ("streamlets", "id"),
    ("fragments", "streamlet_id"),
    ("files", "id"),
    ("leases", "id"),
    ("outputs", "id"),
    ("garbage", "object_id"),
    ("mutations", "id"),
    ("views", "id"),
    ("managers", "0"),
];
const ROWS_PER_INSERT: usize = 100;

/// All rows of the catalog, or those under some keys. Changing its fields changes the stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Image(BTreeMap<String, Relation>);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct Relation {
    /// Sorted. Empty if there are no rows.
    columns: Vec<String>,
    /// A key without rows was deleted.
    rows: BTreeMap<u64, Vec<Vec<Value>>>,
}

impl Image {
    pub(crate) async fn of_all(transaction: &mut Transaction) -> Result<Self> {
        let mut image = Self::default();
        for (name, key) in RELATIONS {
            image.0.entry(name.to_owned()).or_default().read(transaction, name, key, "").await?;
        }
        Ok(image)
    }

    /// The rows under the keys that `changed` lists by relation. Those must be all that `changes` has.
    pub(crate) async fn of_changes(transaction: &mut Transaction, changed: Vec<(String, u64)>) -> Result<Self> {
        let mut image = Self::default();
        for (name, key) in changed {
            image.0.entry(name).or_default().rows.insert(key, Vec::new());
        }
        for (name, key) in RELATIONS {
            if let Some(relation) = image.0.get_mut(name) {
                let condition = format!("WHERE {key} IN (SELECT row_key FROM changes WHERE relation = '{name}')");
                relation.read(transaction, name, key, &condition).await?;
            }
        }
        Ok(image)
    }

    /// Replaces the rows under the keys that `changes` has.
    pub fn apply(&mut self, changes: Self) -> Result<()> {
        for (name, changed) in changes.0 {
            let relation = self.0.entry(name).or_default();
            if relation.columns.is_empty() {
                relation.columns = changed.columns;
            } else if !changed.columns.is_empty() && changed.columns != relation.columns {
                return Err(unreadable("the journal", "two entries have different columns"));
            }
            for (key, rows) in changed.rows {
                drop(if rows.is_empty() { relation.rows.remove(&key) } else { relation.rows.insert(key, rows) });
            }
        }
        Ok(())
    }

    /// Leaves out the running jobs and the garbage, whose objects a backup does not copy.
    pub(crate) fn without_work(mut self) -> Self {
        self.0.retain(|name, _| !["leases", "outputs", "garbage"].contains(&name.as_str()));
        self
    }

    /// Replaces all recorded rows of the catalog with the image's.
    pub(crate) async fn install(&self, transaction: &mut Transaction) -> Result<()> {
        if let Some(name) = self.0.keys().find(|name| RELATIONS.iter().all(|(known, _)| known != name)) {
            return Err(unreadable("a copy of the catalog", format!("it has {name:?}; run a newer Eddyline")));
        }
        transaction.execute("DELETE FROM reads", values![]).await?;
        for (name, _) in RELATIONS.iter().rev() {
            transaction.execute(&format!("DELETE FROM {name}"), values![]).await?;
        }
        for (name, relation) in RELATIONS.iter().filter_map(|(name, _)| Some((name, self.0.get(*name)?))) {
            relation.insert(transaction, name).await?;
        }
        transaction.execute("DELETE FROM changes", values![]).await.map(drop)
    }
}

impl Relation {
    async fn read(&mut self, transaction: &mut Transaction, name: &str, key: &str, condition: &str) -> Result<()> {
        let encrypted = if name == "streams" { encrypted_tables(transaction).await? } else { HashSet::new() };
        for row in transaction.rows(&format!("SELECT * FROM {name} {condition}"), values![]).await? {
            if self.columns.is_empty() {
                self.columns = row.names();
                self.columns.sort();
            }
            let mut withheld = withheld_values(name, &row, &encrypted)?;
            let value = |column: &String| withheld.remove(column.as_str()).map_or_else(|| row.value(column), Ok);
            let values = self.columns.iter().map(value).collect::<Result<_>>()?;
            self.rows.entry(if key == "0" { 0 } else { row.get(key)? }).or_default().push(values);
        }
        Ok(())
    }

    async fn insert(&self, transaction: &mut Transaction, name: &str) -> Result<()> {
        // The names come from outside the catalog, and become part of a statement.
        if !self.columns.concat().bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_') {
            return Err(unreadable("a copy of the catalog", "a column has no valid name"));
        }
        let width = self.columns.len();
        let tuple = |row: usize| Vec::from_iter((1..=width).map(|at| format!("${}", row * width + at))).join(", ");
        for rows in Vec::from_iter(self.rows.values().flatten()).chunks(ROWS_PER_INSERT) {
            let tuples = Vec::from_iter((0..rows.len()).map(tuple)).join("), (");
            let sql = format!("INSERT INTO {name} ({}) VALUES ({tuples})", self.columns.join(", "));
            transaction.execute(&sql, rows.iter().copied().flatten().cloned().collect()).await?;
        }
        Ok(())
    }
}
