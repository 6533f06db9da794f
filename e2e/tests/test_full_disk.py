"""An embedded node whose disk fills up."""

import random
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness.client import Api, ApiError, Client, RetryingClient, refusal
from harness.cluster import PATIENT, STILL, command_line
from harness.disk import Disk, small_disk
from harness.node import Node
from harness.numbered import SPEC

# Matches the kernel's and SQLite's messages for a full disk.
DISK_IS_FULL = re.compile("No space left on device|disk is full")
ACKNOWLEDGED = 3


@pytest.fixture
def disk(tmp_path: Path) -> Iterator[Disk]:
    with small_disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.fixture
def node(binary: Path, tmp_path: Path, disk: Disk) -> Iterator[Node]:
    """Yields a node on the small disk, with rows in an open log. It has no garbage, so it frees no space by itself."""
    flags = {"--data-dir": str(disk.path / "data"), **STILL, **PATIENT}
    with Node(disk.launcher(binary), tmp_path, *command_line(flags)) as started:
        client = Client(started.url)
        client.put_table("t", SPEC)
        client.put_stream("t", "s")
        for offset in range(ACKNOWLEDGED):
            append(client, offset)
        yield started


def value(key: int) -> str:
    """Returns a value that exceeds a disk page even when compressed, so a full disk cuts its write off midway."""
    return random.Random(key).randbytes(70_000).hex()


def append(api: Api, offset: int) -> None:
    api.append("t", "s", [{"k": offset, "v": value(offset)}], offset, checkpoint=f"line {offset + 1}")


def assert_holds(api: Api, rows: int) -> None:
    assert api.query("SELECT k, v FROM t ORDER BY k") == [(key, value(key)) for key in range(rows)]


def assert_blames_the_disk(error: ApiError) -> None:
    assert (error.status, error.code) == (503, "unavailable") and DISK_IS_FULL.search(error.message), error


def assert_recovers(node: Node) -> None:
    api = RetryingClient(lambda: [node.url])
    assert_holds(api, ACKNOWLEDGED)
    stream = api.stream("t", "s")
    assert (stream["nextOffset"], stream["checkpoint"]) == (ACKNOWLEDGED, f"line {ACKNOWLEDGED}")
    append(api, ACKNOWLEDGED)
    api.optimize("t")
    assert_holds(api, ACKNOWLEDGED + 1)
    api.verify("t")


def test_appends_are_refused_until_there_is_room(node: Node, disk: Disk) -> None:
    with disk.full():
        # The first append is cut off midway through its write. The other two run into the half-written log.
        for _ in range(3):
            assert_blames_the_disk(refusal(partial(append, Client(node.url), ACKNOWLEDGED)))
    assert_recovers(node)


def test_crash_on_a_full_disk_loses_no_acknowledged_row(node: Node, disk: Disk) -> None:
    with disk.full():
        assert_blames_the_disk(refusal(partial(append, Client(node.url), ACKNOWLEDGED)))
        node.kill()
    node.start()
    assert_recovers(node)


def test_conversion_without_room_leaves_the_rows_in_their_log(node: Node, disk: Disk) -> None:
    client = Client(node.url)
    with disk.full():
        assert_blames_the_disk(refusal(partial(client.optimize, "t")))
        assert_holds(client, ACKNOWLEDGED)
    assert_recovers(node)
