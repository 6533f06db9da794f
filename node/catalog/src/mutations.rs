//! The changes that can still be undone. The rows that one removed wait in files that it holds, hidden from queries.
//! When its window ends, it is forgotten and those files are retired.

use eddyline_api::{ColumnSpec, Error, Period, Result, TableSpec};
use serde::{Deserialize, Serialize};

use crate::database::{Row, Transaction, named, unreadable, values};
use crate::garbage::retire_files;
use crate::{Catalog, File, MutationId, Purpose, StoredColumn, TableId, TextCipher};

/// A table's oldest mutation can no longer be undone once it has this many later ones.
const MAX_MUTATIONS: u64 = 10_000;
const MAX_STATEMENT_BYTES: usize = 4 << 10;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum MutationKind {
    Delete,
    Update,
    Truncate,
    /// A change of spec that drops columns.
    Columns,
    /// A change of spec that shortens the retention, and may drop columns too. It holds the rows that expire.
    Retention,
    DropTable,
}

impl MutationKind {
    const ALL: [Self; 6] =
        [Self::Delete, Self::Update, Self::Truncate, Self::Columns, Self::Retention, Self::DropTable];

    pub fn changes_spec(self) -> bool {
        matches!(self, Self::Columns | Self::Retention)
    }
}

impl std::fmt::Display for MutationKind {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(["delete", "update", "truncate", "columns", "retention", "drop"][*self as usize])
    }
}

/// Who asked for a change, and in which words.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Author {
    /// The token's name, or empty.
    pub caller: String,
    pub statement: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Mutation {
    pub id: MutationId,
    pub table: TableId,
    pub kind: MutationKind,
    /// Its `statement` is encrypted if the table is.
    pub author: Author,
    pub rows: u64,
    pub finished_at: u64,
    pub undo_until: u64,
    /// A [`SpecChange`] as JSON, encrypted if the table is. Empty for other kinds.
    details: String,
}

/// What it takes to undo a change of spec.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct SpecChange {
    pub dropped: Vec<DroppedColumn>,
    /// The retention before and after, if it was shortened, each as its column's id and its period.
    pub retention: Option<[Option<(u32, Period)>; 2]>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct DroppedColumn {
    pub position: usize,
    pub spec: ColumnSpec,
    pub stored: StoredColumn,
    /// Its bloom and text indexes.
    pub indexes: Vec<eddyline_api::Index>,
}

impl Mutation {
    /// A mutation of `table` to be recorded. The catalog then sets its id and its times.
    pub fn new(table: TableId, kind: MutationKind, mut author: Author, rows: u64) -> Self {
        author.statement.truncate(author.statement.floor_char_boundary(MAX_STATEMENT_BYTES));
        Self { id: MutationId(0), table, kind, author, rows, finished_at: 0, undo_until: 0, details: String::new() }
    }

    /// `None` if `change` loses nothing.
    pub fn of_spec(table: TableId, author: Author, change: &SpecChange) -> Result<Option<Self>> {
        let kind = match change.retention {
            Some(_) => MutationKind::Retention,
            None if change.dropped.is_empty() => return Ok(None),
            None => MutationKind::Columns,
        };
        let details = serde_json::to_string(change).map_err(Error::internal)?;
        Ok(Some(Self { details, ..Self::new(table, kind, author, 0) }))
    }

    /// `cipher` is the table's, if it is encrypted.
    pub fn encrypted(mut self, cipher: Option<&impl TextCipher>) -> Result<Self> {
        if let Some(cipher) = cipher {
            self.author.statement = cipher.encrypt(Purpose::Mutation, &self.author.statement)?;
            self.details = cipher.encrypt(Purpose::Mutation, &self.details)?;
        }
        Ok(self)
    }

    pub fn spec_change(&self, cipher: Option<&impl TextCipher>) -> Result<SpecChange> {
        let decrypted = cipher.map(|cipher| cipher.decrypt(Purpose::Mutation, &self.details)).transpose()?;
        serde_json::from_str(decrypted.as_ref().unwrap_or(&self.details))
            .map_err(|error| unreadable("a change of spec", error))
    }

    pub(crate) fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            id: row.get("id")?,
            table: row.get("table_id")?,
            kind: named(row, "kind", MutationKind::ALL)?,
            author: Author { caller: row.get("caller")?, statement: row.get("statement")? },
            rows: row.get("row_count")?,
            finished_at: row.get("finished_at")?,
            undo_until: row.get("undo_until")?,
            details: row.get("details")?,
        })
    }
}

impl Catalog {
    /// The mutations that can be undone now, oldest first: those of `table`, or else all.
    pub async fn mutations(&self, table: Option<TableId>) -> Result<Vec<Mutation>> {
        let sql = "SELECT * FROM mutations WHERE undo_until > $1 AND table_id = COALESCE($2, table_id) ORDER BY id";
        self.database.rows(sql, values![self.now().await?, table]).await?.iter().map(Mutation::from_row).collect()
    }

    /// The files that hold the rows which the mutation removed.
    pub async fn saved_files(&self, mutation: MutationId) -> Result<Vec<File>> {
        let rows = self.database.rows("SELECT * FROM files WHERE held_by = $1 ORDER BY id", values![mutation]).await?;
        rows.iter().map(File::from_row).collect()
    }

    /// Forgets the mutations whose window has ended.
    pub async fn end_overdue_mutations(&self) -> Result<()> {
        let now = self.now().await?;
        let sql = "SELECT DISTINCT table_id FROM mutations WHERE undo_until <= $1 LIMIT 100";
        for row in self.database.rows(sql, values![now]).await? {
            self.end_mutations(row.get("table_id")?, "undo_until <= $2", now).await?;
        }
        Ok(())
    }

    /// Forgets all the table's mutations, apart from its drop.
    pub async fn give_up_undo(&self, table: TableId) -> Result<()> {
        self.end_mutations(table, "kind <> 'drop' AND id >= $2", 0).await
    }

    async fn end_mutations(&self, table: TableId, condition: &str, value: u64) -> Result<()> {
        let Some(mut transaction) = self.database.write_table(table).await? else { return Ok(()) };
        end_where(&mut transaction, table, condition, value).await?;
        transaction.commit().await
    }
}

/// Records the mutation under a new id, which this returns. `None` if the table's `spec` turns undo off.
pub(crate) async fn record(
    transaction: &mut Transaction,
    mutation: &Mutation,
    spec: &TableSpec,
) -> Result<Option<MutationId>> {
    let Mutation { table, kind, author, rows, details, .. } = mutation.clone();
    let window = spec.undo_period().millis();
    if window == 0 {
        return Ok(None);
    }
    let (id, now) = (MutationId(transaction.new_id().await?), transaction.now().await?);
    let values =
        values![id, table, kind.to_string(), author.caller, author.statement, rows, now, now + window, details];
    transaction.execute("INSERT INTO mutations VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)", values).await?;
    let surplus = "id <= (SELECT id FROM mutations WHERE table_id = $1 ORDER BY id DESC LIMIT 1 OFFSET $2)";
    end_where(transaction, table, surplus, MAX_MUTATIONS).await.map(|()| Some(id))
}

/// Cuts the windows of the table's mutations to what `spec` allows.
pub(crate) async fn shorten_windows(transaction: &mut Transaction, table: TableId, spec: &TableSpec) -> Result<()> {
    let sql =
        "UPDATE mutations SET undo_until = finished_at + $2 WHERE table_id = $1 AND undo_until > finished_at + $2";
    transaction.execute(sql, values![table, spec.undo_period().millis()]).await.map(drop)
}

/// Forgets the table's mutations that meet the SQL `condition`, in which `$2` is `value`.
pub(crate) async fn end_where(
    transaction: &mut Transaction,
    table: TableId,
    condition: &str,
    value: u64,
) -> Result<()> {
    let sql = format!("DELETE FROM mutations WHERE table_id = $1 AND {condition} RETURNING *");
    for row in transaction.rows(&sql, values![table, value]).await? {
        let mutation = Mutation::from_row(&row)?;
        retire_files(transaction, "held_by = $1", mutation.id.0).await?;
        if mutation.kind == MutationKind::DropTable {
            // The next sweep finishes the drop.
            transaction.execute("UPDATE tables SET dropping = 1 WHERE id = $1", values![table]).await?;
        }
    }
    Ok(())
}
