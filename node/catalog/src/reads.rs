//! Bulk reads: table snapshots that are saved in the catalog, so that any server can serve any part of one.

use std::ops::Range;
use std::sync::Arc;

use eddyline_api::{Error, ErrorCode, Result};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::database::{first_row, unreadable, values};
use crate::tables::parse_spec;
use crate::{Catalog, File, FileId, Fragment, Mask, StoredColumn, StreamletId, Table, TableId, TableState, record};

const MAX_READS_PER_TABLE: u64 = 1_000;

/// A bulk read: a query over a saved snapshot, divided into `parts`.
pub struct Read {
    /// The snapshot. Its fragments are trimmed to their visible rows, and include the tails of the open logs.
    pub state: Arc<TableState>,
    /// The query that each part runs on its share of the rows.
    pub sql: String,
    pub parts: u64,
    /// When the read was opened, on the catalog's clock. This is also the value of `now()` in the query.
    pub opened_at: u64,
}

/// A [`Read`] as it is stored. Changing the fields, or their order, changes the stored format.
#[derive(Serialize, Deserialize)]
struct Record {
    sql: String,
    parts: u64,
    opened_at: u64,
    /// The table spec, as JSON.
    spec: String,
    columns: Vec<StoredColumn>,
    schema_version: u64,
    files: Vec<FileRecord>,
    fragments: Vec<FragmentRecord>,
}

#[derive(Serialize, Deserialize)]
struct FileRecord {
    id: FileId,
    rows: u64,
    revision: u64,
    settled: bool,
    summary: Vec<u8>,
    mask: Option<Vec<u8>>,
}

#[derive(Serialize, Deserialize)]
struct FragmentRecord {
    streamlet: StreamletId,
    entries: Range<u64>,
    rows: u64,
    offsets: Option<Range<u64>>,
}

impl Read {
    pub fn new(of: &TableState, fragments: Vec<Fragment>, sql: String, parts: u64, opened_at: u64) -> Self {
        Self {
            state: Arc::new(TableState::frozen(of.table.clone(), of.files.clone(), fragments)),
            sql,
            parts,
            opened_at,
        }
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let TableState { table, files, fragments, .. } = &*self.state;
        let file = |file: &File| {
            let File { id, rows, revision, settled, .. } = *file;
            Ok(FileRecord { id, rows, revision, settled, summary: file.summary.to_vec(), mask: file.mask.encode()? })
        };
        let fragment =
            |Fragment { streamlet, entries, rows, offsets, .. }| FragmentRecord { streamlet, entries, rows, offsets };
        record::encode(&Record {
            sql: self.sql.clone(),
            parts: self.parts,
            opened_at: self.opened_at,
            spec: table.definition.spec_text()?,
            columns: table.definition.columns.clone(),
            schema_version: table.definition.schema_version,
            files: files.iter().map(file).collect::<Result<_>>()?,
            fragments: fragments.iter().cloned().map(fragment).collect(),
        })
    }

    /// Decodes a bulk read of `table`. The schema comes from `bytes`, but the encryption key comes from `table`,
    /// because the key may have been rotated after the read was opened.
    pub fn decode(bytes: &[u8], mut table: Table) -> Result<Self> {
        let record: Record = record::decode(bytes, "a read")?;
        let (mut spec, encrypted_defaults) = parse_spec(&record.spec).map_err(|error| unreadable("a read", error))?;
        let definition = &mut table.definition;
        spec.encryption = definition.spec.encryption.take();
        (definition.spec, definition.encrypted_defaults) = (spec, encrypted_defaults);
        (definition.columns, definition.schema_version) = (record.columns, record.schema_version);
        let file = |FileRecord { id, rows, revision, settled, summary, mask }| {
            Ok(File { revision, settled, mask: Mask::decode(id, mask)?, ..File::new(id, rows, summary) })
        };
        let fragment = |FragmentRecord { streamlet, entries, rows, offsets }| Fragment {
            streamlet,
            entries,
            rows,
            offsets,
            stored_bytes: 0,
            decoded_bytes: 0,
            held_by: None,
        };
        let files = record.files.into_iter().map(file).collect::<Result<_>>()?;
        let state = TableState::frozen(table, files, record.fragments.into_iter().map(fragment).collect());
        Ok(Self { state: Arc::new(state), sql: record.sql, parts: record.parts, opened_at: record.opened_at })
    }
}

impl Catalog {
    /// Saves the read, pins its objects until `expires_at`, and returns its id.
    ///
    /// The saved read protects only the objects that are retired after `read.opened_at`, so the caller must take the
    /// snapshot after that time. The caller must also hold its own pin on the snapshot until this returns.
    pub async fn open_read(&self, read: &Read, expires_at: u64) -> Result<String> {
        let (table, id, record) = (&read.state.table, Uuid::new_v4().simple().to_string(), read.encode()?);
        let mut transaction = self.write_existing_table(table).await?;
        let open =
            transaction.rows("SELECT COUNT(*) AS open FROM reads WHERE table_id = $1", values![table.id]).await?;
        if first_row(open)?.get::<u64>("open")? >= MAX_READS_PER_TABLE {
            let message = format!("the table has {MAX_READS_PER_TABLE} open reads; DELETE those that are finished");
            return Err(Error::new(ErrorCode::Overloaded, message));
        }
        let values = values![id.as_str(), table.id, read.opened_at, expires_at, Some(record)];
        transaction.execute("INSERT INTO reads VALUES ($1, $2, $3, $4, $5)", values).await?;
        transaction.commit().await.map(|()| id)
    }

    /// Loads a read. `None` if it has expired, was closed, or never existed.
    pub async fn read(&self, table: &Table, id: &str) -> Result<Option<Read>> {
        let sql = "SELECT record FROM reads WHERE id = $1 AND table_id = $2 AND expires_at > $3";
        let rows = self.database.rows(sql, values![id, table.id, self.now().await?]).await?;
        rows.first().map(|row| Read::decode(&row.get::<Vec<u8>>("record")?, table.clone())).transpose()
    }

    /// Deletes the read, which unpins its objects. Idempotent.
    pub async fn close_read(&self, table: TableId, id: &str) -> Result<()> {
        let mut transaction = self.database.write().await?;
        transaction.execute("DELETE FROM reads WHERE id = $1 AND table_id = $2", values![id, table]).await?;
        transaction.commit().await
    }

    pub async fn close_expired_reads(&self) -> Result<()> {
        let sql = "SELECT id, table_id FROM reads WHERE expires_at <= $1 LIMIT 100";
        for row in self.database.rows(sql, values![self.now().await?]).await? {
            self.close_read(row.get("table_id")?, &row.get::<String>("id")?).await?;
        }
        Ok(())
    }
}
