"""One process on one directory, killed without warning."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, refusal
from harness.cluster import STILL, command_line
from harness.commands import Commands
from harness.node import Node, StartError
from harness.waiting import wait_until
from harness.workload import Workload
from harness.writers import SPEC, TABLE, rows

KILLS_DURING_CONVERSION = 6
MAX_KILLS = 30


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    with Node(binary, tmp_path, "--fragment-age", "200ms", "--garbage-grace", "200ms") as started:
        yield started


def has_job_after(node: Node, earlier_job: int) -> int | None:
    """Returns the id of an unfinished job that is newer than `earlier_job`, or `None`.

    The catalog is opened read-only, so that its crash recovery is left to the node.
    """
    with closing(sqlite3.connect(f"{(node.data_dir / 'catalog.db').as_uri()}?mode=ro", uri=True)) as catalog:
        return catalog.execute("SELECT max(id) FROM leases WHERE id > ?", [earlier_job]).fetchone()[0]


def test_kills_during_appends_and_conversion_leave_each_row_once(node: Node) -> None:
    interrupted_jobs = [0]
    with Workload(lambda: [node.url] if node.running else []) as workload:
        for _ in range(MAX_KILLS):
            workload.wait_for_progress()
            workload.wait_until(partial(has_job_after, node, interrupted_jobs[-1]), "a conversion to begin")
            node.kill()
            if job := has_job_after(node, interrupted_jobs[-1]):
                interrupted_jobs.append(job)
            node.start()
            stream = Client(node.url).stream(TABLE, "committed-0")
            assert stream["checkpoint"] == f"to-{stream['nextOffset']}"
            if len(interrupted_jobs) > KILLS_DURING_CONVERSION:
                break
        else:
            pytest.fail(f"of {MAX_KILLS} kills, only {len(interrupted_jobs) - 1} interrupted a conversion")
        workload.wait_for_progress()
    assert workload.faults()["no reply"] > 0, "no kill interrupted a request"

    client = Client(node.url)
    client.optimize(TABLE)
    workload.check(client)
    client.verify(TABLE)


def test_crash_keeps_checkpoint_and_offset_of_the_same_append(node: Node) -> None:
    Client(node.url).put_table(TABLE, SPEC)
    Client(node.url).put_stream(TABLE, "s")
    for offset in (0, 3, 6):
        Client(node.url).append(TABLE, "s", rows("s", offset, 3), offset, checkpoint=f"line {offset + 3}")
        node.kill()
        node.start()

        client = Client(node.url)
        stream = client.stream(TABLE, "s")
        assert (stream["nextOffset"], stream["checkpoint"]) == (offset + 3, f"line {offset + 3}")
        resent = refusal(partial(client.append, TABLE, "s", rows("s", offset, 3), offset))
        assert resent.code == "offset_already_exists"
        assert (resent.details["expectedOffset"], resent.details["checkpoint"]) == (offset + 3, f"line {offset + 3}")
    assert client.column(f"SELECT seq FROM {TABLE} ORDER BY seq") == list(range(9))


def test_second_process_on_a_directory_is_refused(node: Node, binary: Path, tmp_path: Path) -> None:
    client = Client(node.url)
    client.put_table(TABLE, SPEC)
    client.append(TABLE, None, rows("first", 0, 1))

    with pytest.raises(StartError) as refused, Node(binary, tmp_path / "second", "--data-dir", str(node.data_dir)):
        pass
    assert refused.value.status == 1
    assert str(node.data_dir) in refused.value.log

    client.append(TABLE, None, rows("first", 1, 1))
    assert client.count(TABLE) == 2


def test_directory_that_lost_its_catalog_is_refused_and_kept(node: Node) -> None:
    def stored() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in (node.data_dir / "store").rglob("*") if path.is_file()}

    client = Client(node.url)
    client.put_table(TABLE, SPEC)
    client.append(TABLE, None, rows("a", 0, 5))
    wait_until(lambda: client.status(TABLE)["rosFiles"], "conversion")
    node.terminate()
    before = stored()
    for path in node.data_dir.glob("catalog.db*"):
        path.unlink()

    with pytest.raises(StartError, match="catalog"):
        node.start()
    assert stored() == before


def test_torn_entry_shows_in_verify_and_in_a_metric_until_it_is_removed(
    binary: Path, tmp_path: Path, eddyline: Commands
) -> None:
    with Node(binary, tmp_path, *command_line(STILL)) as node:
        Client(node.url).put_table("t", {"columns": [{"name": "v", "type": "string"}]})
        Client(node.url).append("t", None, [{"v": "a"}])
        node.kill()
        (log,) = node.data_dir.glob("store/wos/*.log")
        log.write_bytes(log.read_bytes() + log.read_bytes()[:30])
        node.start()

        client, torn = Client(node.url), log.with_suffix(".log.torn")
        wait_until(lambda: client.metric("eddyline_torn_entries") == 1, "the metric to rise")
        assert str(torn) in eddyline.succeed("verify", "--url", node.url, "t").text
        torn.unlink()
        wait_until(lambda: client.metric("eddyline_torn_entries") == 0, "the metric to fall")
        assert "torn" not in eddyline.succeed("verify", "--url", node.url, "t").text
