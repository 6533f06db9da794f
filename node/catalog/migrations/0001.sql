-- Both databases run this text; BYTES stands for BLOB or BYTEA. Times are milliseconds on the database's clock.

CREATE TABLE identity (
    catalog_id TEXT NOT NULL,
    node_secret TEXT NOT NULL,
    -- Every id comes from this counter, so none is ever used twice.
    last_id BIGINT NOT NULL,
    -- The value of last_id that the store's marker holds.
    marked_id BIGINT NOT NULL
);

CREATE TABLE servers (
    id BIGINT PRIMARY KEY,
    url TEXT NOT NULL,
    takes_streams BIGINT NOT NULL,
    bytes_per_second BIGINT NOT NULL,
    heartbeat_at BIGINT NOT NULL,
    -- When the server's oldest running reader began.
    pinned_since BIGINT NOT NULL
);

CREATE TABLE tables (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    folded_name TEXT NOT NULL UNIQUE,
    spec TEXT NOT NULL,
    stored_columns TEXT NOT NULL,
    wrapped_key BYTES,
    spec_version BIGINT NOT NULL,
    schema_version BIGINT NOT NULL,
    dropping BIGINT NOT NULL DEFAULT 0,
    -- The rows of every fragment that was ever closed, and those of them that were discarded since.
    acknowledged_rows BIGINT NOT NULL DEFAULT 0,
    removed_rows BIGINT NOT NULL DEFAULT 0,
    -- Grows with every change under the table, and files_revision with every change to its visible files.
    revision BIGINT NOT NULL DEFAULT 0,
    files_revision BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE streams (
    id BIGINT PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    name TEXT NOT NULL,
    stream_type TEXT NOT NULL,
    state TEXT NOT NULL,
    ttl_millis BIGINT,
    active_at BIGINT NOT NULL,
    next_offset BIGINT NOT NULL DEFAULT 0,
    flushed_rows BIGINT NOT NULL DEFAULT 0,
    last_checkpoint BYTES,
    server_id BIGINT,
    streamlet_id BIGINT,
    UNIQUE (table_id, name)
);
CREATE INDEX streams_by_streamlet ON streams (streamlet_id) WHERE streamlet_id IS NOT NULL;
CREATE INDEX streams_by_server ON streams (server_id) WHERE server_id IS NOT NULL;
CREATE INDEX streams_that_expire ON streams ((active_at + ttl_millis))
    WHERE ttl_millis IS NOT NULL AND state IN ('open', 'finalized');

-- Only unsealed streamlets: a sealed one lives on as its fragments.
CREATE TABLE streamlets (
    id BIGINT PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    server_id BIGINT NOT NULL,
    stream_id BIGINT,
    spec_version BIGINT NOT NULL,
    sealing BIGINT NOT NULL DEFAULT 0,
    entries BIGINT NOT NULL DEFAULT 0,
    closed_entries BIGINT NOT NULL DEFAULT 0
);

CREATE TABLE fragments (
    streamlet_id BIGINT NOT NULL,
    first_entry BIGINT NOT NULL,
    end_entry BIGINT NOT NULL,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    row_count BIGINT NOT NULL,
    stored_bytes BIGINT NOT NULL,
    decoded_bytes BIGINT NOT NULL,
    -- For a buffered or pending stream: the offsets that are neither converted nor discarded.
    from_offset BIGINT,
    to_offset BIGINT,
    -- The stream whose flush or commit still decides which of them are visible.
    held_by BIGINT,
    closed_at BIGINT NOT NULL,
    lease_id BIGINT,
    retry_at BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (streamlet_id, first_entry)
);
CREATE INDEX fragments_by_table ON fragments (table_id);

CREATE TABLE files (
    id BIGINT PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    row_count BIGINT NOT NULL,
    stored_bytes BIGINT NOT NULL,
    decoded_bytes BIGINT NOT NULL,
    -- The pending stream whose commit makes the file visible.
    held_by BIGINT,
    lease_id BIGINT,
    retry_at BIGINT NOT NULL DEFAULT 0,
    summary BYTES NOT NULL
);
CREATE INDEX files_by_table ON files (table_id);

-- A lease's id is the id of the file that it may publish, so the file's name is registered before it is written.
CREATE TABLE leases (
    id BIGINT PRIMARY KEY,
    table_id BIGINT NOT NULL REFERENCES tables (id),
    server_id BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);

-- A file when the entry range is empty, otherwise those entries of a streamlet.
CREATE TABLE garbage (
    object_id BIGINT NOT NULL,
    first_entry BIGINT NOT NULL,
    end_entry BIGINT NOT NULL,
    table_id BIGINT NOT NULL,
    retired_at BIGINT NOT NULL,
    PRIMARY KEY (object_id, first_entry)
);
