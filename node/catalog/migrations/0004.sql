CREATE TABLE views (
    id BIGINT PRIMARY KEY,
    name TEXT NOT NULL,
    folded_name TEXT NOT NULL UNIQUE,
    definition TEXT NOT NULL
);

-- By name, so that a table can be claimed before it exists.
CREATE TABLE managers (
    folded_name TEXT PRIMARY KEY,
    manager TEXT NOT NULL
);
