"""Deleted and expired rows stay away, and leave the store by themselves."""

import io
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import pytest

from harness.client import Client
from harness.cluster import BRISK, STILL, command_line
from harness.node import Node
from harness.waiting import wait_until

COLUMNS = [{"name": name, "type": kind} for name, kind in (("name", "string"), ("at", "timestamp"), ("n", "int64"))]
RETENTION = {"retention": {"column": "at", "period": "1h"}}
VERSIONED = {"columns": COLUMNS, "primaryKey": ["name"], "versionColumn": "n"}
# This value sorts before all others, so it is also stored as the minimum of every zone that covers it.
SECRET = "a-secret-5e1f"


def ago(**time: float) -> str:
    return (datetime.now(UTC) - timedelta(**time)).isoformat()


@pytest.fixture
def still(binary: Path, tmp_path: Path) -> Iterator[Client]:
    """A node that runs no background job."""
    with Node(binary, tmp_path, "--role", "stream-server", *command_line(STILL)) as node:
        yield Client(node.url)


def convert(client: Client) -> None:
    assert client.change("DELETE FROM t WHERE false") == 0


@pytest.mark.parametrize("in_files", [False, True], ids=["log", "files"])
@pytest.mark.parametrize("key", [{}, {"primaryKey": ["name"]}], ids=["plain", "keyed"])
def test_no_query_or_read_returns_an_expired_row(still: Client, in_files: bool, key: dict[str, Any]) -> None:
    spec = {"columns": COLUMNS, "clusterBy": ["at"], **key}
    still.put_table("t", spec)
    still.append("t", None, [{"name": "old", "at": ago(hours=2), "n": 0}, {"name": "timeless", "n": 2}])
    still.append("t", None, [{"name": "new", "at": ago(minutes=1), "n": 1}])
    if in_files:
        convert(still)
    still.put_table("t", spec | RETENTION)

    assert still.count("t") == 2
    assert still.column("SELECT name FROM t ORDER BY at LIMIT 1") == ["new"]
    assert still.column("SELECT name FROM t WHERE 2 / n > 0 ORDER BY n") == ["new", "timeless"]
    assert still.column("SELECT name FROM t WHERE n < 1") == []
    assert still.column("SELECT min_key FROM system.files") == [None] * in_files
    part = pyarrow.ipc.open_stream(still.read_part("t", still.open_read("t")["id"], 0)).read_all()
    assert sorted(part["name"].to_pylist()) == ["new", "timeless"]

    # Retention has only hidden the old row so far. Removing the retention must bring it back, whatever was cached.
    still.put_table("t", spec)
    assert still.column("SELECT name FROM t WHERE n < 1") == ["old"]


@pytest.mark.parametrize("key", [{}, {"primaryKey": ["name"]}], ids=["plain", "keyed"])
@pytest.mark.parametrize("sql", ["DELETE FROM t WHERE n < 2", "UPDATE t SET n = 9 WHERE n < 2"])
def test_expired_row_that_a_change_passed_over_never_returns(still: Client, key: dict[str, Any], sql: str) -> None:
    spec = {"columns": COLUMNS, **key}
    still.put_table("t", spec | RETENTION)
    still.append("t", None, [{"name": str(n), "at": ago(hours=0 if n else 2), "n": n} for n in range(3)])
    assert still.change(sql) == 1
    still.put_table("t", spec)
    assert still.column("SELECT n FROM t WHERE n < 9") == [2]


def test_expired_row_takes_no_later_row_of_the_same_version_with_it(still: Client) -> None:
    still.put_table("t", VERSIONED | RETENTION)
    for at in (ago(hours=2), ago(minutes=1)):
        still.append("t", None, [{"name": "a", "at": at, "n": 1}, {"name": "b", "n": 1}])
        still.change("DELETE FROM t WHERE name = 'b'")
    assert still.column("SELECT name FROM t") == ["a"]


def test_expired_rows_take_no_place_in_a_top_n_through_a_projection(still: Client) -> None:
    projections = [{"name": "by_n", "clusterBy": ["n"]}]
    spec = {"columns": COLUMNS, "clusterBy": ["name"], "projections": projections}
    still.put_table("t", spec)
    old, new = ago(hours=2), ago(minutes=1)
    still.append(
        "t", None, [{"name": str(n * 7 % 100), "at": old if n < 20_000 else new, "n": n} for n in range(40_000)]
    )
    convert(still)
    still.put_table("t", spec | RETENTION)
    assert still.column("SELECT n FROM t ORDER BY n LIMIT 2") == [20_000, 20_001]


def test_expired_version_does_not_uncover_an_older_one(still: Client) -> None:
    still.put_table("t", VERSIONED | RETENTION)
    still.append("t", None, [{"name": "a", "at": ago(minutes=1), "n": 1}, {"name": "a", "at": ago(hours=2), "n": 2}])
    assert still.count("t") == 0
    assert still.column("SELECT n FROM t WHERE name = 'a'") == []


def test_deleted_row_does_not_return_with_the_same_version(still: Client) -> None:
    still.put_table("t", VERSIONED)
    still.put_stream("t", "s")
    still.append("t", "s", [{"name": "a", "n": 5}, {"name": "b", "n": 5}])
    assert still.change("DELETE FROM t WHERE name = 'a'") == 1
    # Unlike `a`, the row `b` is deleted by an appended tombstone. It must be able to return with the same version,
    # because a source may delete and reinsert a row under one version.
    still.append("t", "s", [{"name": "b", "n": 5, "_change_type": "delete"}])

    for settle in (lambda: None, lambda: convert(still), lambda: still.optimize("t"), lambda: None):
        for stream in ("s", None):
            still.append("t", stream, [{"name": "a", "n": 5}])
        still.append("t", "s", [{"name": "b", "n": 5}])
        settle()
        assert still.column("SELECT name FROM t") == ["b"]
    still.append("t", None, [{"name": "a", "n": 6}])
    assert still.column("SELECT n FROM t WHERE name = 'a'") == [6]


def test_system_tables_do_not_show_a_deleted_key(still: Client) -> None:
    still.put_table("t", VERSIONED)
    still.append("t", None, [{"name": name, "n": 1} for name in (SECRET, "m", "z")])
    still.change(f"DELETE FROM t WHERE name = '{SECRET}'")
    assert set(still.query("SELECT min_key, max_key FROM system.files")) == {(None, "z"), (None, None)}
    still.optimize("t")
    assert still.query("SELECT min_key, max_key FROM system.files") == [(None, "z")]


def places_with_secret(node: Node) -> set[str]:
    found = set()
    for path in node.data_dir.rglob("*"):
        try:
            content = path.read_bytes() if path.is_file() else b""
            if path.suffix == ".parquet":
                content += str(pyarrow.parquet.read_table(io.BytesIO(content)).to_pydict()).encode()
        except FileNotFoundError:
            continue
        except pyarrow.ArrowInvalid:
            # The file is still being written, and may get the secret.
            content = SECRET.encode()
        # A log is compressed and cannot be searched, so every log counts as holding the secret.
        if SECRET.encode() in content or path.suffix == ".log":
            found.add(path.suffix.partition("-")[0])
    return found


@pytest.mark.parametrize("removal", ["delete", "expiry"])
def test_removed_row_leaves_no_byte_behind(binary: Path, tmp_path: Path, removal: str) -> None:
    spec = {"columns": COLUMNS, "clusterBy": ["name"], "eraseWithin": "4s", "undoWindow": "1s"}
    with Node(binary, tmp_path, *command_line(BRISK)) as node:
        client = Client(node.url)
        client.put_table("t", spec)
        client.append("t", None, [{"name": SECRET, "at": ago(hours=2)}, *({"name": f"row {n}"} for n in range(99))])
        wait_until(lambda: places_with_secret(node) >= {".parquet", ".index", ".db"}, "the search to find the row")

        if removal == "delete":
            assert client.change("DELETE FROM t WHERE at IS NOT NULL") == 1
        else:
            client.put_table("t", spec | RETENTION)
        wait_until(lambda: not places_with_secret(node), "the row to be erased")
        assert client.count("t") == 99
