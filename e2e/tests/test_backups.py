"""Restores backups that were made with other tools to a new place, after the original has changed further."""

import shutil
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
from harness.samples import KEY, TABLES, VISIBLE, assert_streams_go_on, fill, move_on


def assert_restored(client: Client, eddyline: Commands) -> None:
    for table in TABLES:
        assert_holds(client, VISIBLE, table)
        assert "The table is intact." in eddyline.succeed("verify", table, "--url", client.url).text
    assert_streams_go_on(client)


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
    write_key(original / "keys", KEY)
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
    write_key(tmp_path / "keys", KEY)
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
