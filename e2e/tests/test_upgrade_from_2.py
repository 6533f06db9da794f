"""The present binary takes over a data directory of catalog version 2."""

import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from fixtures import format_2 as old
from harness.client import Client, Row
from harness.commands import Commands
from harness.directory import DataDirectory
from harness.node import Node
from harness.recovery import COMEBACKS, Comeback
from harness.waiting import wait_until


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    with tarfile.open(old.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    # A stream server converts nothing by itself, so the first queries read what the old binary left.
    flags = ("--role", "stream-server", "--keys", str(tmp_path / "keys"), "--garbage-grace", "1s")
    with Node(binary, tmp_path, *flags) as started:
        yield started


def select(client: Client, table: str, condition: str = "true") -> list[dict[str, Any]]:
    return client.call("POST", "/v1/query", {"sql": f"SELECT * FROM {table} WHERE {condition} ORDER BY k"})["rows"]


def assert_holds(client: Client, table: str, rows: Iterable[Row]) -> None:
    expected = sorted(rows, key=lambda row: row["k"])
    assert select(client, table) == expected
    assert client.count(table) == len(expected)
    client.verify(table)


def assert_holds_once_merged(node: Node, table: str, rows: Iterable[Row]) -> None:
    Client(node.url).optimize(table)
    node.kill()
    node.start()
    status = Client(node.url).status(table)
    assert (status["rosFiles"], status["wosBytes"]) == (1, 0)
    assert_holds(Client(node.url), table, rows)


def assert_typed_table_goes_on(node: Node, table: str) -> None:
    def rows(keys: Iterable[int]) -> list[Row]:
        return [{"added": old.ADDED["default"]} | row for row in old.typed_rows(keys)]

    client, keys = Client(node.url), list(old.VISIBLE)
    status = client.status(table)
    assert status["rosFiles"] == 2 and status["wosBytes"] > 0
    assert_holds(client, table, rows(keys))

    for new_key, (name, written) in enumerate(old.STREAMS.items(), 100):
        stream, end = client.stream(table, name), len(written)
        assert (stream["type"], stream["nextOffset"], stream["checkpoint"]) == (name, end, old.checkpoint(name, end))
        client.append(table, name, old.typed_rows([new_key]), end)
        keys.append(new_key)
    client.flush(table, "buffered", len(old.STREAMS["buffered"]))
    client.finalize(table, "pending")
    client.commit(table, ["pending"])
    assert_holds_once_merged(node, table, rows([*keys, *old.UNFLUSHED, *old.PENDING]))


@pytest.mark.parametrize("table", old.TYPED_TABLES)
def test_old_values_of_every_type_are_read_and_old_streams_go_on(node: Node, table: str) -> None:
    assert_typed_table_goes_on(node, table)


@pytest.mark.parametrize("come_back", COMEBACKS)
def test_old_tables_are_recovered_and_restored(node: Node, eddyline: Commands, come_back: Comeback) -> None:
    tables = [*old.TYPED_TABLES, *old.INDEXED_TABLES, *old.KEYED_TABLES]
    before = {table: select(Client(node.url), table) for table in tables}
    come_back(node, eddyline)
    for table in tables:
        assert_holds(Client(node.url), table, before[table])
    assert_typed_table_goes_on(node, "typed_encrypted")


def test_values_that_were_stored_in_clear_get_encrypted(node: Node) -> None:
    client, data = Client(node.url), DataDirectory(node.data_dir)
    values = [
        f'"default":"{old.ADDED["default"]}"',
        '"fill":"',
        *(old.checkpoint(name, len(keys)) for name, keys in old.STREAMS.items()),
    ]

    def in_clear() -> list[str]:
        catalog = b""
        for path in [*node.data_dir.glob("catalog.db*"), *node.data_dir.glob("store/journal/*")]:
            # A checkpoint deletes the journal's earlier entries.
            with suppress(FileNotFoundError):
                catalog += path.read_bytes()
        return [value for value in values if value.encode() in catalog]

    # The catalog still holds the values in clear text, because the unencrypted table `typed` has them too.
    # They must vanish once `typed` is dropped for good.
    assert in_clear() == values
    client.call("DELETE", "/v1/tables/typed?purge=true")
    wait_until(lambda: not data.sql("SELECT 1 FROM garbage") and not in_clear(), "the values to go")
    assert client.table("typed_encrypted")["spec"]["columns"][-1] == old.ADDED
    assert client.stream("typed_encrypted", "committed")["checkpoint"] == old.checkpoint("committed", 4)


@pytest.mark.parametrize("table", old.INDEXED_TABLES)
def test_old_masks_indexes_projections_and_hints_give_the_right_rows(node: Node, table: str) -> None:
    client = Client(node.url)
    rows = [
        row | {"message": old.NEW_MESSAGE} if row["k"] in old.UPDATED else row
        for row in old.indexed_rows([*old.INDEXED_IN_FILE, *old.INDEXED_IN_LOG])
        if row["k"] not in old.DELETED
    ]
    assert_holds(client, table, rows)

    def assert_finds(condition: str, matches: Callable[[Row], bool], layer: str | None = None) -> None:
        skipped = partial(client.metric, "eddyline_scan_skipped_rows_total", layer=layer or "")
        expected, before = [row["k"] for row in rows if matches(row)], skipped()
        assert expected and client.column(f"SELECT k FROM {table} WHERE {condition} ORDER BY k") == expected
        if layer:
            wait_until(lambda: skipped() > before, f"{layer} to skip rows for {condition}")

    assert_finds("host = 'host 5'", lambda row: row["host"] == "host 5", "bloom")
    assert_finds("shard = 37", lambda row: row["shard"] == 37, "projection")
    assert_finds("extra.user.id = 4", lambda row: row["extra"] == {"user": {"id": 4}}, "granule_zones")
    # These searches check only the answer, not that rows were skipped. A release with another version of Unicode must
    # ignore the old text index, and so would skip none.
    assert_finds("has_token(message, 'rare')", lambda row: "rare" in row["message"])
    assert_finds("has_token(message, 'échec')", lambda row: "Échec" in row["message"])
    assert_finds("has_token(message, 'disk')", lambda row: "disk" in row["message"])
    assert_finds("has_token(message, 'ok')", lambda row: "ok" in row["message"])

    client.append(table, None, old.indexed_rows([6003]))
    assert client.change(f"DELETE FROM {table} WHERE k < 5") == 4
    assert_holds_once_merged(node, table, [row for row in rows if row["k"] >= 5] + old.indexed_rows([6003]))


@pytest.mark.parametrize("table", old.KEYED_TABLES)
def test_old_versions_and_tombstones_are_weighed_against_new_ones(node: Node, table: str) -> None:
    client = Client(node.url)
    untouched = old.upserts(10, 8, 9) + old.upserts(30, 1)
    assert_holds(client, table, untouched + old.upserts(10, 7) + old.upserts(20, 2) + old.upserts(30, 3))

    # `late` has version 1 of keys for which a file or the log already holds a greater version or a tombstone.
    late = old.upserts(1, 0, 2, 3, 4, old.KEYED_DELETED, 6)
    client.append(table, None, late + old.upserts(40, 7))
    winners = late if table == "by_arrival" else old.upserts(20, 2) + old.upserts(30, 3)
    expected = untouched + winners + old.upserts(40, 7)
    assert_holds(client, table, expected)
    assert_holds_once_merged(node, table, expected)
