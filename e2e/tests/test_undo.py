"""A mistake can be undone within its window, and what it removed leaves the store afterwards."""

import io
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet
import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, command_line
from harness.credentials import token_of, write_key, write_tokens
from harness.node import Node
from harness.sql_clients import PG_LISTEN, connect, failure, rows, url_of
from harness.waiting import wait_until

COLUMNS = [{"name": name, "type": kind} for name, kind in (("k", "int64"), ("v", "string"), ("at", "timestamp"))]
PLAIN = {"columns": COLUMNS}
KEYED = PLAIN | {"primaryKey": ["k"]}
ENCRYPTED = KEYED | {"encryption": {"key": "first"}}
DELETE, UPDATE, TRUNCATE = "DELETE FROM t WHERE k < 4", "UPDATE t SET v = 'wrong' WHERE k < 4", "TRUNCATE t"
DROP_COLUMN = "ALTER TABLE t DROP COLUMN v"
GRANTS: dict[str, dict[str, Any]] = {
    **{rights: {"rights": rights} for rights in ("admin", "write", "append", "read")},
    "colleague": {"rights": "write"},
    "stranger": {"rights": "admin", "tables": ["other"]},
}
# With these flags, files are converted and merged almost at once.
EAGER = {"--fragment-age": "100ms", "--idle-after": "100ms", "--garbage-grace": "1s"}
# This value sorts before all others, so zones hold it too.
SECRET = "a-secret-9d2c"

plain_and_encrypted = pytest.mark.parametrize("spec", [PLAIN, ENCRYPTED], ids=["plain", "encrypted"])
plain_and_keyed = pytest.mark.parametrize("spec", [PLAIN, KEYED], ids=["plain", "keyed"])
each_statement = pytest.mark.parametrize("sql", [DELETE, UPDATE, TRUNCATE], ids=["delete", "update", "truncate"])


def running(binary: Path, directory: Path, *flags: str) -> Iterator[Node]:
    write_key(directory / "keys", "first")
    write_tokens(directory / "tokens.yaml", GRANTS)
    secured = {"--keys": str(directory / "keys"), "--tokens": str(directory / "tokens.yaml")}
    with Node(binary, directory, *flags, *command_line(PATIENT | secured)) as node:
        yield node
        assert "panicked" not in node.log()


@pytest.fixture(scope="module")
def still_node(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    flags = ("--role", "stream-server", *PG_LISTEN, *command_line(STILL))
    yield from running(binary, tmp_path_factory.mktemp("still"), *flags)


@pytest.fixture(scope="module")
def eager_node(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    yield from running(binary, tmp_path_factory.mktemp("eager"), *command_line(EAGER))


def admin_of(node: Node) -> Iterator[Client]:
    """Yields a client, and afterwards purges `t`, both live and dropped."""
    client = Client(node.url, token_of("admin"))
    yield client
    if client.column("SELECT name FROM system.tables"):
        purge(client)
    if mutations(client):
        purge(client)


@pytest.fixture
def client(still_node: Node) -> Iterator[Client]:
    """A client of a node that runs no background job."""
    yield from admin_of(still_node)


@pytest.fixture
def eager(eager_node: Node) -> Iterator[Client]:
    yield from admin_of(eager_node)


def purge(client: Client) -> None:
    client.call("DELETE", "/v1/tables/t?purge=true")


def mutations(client: Client) -> list[str]:
    return sorted(client.column("SELECT id FROM system.mutations"), key=int)


def mutate(client: Client, sql: str) -> str:
    """Runs the statement, and returns the id of its mutation."""
    earlier = mutations(client)
    client.execute(sql)
    (new,) = set(mutations(client)) - set(earlier)
    return new


def undo(client: Client, mutation: str) -> int:
    return client.change(f"UNDO MUTATION '{mutation}'")


def why_not(client: Client, mutation: str) -> str:
    error = refusal(lambda: undo(client, mutation))
    assert error.code == "invalid_query", error
    return error.message


def numbered(keys: Iterable[int]) -> list[tuple[int, str]]:
    return [(k, f"row {k}") for k in keys]


def append(client: Client, keys: Iterable[int], stream: str | None = None, offset: int | None = None) -> None:
    client.append("t", stream, [{"k": k, "v": v} for k, v in numbered(keys)], offset)


def create(client: Client, spec: dict[str, Any] = PLAIN) -> None:
    client.put_table("t", spec)
    append(client, range(10))


def content(client: Client) -> list[tuple[Any, ...]]:
    found = client.query("SELECT k, v FROM t ORDER BY k, v")
    assert client.count("t") == len(found)
    return found


def convert(client: Client) -> None:
    assert client.change("DELETE FROM t WHERE false") == 0


def wait_until_merged(client: Client) -> None:
    state = "SELECT files, log_rows, removed_rows, unsettled_rows FROM system.tables"
    wait_until(lambda: client.query(state) == [(1, 0, 0, 0)], "the table to be merged into one file")


def retain(period: str) -> str:
    return f"ALTER TABLE t SET (retention.column = 'at', retention.period = '{period}')"


def append_aged(client: Client, *days: int) -> None:
    """Each row's key is its age in days."""
    now = datetime.now(UTC)
    client.append("t", None, [{"k": k, "v": v, "at": (now - timedelta(days=k)).isoformat()} for k, v in numbered(days)])


@plain_and_encrypted
@each_statement
def test_undo_keeps_later_appends_and_outlasts_merges(eager: Client, spec: dict[str, Any], sql: str) -> None:
    create(eager, spec)
    mistake = mutate(eager, sql)
    left = {DELETE: numbered(range(4, 10)), UPDATE: [(k, "wrong") for k in range(4)] + numbered(range(4, 10))}
    append(eager, range(10, 20))
    wait_until_merged(eager)
    append(eager, [20])
    assert content(eager) == left.get(sql, []) + numbered(range(10, 21))

    assert undo(eager, mistake) == (10 if sql == TRUNCATE else 4)

    assert content(eager) == numbered(range(21))
    assert mutations(eager) == []
    eager.optimize("t")
    assert content(eager) == numbered(range(21))
    eager.verify("t")


@each_statement
def test_later_upsert_and_delete_win_over_rows_that_come_back(client: Client, sql: str) -> None:
    create(client, KEYED)
    mistake = mutate(client, sql)
    client.append("t", None, [{"k": 0, "v": "in a file"}])
    convert(client)
    client.append("t", None, [{"k": 1, "v": "in the log"}, {"k": 2, "_change_type": "delete"}])

    undo(client, mistake)

    expected = [(0, "in a file"), (1, "in the log"), *numbered(range(3, 10))]
    assert content(client) == expected
    client.optimize("t")
    assert content(client) == expected
    client.verify("t")


def test_truncate_and_its_undo_count_each_key_once(client: Client) -> None:
    create(client, KEYED)
    client.optimize("t")
    for _ in range(2):
        append(client, range(5, 15))
    client.append("t", None, [{"k": k, "_change_type": "delete"} for k in (0, 14, 99)])
    left = content(client)
    assert len(left) == 13

    mistake = mutate(client, TRUNCATE)

    assert client.column("SELECT rows FROM system.mutations") == [13]
    assert undo(client, mistake) == 13
    assert content(client) == left


@pytest.mark.parametrize("is_converted", [False, True], ids=["in the log", "in a file"])
def test_version_that_lost_to_a_tombstone_stays_lost(client: Client, is_converted: bool) -> None:
    client.put_table("t", KEYED | {"versionColumn": "at"})
    client.put_stream("t", "s")
    client.append("t", "s", [{"k": 1, "v": "deleted", "at": "2026-03-01"}])
    mistake = mutate(client, DELETE)
    client.append("t", "s", [{"k": 1, "v": "sent again", "at": "2026-03-01"}])
    if is_converted:
        convert(client)

    undo(client, mistake)

    assert content(client) == [(1, "deleted")]
    client.verify("t")


@plain_and_keyed
def test_later_statement_on_other_rows_stays_and_misses_those_that_come_back(
    client: Client, spec: dict[str, Any]
) -> None:
    create(client, spec)
    mistake = mutate(client, DELETE)
    assert client.change("UPDATE t SET v = 'later'") == 6

    assert undo(client, mistake) == 4

    assert content(client) == numbered(range(4)) + [(k, "later") for k in range(4, 10)]
    client.verify("t")


@plain_and_encrypted
def test_mutation_is_listed_until_it_is_undone(client: Client, spec: dict[str, Any]) -> None:
    create(client, spec)
    assert client.change("DELETE FROM t WHERE k > 99") == 0
    mistake = mutate(replace(client, token=token_of("write")), DELETE)

    (listed,) = client.query("SELECT id, table_name, caller, sql, rows, finished_at, undo_until FROM system.mutations")
    assert listed[:5] == (mistake, "t", "write", DELETE, 4)
    assert datetime.fromisoformat(listed[6]) - datetime.fromisoformat(listed[5]) == timedelta(days=1)

    undo(client, mistake)
    assert mutations(client) == []
    for unknown in (mistake, "0", "latest"):
        assert "there is no mutation" in why_not(client, unknown)
    assert content(client) == numbered(range(10))


@plain_and_keyed
@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        (DELETE, TRUNCATE, "truncated the table"),
        (UPDATE, "UPDATE t SET v = 'again' WHERE k IN (3, 4)", "the same rows"),
        (UPDATE, "DELETE FROM t WHERE k IN (3, 4)", "the same rows"),
    ],
    ids=["truncate", "update", "delete"],
)
def test_conflicting_mutation_must_be_undone_first(
    client: Client, spec: dict[str, Any], first: str, second: str, reason: str
) -> None:
    create(client, spec)
    earlier, later = mutate(client, first), mutate(client, second)
    before = content(client)

    message = why_not(client, earlier)
    assert f"it cannot be undone, because mutation {later}" in message and reason in message
    assert content(client) == before

    undo(client, later)
    undo(client, earlier)
    assert content(client) == numbered(range(10))
    client.verify("t")


@pytest.mark.parametrize("sql", [DELETE, UPDATE], ids=["delete", "update"])
def test_undo_is_refused_once_a_patch_has_built_on_its_rows(client: Client, sql: str) -> None:
    create(client, KEYED)
    mistake = mutate(client, sql)
    client.append("t", None, [{"k": 1, "at": "2026-03-01", "_change_type": "patch"}])
    convert(client)
    before = content(client)

    assert "patched since" in why_not(client, mistake)
    assert content(client) == before


def test_window_of_zero_turns_undo_off(client: Client) -> None:
    create(client, PLAIN | {"undoWindow": "0s"})
    for sql in (UPDATE, DELETE, TRUNCATE, DROP_COLUMN, retain("1d"), "DROP TABLE t"):
        client.execute(sql)
        assert mutations(client) == [], sql
    assert refusal(lambda: client.execute("UNDROP TABLE t")).code == "table_not_found"


def test_window_fits_within_erasure_and_tombstone_retention(client: Client) -> None:
    error = refusal(lambda: client.put_table("t", KEYED | {"undoWindow": "2d", "eraseWithin": "3d"}))
    assert error.code == "invalid_request" and "half of eraseWithin" in error.message

    create(client, KEYED | {"undoWindow": "3d"})
    client.execute(DELETE)
    for options, hours in (({"undoWindow": "3d"}, 72), ({"eraseWithin": "10h"}, 5), ({"tombstoneRetention": "2h"}, 2)):
        client.put_table("t", KEYED | options)
        ((finished, until),) = client.query("SELECT finished_at, undo_until FROM system.mutations")
        assert datetime.fromisoformat(until) - datetime.fromisoformat(finished) == timedelta(hours=hours)


@plain_and_encrypted
def test_undrop_brings_back_rows_streams_and_offsets(client: Client, spec: dict[str, Any]) -> None:
    create(client, spec)
    mistake = mutate(client, DELETE)
    for stream in ("committed", "buffered", "pending"):
        client.put_stream("t", stream, stream)
    client.append("t", "committed", [{"k": 10, "v": "row 10"}], offset=0, checkpoint="line 1")
    append(client, [11, 13], "buffered", 0)
    client.flush("t", "buffered", 0)
    append(client, [14], "pending", 0)
    streams = "SELECT name, type, state, next_offset, visible_rows, checkpoint FROM system.streams ORDER BY name"
    before = client.table("t")["spec"], client.query(streams), content(client)

    client.drop_table("t")
    assert refusal(lambda: client.count("t")).code == "table_not_found"
    assert refusal(lambda: append(client, [12], "committed", 1)).code == "table_not_found"
    assert (client.query(streams), client.query("SELECT name FROM system.tables")) == ([], [])
    assert "UNDROP it first" in why_not(client, mistake)
    client.execute("UNDROP TABLE t")

    assert (client.table("t")["spec"], client.query(streams), content(client)) == before
    assert refusal(lambda: append(client, [10], "committed", 0)).details["expectedOffset"] == 1
    append(client, [12], "committed", 1)
    client.flush("t", "buffered", 1)
    client.finalize("t", "pending")
    client.commit("t", ["pending"])
    undo(client, mistake)
    assert content(client) == numbered(range(15))
    client.verify("t")


def test_undrop_needs_the_name_and_takes_the_last_table_that_had_it(client: Client) -> None:
    create(client)
    first_drop = mutate(client, "DROP TABLE t")
    client.put_table("t", PLAIN)
    append(client, [77])

    assert "already" in refusal(lambda: client.execute("UNDROP TABLE t")).message
    client.drop_table("t")
    client.execute("UNDROP TABLE t")
    assert content(client) == numbered([77])

    # A purge takes only the live table.
    purge(client)
    undo(client, first_drop)
    assert content(client) == numbered(range(10))


def test_view_that_was_dropped_with_its_table_stays_dropped(client: Client) -> None:
    create(client)
    for sql in ("CREATE VIEW keys AS SELECT k FROM t", "DROP TABLE t CASCADE", "UNDROP TABLE t"):
        client.execute(sql)
    assert client.count("t") == 10
    assert refusal(lambda: client.count("keys")).code == "table_not_found"


@pytest.mark.parametrize("is_dropped", [False, True], ids=["live", "dropped"])
def test_purged_table_cannot_be_brought_back(client: Client, is_dropped: bool) -> None:
    create(client)
    client.execute(DELETE)
    if is_dropped:
        client.drop_table("t")

    purge(client)

    assert mutations(client) == []
    assert refusal(lambda: client.execute("UNDROP TABLE t")).code == "table_not_found"
    assert refusal(lambda: purge(client)).code == "table_not_found"


@plain_and_encrypted
def test_dropped_column_comes_back_after_a_merge(eager: Client, spec: dict[str, Any]) -> None:
    indexes = [{"column": "v", "type": "bloom"}]
    create(eager, spec | {"columns": [COLUMNS[0], COLUMNS[1] | {"nullable": False}, COLUMNS[2]], "indexes": indexes})
    mistake = mutate(eager, DROP_COLUMN)
    eager.append("t", None, [{"k": k} for k in range(10, 20)])
    wait_until_merged(eager)

    undo(eager, mistake)

    assert content(eager) == numbered(range(10)) + [(k, None) for k in range(10, 20)]
    assert eager.column("SELECT k FROM t WHERE v = 'row 7'") == [7]
    assert eager.query("SELECT name, nullable FROM system.columns ORDER BY position")[1] == ("v", True)
    assert eager.table("t")["spec"]["indexes"] == indexes
    eager.verify("t")


@plain_and_keyed
def test_dropped_column_comes_back_in_rows_that_were_changed_meanwhile(client: Client, spec: dict[str, Any]) -> None:
    create(client, spec)
    mistake = mutate(client, DROP_COLUMN)
    client.execute("UPDATE t SET at = '2026-03-01' WHERE k > 7")
    deletion = mutate(client, DELETE)

    undo(client, mistake)
    undo(client, deletion)

    assert content(client) == numbered(range(10))
    assert client.column("SELECT k FROM t WHERE at IS NOT NULL ORDER BY k") == [8, 9]


def test_dropped_column_needs_its_name_back(client: Client) -> None:
    create(client)
    mistake = mutate(client, DROP_COLUMN)
    client.execute("ALTER TABLE t ADD COLUMN v bigint DEFAULT 5")

    assert 'new column "v"' in why_not(client, mistake)

    client.execute("ALTER TABLE t RENAME COLUMN v TO w")
    undo(client, mistake)
    assert client.query("SELECT k, v, w FROM t ORDER BY k") == [(k, v, 5) for k, v in numbered(range(10))]


@plain_and_encrypted
def test_shortened_retention_is_undone_step_by_step(client: Client, spec: dict[str, Any]) -> None:
    client.put_table("t", spec | {"retention": {"column": "at", "period": "30d"}})
    append_aged(client, 0, 5, 20, 40)
    steps = []
    for period, left in (("10d", [0, 5]), ("2d", [0])):
        steps.append(mutate(client, retain(period)))
        # Any DELETE removes the expired rows.
        convert(client)
        assert (content(client), client.status("t")["rows"]) == (numbered(left), len(left))
    append_aged(client, 1)

    assert f"mutation {steps[1]} shortened it again" in why_not(client, steps[0])
    for step, period, left in ((steps[1], "10d", [0, 1, 5]), (steps[0], "30d", [0, 1, 5, 20])):
        undo(client, step)
        assert client.table("t")["spec"]["retention"] == {"column": "at", "period": period}
        assert content(client) == numbered(left)
    client.verify("t")


def test_new_retention_is_undone_after_a_job_has_removed_the_rows(eager: Client) -> None:
    eager.put_table("t", PLAIN)
    append_aged(eager, 0, 5, 20)
    mistake = mutate(eager, retain("2d"))
    wait_until(lambda: eager.column("SELECT stored_rows FROM system.files") == [1], "the expired rows to be removed")

    assert undo(eager, mistake) == 2

    assert "retention" not in eager.table("t")["spec"]
    assert content(eager) == numbered([0, 5, 20])


def stored_paths(node: Node) -> set[Path]:
    # Unlike `rglob`, this bears with a folder that vanishes.
    return {Path(folder, name) for folder, _, names in os.walk(node.data_dir) for name in names}


def places_with_secret(node: Node) -> set[str]:
    found = set()
    for path in stored_paths(node):
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            continue
        # An earlier test may have left an encrypted file, which ends otherwise.
        if path.suffix == ".parquet" and data.endswith(b"PAR1"):
            data += str(pyarrow.parquet.read_table(io.BytesIO(data)).to_pydict()).encode()
        # A log is compressed, so each counts as holding the secret.
        if SECRET.encode() in data or path.suffix == ".log":
            found.add(path.suffix)
    return found


@pytest.mark.parametrize("end", ["window", "optimize"])
@pytest.mark.parametrize("sql", [f"DELETE FROM t WHERE v = '{SECRET}'", DROP_COLUMN], ids=["row", "column"])
def test_removed_value_leaves_the_store_when_undo_ends(eager: Client, eager_node: Node, sql: str, end: str) -> None:
    eager.put_table("t", PLAIN)
    eager.append("t", None, [{"k": 0, "v": SECRET}])
    eager.execute(TRUNCATE)
    eager.append("t", None, [{"k": 0, "v": SECRET}, {"k": 1, "v": "row 1"}])
    convert(eager)
    mistake = mutate(eager, sql)
    wait_until(lambda: ".parquet" in places_with_secret(eager_node), "the search to find the value")

    if end == "window":
        eager.call("PATCH", "/v1/tables/t", {"undoWindow": "1s"})
    else:
        eager.optimize("t")
        assert mutations(eager) == []

    wait_until(lambda: not places_with_secret(eager_node), "the value to be erased")
    assert "there is no mutation" in why_not(eager, mistake)


@pytest.mark.parametrize("end", ["window", "purge"])
def test_dropped_table_leaves_the_store_when_undo_ends(eager: Client, eager_node: Node, end: str) -> None:
    eager.put_table("t", PLAIN | {"undoWindow": "1s" if end == "window" else "1d"})
    eager.append("t", None, [{"k": 0, "v": SECRET}])
    convert(eager)
    assert ".parquet" in places_with_secret(eager_node)

    eager.drop_table("t")
    if end == "purge":
        purge(eager)

    wait_until(lambda: not places_with_secret(eager_node), "the table to be erased")
    assert refusal(lambda: eager.execute("UNDROP TABLE t")).code == "table_not_found"


def test_undo_costs_only_the_removed_rows(client: Client, still_node: Node) -> None:
    client.put_table("t", PLAIN)
    append(client, range(2_000))
    convert(client)

    def rows_written_by(sql: str) -> int:
        earlier = stored_paths(still_node)
        client.execute(sql)
        written = [path for path in stored_paths(still_node) - earlier if path.suffix == ".parquet"]
        return sum(pyarrow.parquet.read_metadata(path).num_rows for path in written)

    assert rows_written_by(DELETE) == 4
    # Both the old values and the new ones.
    assert rows_written_by("UPDATE t SET v = 'wrong' WHERE k >= 1997") == 2 * 3
    assert rows_written_by(TRUNCATE) == 0
    for mutation in reversed(mutations(client)):
        assert rows_written_by(f"UNDO MUTATION '{mutation}'") == 0
    assert content(client) == numbered(range(2_000))


def test_undo_needs_the_rights_that_the_mistake_needed(client: Client) -> None:
    callers = {name: replace(client, token=token_of(name)) for name in GRANTS}
    create(client)
    deletion, column = mutate(callers["write"], DELETE), mutate(client, DROP_COLUMN)

    listed = f"SELECT caller, sql FROM system.mutations WHERE id = '{deletion}'"
    for name, sql in (("admin", DELETE), ("write", DELETE), ("colleague", None), ("read", None)):
        assert callers[name].query(listed) == [("write", sql)], name
    assert mutations(callers["stranger"]) == []
    assert "there is no mutation" in why_not(callers["stranger"], deletion)
    for name, mutation in (("read", deletion), ("append", deletion), ("write", column)):
        assert refusal(partial(undo, callers[name], mutation)).code == "forbidden", name
    assert undo(callers["colleague"], deletion) == 4
    undo(client, column)

    drop = mutate(client, "DROP TABLE t")
    assert refusal(lambda: undo(callers["write"], drop)).code == "forbidden"
    for name in ("write", "stranger"):
        assert refusal(partial(callers[name].execute, "UNDROP TABLE t")).code == "forbidden"
        assert refusal(partial(purge, callers[name])).code == "forbidden"
    client.execute("UNDROP TABLE t")
    assert content(client) == numbered(range(10))


def test_undo_through_postgresqls_protocol(client: Client, still_node: Node) -> None:
    create(client)
    with connect(url_of(still_node, token_of("admin"))) as connection:
        connection.execute("UPDATE t SET v = %s WHERE k < %s", ("wrong", 4))
        connection.execute(b"TRUNCATE t")
        (update, changed), (truncate, removed) = rows(connection, "SELECT id, rows FROM system.mutations ORDER BY rows")
        assert (changed, removed) == (4, 10)

        assert failure(connection, "UNDO MUTATION %s", update).sqlstate == "55006"
        connection.execute("SET default_transaction_read_only = on")
        assert failure(connection, "UNDO MUTATION %s", truncate).sqlstate == "25006"
        connection.execute("SET default_transaction_read_only = off")
        connection.execute(f"UNDO MUTATION '{truncate}'".encode())
        connection.execute("UNDO MUTATION %s", (update,))
        assert failure(connection, "UNDO MUTATION %s", update).sqlstate == "42704"

        connection.execute("DROP TABLE t")
        assert connection.execute("UNDROP TABLE t").statusmessage == "UNDROP TABLE"
        assert failure(connection, "UNDROP TABLE t").sqlstate == "42P01"
        assert rows(connection, "SELECT k, v FROM t ORDER BY k") == numbered(range(10))
