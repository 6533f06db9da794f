-- PostgreSQL refuses to update a published table that has no primary key. The rename comes first, since its lock keeps
-- running nodes from taking an id while the row is copied.
ALTER TABLE identity RENAME TO identity_without_key;
CREATE TABLE identity (
    catalog_id TEXT PRIMARY KEY,
    node_secret TEXT NOT NULL,
    last_id BIGINT NOT NULL,
    marked_id BIGINT NOT NULL
);
INSERT INTO identity SELECT * FROM identity_without_key;
DROP TABLE identity_without_key;

-- When the mask first listed a removed row. Where that is unknown, it is the earliest that it can have been.
ALTER TABLE files ADD COLUMN removed_at BIGINT NOT NULL DEFAULT 0;
UPDATE files SET removed_at = converted_at WHERE mask IS NOT NULL;

-- A job or a commit finds its few files without visiting the others.
CREATE INDEX files_by_lease ON files (lease_id) WHERE lease_id IS NOT NULL;
CREATE INDEX files_by_holder ON files (held_by) WHERE held_by IS NOT NULL;
CREATE INDEX files_by_retry ON files (table_id, retry_at);
CREATE INDEX visible_files ON files (table_id, id, revision) WHERE held_by IS NULL;
DROP INDEX files_by_table;
