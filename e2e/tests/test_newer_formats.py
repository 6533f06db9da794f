"""There is no downgrade: what a later release wrote is refused, and kept for that release."""

import json
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, command_line
from harness.directory import DataDirectory
from harness.node import Node, StartError
from harness.numbered import SPEC, assert_holds, numbered

ADVICE = "run a newer Eddyline"
LATER = 99


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    """Yields a node with the keys 0 to 9 in one entry of an open log. It collects no garbage, so no object vanishes."""
    with Node(binary, tmp_path, *command_line(STILL | PATIENT | {"--garbage-grace": "1h"})) as started:
        # Without an undo window, a DELETE leaves no second file with the deleted rows.
        Client(started.url).put_table("t", {**SPEC, "undoWindow": "0s"})
        Client(started.url).append("t", None, numbered(range(10)))
        yield started


@pytest.fixture
def data(node: Node) -> DataDirectory:
    return DataDirectory(node.data_dir)


def checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def assert_start_is_refused(node: Node, data: DataDirectory, fault: str) -> None:
    def stored() -> object:
        # Opening and closing a connection moves any change from SQLite's write-ahead log into the file
        # that is compared.
        data.sql("SELECT 1 FROM identity")
        return data.objects(), data.marker.read_bytes(), data.catalog.read_bytes()

    before = stored()
    with pytest.raises(StartError, match=f"{fault}.*{ADVICE}") as refused:
        node.start()
    assert refused.value.status == 1
    assert stored() == before


def assert_table_is_refused(node: Node, data: DataDirectory, name: str) -> None:
    def stored() -> object:
        return data.row_objects(), data.sql("SELECT id, summary, mask FROM files"), data.sql("SELECT * FROM garbage")

    before = stored()
    node.start()
    client = Client(node.url)
    for call in (
        partial(client.query, "SELECT * FROM t"),
        partial(client.change, "DELETE FROM t WHERE k = 1"),
        partial(client.optimize, "t"),
        partial(client.verify, "t"),
    ):
        message = refusal(call).message
        assert name in message and f"has format version {LATER}; {ADVICE}" in message
    node.terminate()
    assert stored() == before


def test_newer_catalog_is_refused_and_kept(node: Node, data: DataDirectory) -> None:
    node.kill()
    ((version,),) = data.sql("INSERT INTO migrations SELECT max(version) + 1 FROM migrations RETURNING version")
    assert_start_is_refused(node, data, f"the catalog has format version {version}")


def test_newer_marker_is_refused_and_kept(node: Node, data: DataDirectory) -> None:
    node.kill()
    data.marker.write_text(json.dumps({"format": LATER, "newKey": True}))
    assert_start_is_refused(node, data, "was written by a later release")


def test_newer_log_entry_is_refused_and_not_taken_for_a_torn_write(node: Node, data: DataDirectory) -> None:
    node.kill()
    # Make the catalog forget the entry, which the writer may have reported. Only an entry that the catalog does not
    # know of could be mistaken for a torn write.
    data.sql("UPDATE streamlets SET entries = 0")
    log = data.only(".log")
    entry = log.read_bytes()
    prefix = entry[:4] + LATER.to_bytes(4, "little") + entry[8:12]
    header = entry[16 : 16 + int.from_bytes(entry[8:12], "little")]
    log.write_bytes(prefix + checksum(prefix + header) + entry[16:])
    assert_table_is_refused(node, data, log.name)

    log.write_bytes(entry)
    node.start()
    assert_holds(Client(node.url), range(10))


def test_newer_mask_is_refused_and_kept(node: Node, data: DataDirectory) -> None:
    Client(node.url).change("DELETE FROM t WHERE k = 9")
    node.terminate()
    ((original,),) = data.sql("SELECT mask FROM files")
    newer = bytes([LATER]) + original[1:-4]
    data.sql("UPDATE files SET mask = ?", newer + checksum(newer))
    assert_table_is_refused(node, data, "mask")

    data.sql("UPDATE files SET mask = ?", original)
    node.start()
    assert_holds(Client(node.url), range(9))


def test_newer_summary_is_refused_and_kept(node: Node, data: DataDirectory) -> None:
    Client(node.url).change("DELETE FROM t WHERE k = 9")
    node.terminate()
    ((original,),) = data.sql("SELECT summary FROM files")
    newer = bytes([LATER]) + original[1:-4]
    data.sql("UPDATE files SET summary = ?", newer + checksum(newer))
    assert_table_is_refused(node, data, "summary")

    data.sql("UPDATE files SET summary = ?", original)
    node.start()
    assert_holds(Client(node.url), range(9))
