-- The rows of a file that are removed or are tombstones; NULL if there are none.
ALTER TABLE files ADD COLUMN mask BYTES;
-- The table's files_revision when this row last changed.
ALTER TABLE files ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;
-- The files of a run, taken by position, ascend by the columns whose ids sorted_by lists.
ALTER TABLE files ADD COLUMN run_id BIGINT NOT NULL DEFAULT 0;
ALTER TABLE files ADD COLUMN run_position BIGINT NOT NULL DEFAULT 0;
ALTER TABLE files ADD COLUMN sorted_by TEXT NOT NULL DEFAULT '';
-- How often its most travelled row was written to a file, and when its newest row first was.
ALTER TABLE files ADD COLUMN writes BIGINT NOT NULL DEFAULT 1;
ALTER TABLE files ADD COLUMN converted_at BIGINT NOT NULL DEFAULT 0;
-- Among a table's settled files, a primary key has at most one row that is not removed.
ALTER TABLE files ADD COLUMN settled BIGINT NOT NULL DEFAULT 1;
UPDATE files SET run_id = id;

CREATE INDEX files_at_work ON files (table_id) WHERE settled = 0 OR lease_id IS NOT NULL;

-- The stored size of the files that wait for a merge or an expiry, as last reported.
ALTER TABLE tables ADD COLUMN due_bytes BIGINT NOT NULL DEFAULT 0;

-- A node that knows no masks must not rewrite files. Its leases are revoked here, and it cannot make new ones.
INSERT INTO garbage SELECT id, 0, 0, table_id, expires_at FROM leases WHERE TRUE ON CONFLICT DO NOTHING;
UPDATE files SET lease_id = NULL;
UPDATE fragments SET lease_id = NULL;
DROP TABLE leases;
CREATE TABLE leases (
    id BIGINT PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    server_id BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    -- Such leases are a queue: the one with the least id may change the table's masks.
    is_turn BIGINT NOT NULL
);

-- The names of the files that a lease may write.
CREATE TABLE outputs (
    id BIGINT PRIMARY KEY,
    lease_id BIGINT NOT NULL
);
CREATE INDEX outputs_by_lease ON outputs (lease_id);

-- Until a read expires, nothing of its table is collected that was retired after pinned_since.
CREATE TABLE reads (
    id TEXT PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    pinned_since BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record BYTES NOT NULL
);
CREATE INDEX reads_by_table ON reads (table_id);
