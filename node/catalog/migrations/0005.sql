-- One row: how far the store's journal has got.
CREATE TABLE journal (
    id BIGINT PRIMARY KEY,
    -- The last entry that this catalog is known to contain, and the last one that a checkpoint covers.
    head BIGINT NOT NULL,
    checkpointed BIGINT NOT NULL,
    -- Whether the next entry must hold the whole catalog. A migration that changes a tracked table must set this.
    needs_all BIGINT NOT NULL,
    -- The number of the last fence.
    generation BIGINT NOT NULL,
    -- The incarnation of the database that was last compared with the journal. No other may be used.
    trusted TEXT NOT NULL
);
INSERT INTO journal VALUES (1, 0, 0, 1, 0, '');

-- The rows that changed since the journal's last entry. Tokens are random, so a restored catalog never repeats one.
CREATE TABLE changes (
    token BIGINT PRIMARY KEY,
    relation TEXT NOT NULL,
    row_key BIGINT NOT NULL
);

-- The changes that can still be undone. The files that hold the rows which one removed have its id in held_by.
CREATE TABLE mutations (
    id BIGINT PRIMARY KEY,
    table_id BIGINT NOT NULL,
    kind TEXT NOT NULL,
    caller TEXT NOT NULL,
    statement TEXT NOT NULL,
    row_count BIGINT NOT NULL,
    finished_at BIGINT NOT NULL,
    undo_until BIGINT NOT NULL,
    details TEXT NOT NULL
);
CREATE INDEX mutations_by_table ON mutations (table_id, kind);
CREATE INDEX mutations_by_end ON mutations (undo_until);

-- Until a running backup expires, nothing is collected that was retired after pinned_since.
CREATE TABLE backups (
    id TEXT PRIMARY KEY,
    pinned_since BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);

-- Above the id of every column that the table has had; 0 if none was ever dropped.
ALTER TABLE tables ADD COLUMN next_column_id BIGINT NOT NULL DEFAULT 0;

ALTER TABLE servers ADD COLUMN cluster TEXT NOT NULL DEFAULT '';
ALTER TABLE servers ADD COLUMN is_query_server BIGINT NOT NULL DEFAULT 0;
ALTER TABLE servers ADD COLUMN query_millis_per_second BIGINT NOT NULL DEFAULT 0;

-- "TRACK table key columns" stands for triggers that add to changes after each insert, each delete and each update of
-- one of the columns.
TRACK tables id folded_name,spec_version,dropping,acknowledged_rows,removed_rows,files_revision
TRACK streams id state,ttl_millis,active_at,next_offset,flushed_rows,last_checkpoint,server_id,streamlet_id
TRACK streamlets id sealing,entries,closed_entries
TRACK fragments streamlet_id from_offset,to_offset,held_by
TRACK files id held_by,mask,revision,settled
TRACK leases id table_id
TRACK outputs id lease_id
TRACK garbage object_id table_id
TRACK mutations id undo_until
TRACK views id definition
TRACK managers 0 manager
