"""Builds tables in Eddyline and in DuckDB by applying the same writes and changes to both."""

from collections.abc import Sequence
from random import Random
from typing import Any

import duckdb
import pyarrow as pa

from agreement import rows
from agreement.rows import Row
from harness.client import Client
from harness.exchange import Request

BLOOM = [{"column": "tag", "type": "bloom"}]
SPECS: dict[str, dict[str, Any]] = {
    "events": {"clusterBy": ["seen"], "indexes": BLOOM},
    "archive": {},
    "accounts": {"primaryKey": ["id"], "versionColumn": "revision", "indexes": BLOOM},
    "devices": {"primaryKey": ["id"], "clusterBy": ["grade", "score"]},
}
TABLES = tuple(SPECS)
KEYED_TABLES = tuple(name for name, spec in SPECS.items() if "primaryKey" in spec)
# `create` leaves all rows of this table in files, and none in its log.
CONVERTED_TABLE = "archive"

ROWS_PER_APPEND = 250
STREAM = "history"


class Twin:
    """A table that exists in both Eddyline and DuckDB. DuckDB's copy holds only the newest version of each key."""

    def __init__(self, api: Client, reference: duckdb.DuckDBPyConnection, name: str, random: Random) -> None:
        self._api = api
        self._reference = reference
        self._name = name
        self._random = random
        self._columns = list(rows.COLUMNS)
        self._unused_ids = random.sample(range(rows.IDS), rows.IDS)
        # Revisions are unique and shuffled, so that many versions of a key arrive after a newer version.
        self._unused_revisions = random.sample(range(10 * rows.IDS), 10 * rows.IDS)
        # Maps each id to its newest revision, even if that revision deleted the row.
        self._newest_revisions: dict[int, int] = {}

        self._put_spec()
        api.put_stream(name, STREAM)
        columns = ", ".join(f"{column.name} {column.duckdb_type}" for column in self._columns)
        reference.execute(f"CREATE TABLE {name} ({columns})")

    def add_column(self) -> None:
        self._columns.append(rows.ADDED)
        self._put_spec()
        self._reference.execute(f"ALTER TABLE {self._name} ADD COLUMN {rows.ADDED.name} {rows.ADDED.duckdb_type}")

    def write(self, new_rows: int) -> None:
        """Appends `new_rows` rows.

        In a table with a primary key, it also replaces or deletes some rows, new and old.
        """
        ids = [self._unused_ids.pop() for _ in range(new_rows)]
        changes = [self._change(row_id, "upsert") for row_id in ids]
        if self._name in KEYED_TABLES:
            for row_id in self._random.choices([*self._newest_revisions, *ids], k=new_rows // 2):
                changes.append(self._change(row_id, self._random.choice(("upsert", "upsert", "delete"))))
        for first in range(0, len(changes), ROWS_PER_APPEND):
            self._append(changes[first : first + ROWS_PER_APPEND])
        self._apply_to_reference(changes)

    def execute(self, statement: str) -> None:
        """Runs a DELETE or an UPDATE on both systems. In Eddyline, this also converts the log into files."""
        ((changed,),) = self._reference.execute(statement).fetchall()
        assert self._api.column(statement) == [changed], statement

    def _put_spec(self) -> None:
        columns = [{"name": column.name, "type": column.eddyline_type} for column in self._columns]
        self._api.put_table(self._name, {"columns": columns, **SPECS[self._name]})

    def _change(self, row_id: int, change_type: str) -> Row:
        revision = self._unused_revisions.pop()
        values = rows.row(self._random, row_id, revision) if change_type == "upsert" else {}
        return {**values, "id": row_id, "revision": revision, "_change_type": change_type}

    def _as_arrow(self, changes: Sequence[Row], with_change_type: bool) -> pa.Table:
        fields = [(column.name, column.arrow_type) for column in self._columns]
        if with_change_type:
            fields.append(("_change_type", pa.string()))
        return pa.Table.from_pylist(changes, pa.schema(fields))

    def _append(self, changes: Sequence[Row]) -> None:
        table, body = self._as_arrow(changes, self._name in KEYED_TABLES), pa.BufferOutputStream()
        with pa.ipc.new_stream(body, table.schema) as writer:
            writer.write_table(table)
        headers = {"content-type": "application/vnd.apache.arrow.stream"}
        path = f"/v1/tables/{self._name}/streams/{STREAM}/rows"
        self._api.send(Request("POST", path, headers, body.getvalue().to_pybytes()))

    def _apply_to_reference(self, changes: Sequence[Row]) -> None:
        has_versions = "versionColumn" in SPECS[self._name]
        winners: dict[int, Row] = {}
        for change in changes:
            if not has_versions or change["revision"] > self._newest_revisions.get(change["id"], -1):
                self._newest_revisions[change["id"]] = change["revision"]
                winners[change["id"]] = change
        self._reference.execute(f"DELETE FROM {self._name} WHERE list_contains(?, id)", [list(winners)])
        upserts = [change for change in winners.values() if change["_change_type"] == "upsert"]
        self._reference.from_arrow(self._as_arrow(upserts, with_change_type=False)).insert_into(self._name)


def create(api: Client, reference: duckdb.DuckDBPyConnection, seed: int) -> None:
    """Creates and fills every table in both systems.

    Eddyline's rows end up in merged files, in files written before and after a column was added, and in logs. Some of
    the rows in files are masked.
    """
    for name in TABLES:
        random = Random(f"{seed} {name}")
        twin = Twin(api, reference, name, random)
        twin.write(random.randint(2_000, 3_000))
        api.optimize(name)
        twin.write(random.randint(300, 900))
        twin.add_column()
        twin.write(random.randint(300, 900))
        twin.execute(f"DELETE FROM {name} WHERE id % 11 = {random.randrange(11)} OR score BETWEEN 95 AND 99")
        twin.write(random.randint(100, 400))
        changes = "score = score + 0.5, note = title, added = grade, kind = NULL"
        twin.execute(f"UPDATE {name} SET {changes} WHERE grade = {random.choice(rows.GRADES)}")
        if name != CONVERTED_TABLE:
            twin.write(random.randint(300, 800))
