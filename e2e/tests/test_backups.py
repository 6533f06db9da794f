"""Restores each kind of backup in docs/operations.md to a new place, after the original has changed further."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, refusal
from harness.cluster import PATIENT, STILL, Cluster, command_line
from harness.commands import Commands
from harness.credentials import write_key
from harness.minio import Bucket, Minio
from harness.node import Node, StartError
from harness.numbered import SPEC, assert_holds, numbered
from harness.postgres import Postgres
from harness.waiting import wait_until

TABLES = {"plain": SPEC, "secret": SPEC | {"encryption": {"key": "k1"}}}
# Maps each stream to its first key. A stream is named after its type.
STREAMS = {"committed": 100, "buffered": 200, "pending": 300}
STREAM_ROWS, FLUSHED_ROWS, DELETED = 10, 7, 3
VISIBLE = {*range(20), *range(100, 100 + STREAM_ROWS), *range(200, 200 + FLUSHED_ROWS)} - {DELETED}


def append(client: Client, table: str, stream: str, offset: int, end: int) -> None:
    keys = range(STREAMS[stream] + offset, STREAMS[stream] + end)
    client.append(table, stream, numbered(keys), offset, checkpoint=f"line {end}")


def fill(client: Client) -> None:
    """Creates and fills the tables. Half of each stream's rows stay in the logs, and one file gets a mask."""
    for table, spec in TABLES.items():
        client.put_table(table, spec)
        client.append(table, None, numbered(range(10)))
        for stream in STREAMS:
            client.put_stream(table, stream, stream)
            append(client, table, stream, 0, STREAM_ROWS // 2)
        assert client.change(f"DELETE FROM {table} WHERE k = {DELETED}") == 1
        client.append(table, None, numbered(range(10, 20)))
        for stream in STREAMS:
            append(client, table, stream, STREAM_ROWS // 2, STREAM_ROWS)
        client.flush(table, "buffered", FLUSHED_ROWS - 1)
        status = client.status(table)
        assert status["rosFiles"] > 0 and status["wosBytes"] > 0


def move_on(client: Client) -> None:
    append(client, "plain", "committed", STREAM_ROWS, STREAM_ROWS + 5)
    client.change("DELETE FROM plain WHERE k < 15")
    client.drop_table("secret")


def assert_restored(client: Client, eddyline: Commands) -> None:
    for table in TABLES:
        assert_holds(client, VISIBLE, table)
        assert "The table is intact." in eddyline.succeed("verify", table, "--url", client.url).text

        for stream in STREAMS:
            resent = refusal(partial(append, client, table, stream, STREAM_ROWS // 2, STREAM_ROWS))
            assert resent.code == "offset_already_exists"
            assert resent.details["expectedOffset"] == STREAM_ROWS
            assert resent.details["checkpoint"] == f"line {STREAM_ROWS}"
            append(client, table, stream, STREAM_ROWS, STREAM_ROWS + 1)
        client.flush(table, "buffered", STREAM_ROWS)
        client.finalize(table, "pending")
        client.commit(table, ["pending"])
        client.optimize(table)
        streamed = {first + offset for first in STREAMS.values() for offset in range(STREAM_ROWS + 1)}
        assert_holds(client, VISIBLE | streamed, table)
        client.verify(table)


def copy_of(bucket: Bucket) -> Bucket:
    copy = bucket.minio.create_bucket()
    for name in bucket.objects():
        copy.write(name, bucket.read(name))
    return copy


@pytest.mark.parametrize("backup", ["copy of a stopped node", "snapshot of a running node"])
def test_data_directory_is_restored_with_its_rows_and_streams(
    binary: Path, tmp_path: Path, eddyline: Commands, backup: str
) -> None:
    original, restored = tmp_path / "original", tmp_path / "restored"
    original.mkdir()
    write_key(original / "keys", "k1")
    with Node(binary, original, "--keys", str(original / "keys"), *command_line(STILL | PATIENT)) as node:
        fill(Client(node.url))
        # The copy of a paused node's directory is what an atomic snapshot would hold.
        halt, go_on = (node.terminate, node.start) if backup == "copy of a stopped node" else (node.pause, node.resume)
        halt()
        for folder in ("data", "keys"):
            shutil.copytree(original / folder, restored / folder)
        go_on()
        move_on(Client(node.url))
    for folder in ("data", "keys"):
        shutil.rmtree(original / folder)

    with Node(binary, restored, "--keys", str(restored / "keys"), *command_line(PATIENT)) as node:
        assert_restored(Client(node.url), eddyline)


def test_dump_and_bucket_copy_are_restored_with_their_rows_and_streams(
    cluster: Cluster, postgres: Postgres, tmp_path: Path, eddyline: Commands
) -> None:
    write_key(tmp_path / "keys", "k1")
    # With `PATIENT`, nodes take an hour to time out. So the test fails if the restored cluster waits for the old nodes.
    cluster.flags = STILL | PATIENT | {"--keys": str(tmp_path / "keys")}
    cluster.start(servers=2, workers=1)
    fill(cluster.clients()[0])
    for node in cluster.workers + cluster.servers:
        node.terminate()
    assert cluster.catalog.number("SELECT count(*) FROM fragments WHERE held_by IS NULL") > 0
    dump, bucket = cluster.catalog.dump(), copy_of(cluster.bucket)
    move_on(Client(cluster.add_server().url))

    cluster.catalog, cluster.bucket = postgres.create_database(), bucket
    cluster.catalog.sql(dump)
    cluster.add_worker()
    assert_restored(Client(cluster.add_server().url), eddyline)


def test_restore_is_refused_until_the_objects_and_the_marker_are_back(cluster: Cluster, minio: Minio) -> None:
    cluster.flags = STILL | PATIENT
    server = cluster.add_server()
    Client(server.url).put_table("t", SPEC)
    Client(server.url).append("t", None, numbered(range(10)))
    wait_until(lambda: cluster.catalog.number("SELECT marked_id FROM identity"), "the marker to move")
    server.terminate()

    backup, cluster.bucket = cluster.bucket, minio.create_bucket()
    for fault, remedy in [
        ("is empty, but the catalog has been used", backup.objects("wos/")),
        ("holds data but no eddyline.json", ["eddyline.json"]),
    ]:
        with pytest.raises(StartError, match=fault):
            cluster.add_server()
        for name in remedy:
            cluster.bucket.write(name, backup.read(name))
    assert_holds(Client(cluster.add_server().url), range(10))


def test_bucket_copy_older_than_the_catalog_shows_as_damage(cluster: Cluster, eddyline: Commands) -> None:
    cluster.flags = STILL | PATIENT
    server = cluster.add_server()
    Client(server.url).put_table("t", SPEC)
    Client(server.url).append("t", None, numbered(range(10)))
    too_early = copy_of(cluster.bucket)
    Client(server.url).append("t", None, numbered(range(10, 20)))
    server.terminate()
    (missing,) = cluster.bucket.objects("wos/").keys() - too_early.objects("wos/").keys()

    cluster.bucket = too_early
    client = Client(cluster.add_server().url)
    error = refusal(lambda: client.query("SELECT * FROM t"))
    assert error.code == "data_damaged" and missing in error.message
    assert missing in eddyline.fail("verify", "t", "--url", client.url).text
