"""The present binary takes over a data directory of format version 1."""

import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from fixtures import format_1 as old
from harness.client import Client
from harness.commands import Commands
from harness.directory import DataDirectory
from harness.node import Node
from harness.recovery import COMEBACKS, Comeback, lose_catalog


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    with tarfile.open(old.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    # A stream server converts nothing by itself, so the first queries read what the old binary left.
    with Node(binary, tmp_path, "--role", "stream-server", "--keys", str(tmp_path / "keys")) as started:
        yield started


def assert_holds(client: Client, table: str, keys: Iterable[int]) -> None:
    expected = [(row["k"], row["v"], row.get("note", "n/a")) for row in old.rows(sorted(keys))]
    assert client.query(f"SELECT k, v, note FROM {table} ORDER BY k") == expected
    assert (
        client.query(f"SELECT k, v, note FROM {table} WHERE k > 50 ORDER BY k LIMIT 7")
        == [row for row in expected if row[0] > 50][:7]
    )
    assert client.count(table) == len(expected)


def assert_is_read_changed_and_merged(node: Node, table: str) -> None:
    client, keys = Client(node.url), set(old.VISIBLE)
    status = client.status(table)
    assert status["rosFiles"] > 0 and status["wosBytes"] > 0
    assert_holds(client, table, keys)
    client.verify(table)

    # The condition matches rows in every file and log. Unflushed and uncommitted rows must survive the DELETE.
    assert client.change(f"DELETE FROM {table} WHERE k < 20") == 10
    keys -= set(range(20))
    assert_holds(client, table, keys)

    stream = client.stream(table, "committed")
    assert (stream["nextOffset"], stream["checkpoint"]) == (len(old.IN_OPEN_LOG), old.CHECKPOINT)
    client.append(table, "committed", old.rows([101]), stream["nextOffset"])
    client.flush(table, "buffered", len(old.FLUSHED) + len(old.UNFLUSHED) - 1)
    client.finalize(table, "pending")
    client.commit(table, ["pending"])
    keys |= {101, *old.UNFLUSHED, *old.PENDING_IN_FILE, *old.PENDING_IN_LOG}
    assert_holds(client, table, keys)

    client.optimize(table)
    status = client.status(table)
    assert (status["rosFiles"], status["wosBytes"]) == (1, 0)
    node.kill()
    node.start()
    assert_holds(Client(node.url), table, keys)
    Client(node.url).verify(table)


@pytest.mark.parametrize("table", old.TABLES)
def test_old_table_is_read_changed_and_merged(node: Node, table: str) -> None:
    assert_is_read_changed_and_merged(node, table)


@pytest.mark.parametrize("come_back", COMEBACKS)
def test_old_tables_are_recovered_and_restored(node: Node, eddyline: Commands, come_back: Comeback) -> None:
    come_back(node, eddyline)
    for table in old.TABLES:
        assert_holds(Client(node.url), table, old.VISIBLE)
    assert_is_read_changed_and_merged(node, "encrypted_clustered")


def test_old_store_cannot_be_recovered_before_it_was_opened_with_its_catalog(
    tmp_path: Path, eddyline: Commands
) -> None:
    with tarfile.open(old.ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    data = DataDirectory(tmp_path / "data")
    before = data.objects(), data.marker.read_bytes()
    lose_catalog(data.path)
    assert "it needs its own catalog" in eddyline.fail("recover", "--data-dir", data.path).text
    assert (data.objects(), data.marker.read_bytes()) == before
