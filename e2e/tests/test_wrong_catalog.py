"""A bucket belongs to one catalog. With any other, a node would take live files for garbage or reuse their names."""

from collections.abc import Callable
from pathlib import Path

import pytest

from harness.client import Client, RetryingClient
from harness.cluster import Cluster
from harness.commands import Commands
from harness.minio import Minio
from harness.node import Node, StartError
from harness.postgres import Database, Postgres
from harness.recovery import with_buckets_at
from harness.replaceable import roll_back
from harness.waiting import wait_until
from harness.writers import SPEC, TABLE, rows

FOREIGN_ADVICE = "Use the store's own catalog"
EMPTY_ADVICE = f"{FOREIGN_ADVICE}, rebuild a lost one with eddyline recover"
MENDED = "rolled back or lost, and is rebuilt from the store"


def add_ten_rows(cluster: Cluster) -> None:
    """Adds ten rows through a new server and a new worker, and stops both before it returns."""
    server, worker = cluster.add_server(), cluster.add_worker()
    client = Client(server.url)
    client.put_table(TABLE, SPEC)
    client.append(TABLE, None, rows("w", client.count(TABLE), 10))
    client.optimize(TABLE)
    cluster.wait_until_settled()
    worker.terminate()
    server.terminate()


def assert_refused_and_harmless(cluster: Cluster, wrong: Database, advice: str, expected_rows: int) -> None:
    before = cluster.bucket.objects()
    assert any(name.endswith(".parquet") for name in before)
    right, cluster.catalog = cluster.catalog, wrong
    # A server is started twice, to check that a refused start does not let the next one succeed.
    starts: list[Callable[[], Node]] = [cluster.add_server, cluster.add_worker, cluster.add_server]
    for start in starts:
        with pytest.raises(StartError, match=advice) as refused:
            start()
        assert refused.value.status == 1
    assert cluster.bucket.objects() == before

    cluster.catalog = right
    assert Client(cluster.add_server().url).count(TABLE) == expected_rows


def assert_mended(cluster: Cluster, files: dict[str, str], expected_rows: int) -> None:
    """Checks that no file was lost or overwritten, and that new ones can be added."""
    api = RetryingClient(cluster.urls)
    assert api.count(TABLE) == expected_rows
    wait_until(lambda: any(MENDED in node.log() for node in cluster.nodes), "a node to report the mending")
    assert cluster.bucket.objects("ros/") == files
    api.put_stream(TABLE, "s")
    api.append(TABLE, "s", rows("w", expected_rows, 10), 0)
    api.optimize(TABLE)
    cluster.wait_until_settled()
    assert api.column(f"SELECT seq FROM {TABLE} ORDER BY seq") == list(range(expected_rows + 10))
    api.verify(TABLE)


def test_empty_catalog_is_refused_on_a_full_bucket(cluster: Cluster, postgres: Postgres) -> None:
    add_ten_rows(cluster)
    assert_refused_and_harmless(cluster, postgres.create_database(), EMPTY_ADVICE, expected_rows=10)


def test_catalog_of_another_cluster_is_refused(
    cluster: Cluster, postgres: Postgres, minio: Minio, eddyline: Commands
) -> None:
    own = cluster.catalog, cluster.bucket
    foreign = cluster.catalog = postgres.create_database()
    cluster.bucket = minio.create_bucket()
    # The foreign catalog gets more writes than the right one, so that only its identity shows that it is wrong.
    add_ten_rows(cluster)
    add_ten_rows(cluster)
    cluster.catalog, cluster.bucket = own
    add_ten_rows(cluster)
    recovery = with_buckets_at(minio.url, eddyline).fail(
        "recover", "--catalog", foreign.url, "--store", cluster.bucket.url
    )
    assert "which is in use" in recovery.text
    assert_refused_and_harmless(cluster, foreign, FOREIGN_ADVICE, expected_rows=10)


def test_catalog_restored_from_an_older_backup_is_mended(cluster: Cluster, postgres: Postgres) -> None:
    add_ten_rows(cluster)
    restored = postgres.create_database()
    restored.sql(cluster.catalog.dump())
    add_ten_rows(cluster)
    files = cluster.bucket.objects("ros/")

    cluster.catalog = restored
    cluster.start(servers=1, workers=1)
    assert_mended(cluster, files, expected_rows=20)


def test_nodes_mend_their_catalog_when_it_is_rolled_back_under_them(cluster: Cluster) -> None:
    add_ten_rows(cluster)
    backup = cluster.catalog.dump()
    add_ten_rows(cluster)
    nodes = [cluster.add_server(), cluster.add_worker()]
    for _ in range(2):
        cluster.wait_for_heartbeats()
    files = cluster.bucket.objects("ros/")

    roll_back(cluster.catalog, backup)
    assert_mended(cluster, files, expected_rows=20)
    assert all(node.running for node in nodes)


def test_catalog_moved_while_the_cluster_is_down_is_accepted(cluster: Cluster, postgres: Postgres) -> None:
    add_ten_rows(cluster)
    backup = cluster.catalog.dump()
    cluster.catalog = postgres.create_database()
    cluster.catalog.sql(backup)
    assert Client(cluster.add_server().url).count(TABLE) == 10


def test_postgres_catalog_without_a_store_is_refused(binary: Path, tmp_path: Path, postgres: Postgres) -> None:
    node = Node(binary, tmp_path, "--catalog", postgres.create_database().url)
    with pytest.raises(StartError, match="--store"), node:
        pass
