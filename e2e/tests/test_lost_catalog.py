"""Whatever was acknowledged outlives the catalog, because the store has a journal of it."""

import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness import samples
from harness.churn import Churn
from harness.client import Api, ApiError, Client, RetryingClient, refusal
from harness.cluster import PATIENT, STILL, Cluster, command_line
from harness.commands import Commands
from harness.credentials import write_key
from harness.exchange import Reply, Request
from harness.minio import Minio
from harness.node import Node, StartError
from harness.numbered import SPEC, assert_holds, numbered
from harness.postgres import Postgres
from harness.proxy import Forward, no_fault, s3_error
from harness.recovery import lose_catalog, place_of, recover_from_store, with_buckets_at
from harness.replaceable import ReplaceablePostgres, roll_back
from harness.waiting import wait_until
from harness.writers import TABLE

LAG_SECONDS = 15
REBUILT = "the catalog was rolled back or lost, and is rebuilt from the store"


@pytest.fixture
def own_postgres() -> Iterator[ReplaceablePostgres]:
    with ReplaceablePostgres() as service:
        yield service


@pytest.fixture
def own_cluster(binary: Path, tmp_path: Path, own_postgres: Postgres, minio: Minio) -> Iterator[Cluster]:
    with Cluster(binary, tmp_path, own_postgres.create_database(), minio.create_bucket()) as started:
        started.start(servers=2, workers=1)
        yield started


@pytest.fixture
def node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    write_key(tmp_path / "keys", samples.KEY)
    with Node(binary, tmp_path, "--keys", str(tmp_path / "keys"), *command_line(STILL | PATIENT)) as started:
        yield started


def append_five(api: Api, offset: int, checkpoint: str) -> None:
    try:
        api.append("t", "s", numbered(range(offset, offset + 5)), offset, checkpoint)
    except ApiError as error:
        # This is the answer to a retry, if an earlier attempt stored the rows.
        assert (error.code, error.details.get("checkpoint")) == ("offset_already_exists", checkpoint), error


def create_quiet_tables(api: Api) -> None:
    """Creates tables that no workload writes to, so that no later change can hide the loss of an earlier one."""
    for table in ("t", "dropped"):
        api.put_table(table, SPEC)
    api.put_stream("t", "s")
    append_five(api, 0, "first")


def change_quiet_tables(api: Api) -> None:
    append_five(api, 5, "second")
    api.change("DELETE FROM t WHERE k IN (1, 6)")
    api.put_table("t", SPEC | {"columns": [*SPEC["columns"], {"name": "added", "type": "int64", "default": 7}]})
    api.call("POST", "/v1/query", {"sql": "DROP TABLE IF EXISTS dropped"})
    api.put_table("created", SPEC)


def assert_quiet_tables_changed(api: Api) -> None:
    assert_holds(api, set(range(10)) - {1, 6})
    assert api.column("SELECT DISTINCT added FROM t") == [7]
    stream = api.stream("t", "s")
    assert (stream["nextOffset"], stream["checkpoint"]) == (10, "second")
    assert refusal(partial(api.table, "dropped")).status == 404
    assert api.count("created") == 0
    api.verify("t")


def assert_all_is_there(cluster: Cluster, workload: Churn) -> None:
    for url in cluster.urls():
        workload.check(RetryingClient(partial(list, [url])))
    workload.check_stopped(RetryingClient(cluster.urls))
    assert_quiet_tables_changed(RetryingClient(cluster.urls))
    assert all(node.running for node in cluster.nodes)


def test_cluster_under_load_mends_itself_after_a_failover_to_a_replica_that_lags(
    own_cluster: Cluster, own_postgres: ReplaceablePostgres
) -> None:
    api = RetryingClient(own_cluster.urls)
    create_quiet_tables(api)
    with Churn(own_cluster.urls) as workload:
        workload.wait_for_changes()
        own_postgres.make_replica()
        stopped_at, replayed = time.monotonic(), workload.acknowledged()
        files = own_cluster.bucket.objects("ros/").keys()
        change_quiet_tables(api)
        api.optimize(TABLE)
        workload.wait_until(lambda: workload.acknowledged().is_beyond(replayed), "changes that the replica lacks")
        workload.wait_until(lambda: time.monotonic() - stopped_at > LAG_SECONDS, "the replica to fall behind")
        workload.wait_until(lambda: files - own_cluster.bucket.objects("ros/").keys(), "an old file to be collected")

        own_postgres.fail_over()
        assert_quiet_tables_changed(api)
        workload.wait_for_changes()
    assert any(REBUILT in node.log() for node in own_cluster.nodes)
    assert_all_is_there(own_cluster, workload)


def test_cluster_under_load_is_recovered_into_an_empty_database(
    own_cluster: Cluster, own_postgres: ReplaceablePostgres, eddyline: Commands, minio: Minio
) -> None:
    api = RetryingClient(own_cluster.urls)
    create_quiet_tables(api)
    with Churn(own_cluster.urls) as workload:
        change_quiet_tables(api)
        workload.wait_for_changes()

        own_postgres.start_anew(own_cluster.catalog)
        for client in own_cluster.clients():
            assert refusal(partial(client.count, "t")).status == 503
        recovered = with_buckets_at(minio.url, eddyline).succeed("recover", *place_of(own_cluster))
        assert "with the tables created, events, t." in recovered.text
        workload.wait_until(lambda: not any(node.running for node in own_cluster.nodes), "the old nodes to stop")
        for node in own_cluster.nodes:
            assert "start it again" in node.log()
            node.start()
        workload.wait_for_changes()
    assert_all_is_there(own_cluster, workload)


def test_rolled_back_catalog_answers_nothing_until_it_is_mended(cluster: Cluster) -> None:
    def without_journal(request: Request, forward: Forward) -> Reply:
        return s3_error(403, "AccessDenied") if "journal" in request.target else forward(request)

    cluster.flags = STILL | PATIENT
    server = cluster.add_server(no_fault)
    client = Client(server.url)
    create_quiet_tables(client)
    dump = cluster.catalog.dump()
    change_quiet_tables(client)

    cluster.proxies[server].fault = without_journal
    roll_back(cluster.catalog, dump)
    wait_until(lambda: "cannot mend the catalog" in server.log(), "the server to try")
    for request in (
        partial(client.count, "t"),
        partial(client.table, "dropped"),
        partial(client.table, "created"),
        partial(client.change, "DELETE FROM t"),
        partial(client.put_table, "refused", SPEC),
    ):
        assert refusal(request).status == 503

    cluster.proxies[server].fault = no_fault
    assert_quiet_tables_changed(RetryingClient(cluster.urls))


def test_finalize_outlasts_a_rollback(cluster: Cluster) -> None:
    cluster.flags = STILL | PATIENT
    cluster.add_server()
    api = RetryingClient(cluster.urls)
    api.put_table("t", SPEC)
    api.put_stream("t", "s", "pending")
    append_five(api, 0, "first")
    dump = cluster.catalog.dump()
    api.finalize("t", "s")

    roll_back(cluster.catalog, dump)

    assert api.commit("t", ["s"]) == {"rows": 5}
    assert_holds(api, range(5))


def test_embedded_node_is_recovered_after_its_catalog_is_deleted(node: Node, eddyline: Commands) -> None:
    samples.fill(Client(node.url))
    node.kill()
    lose_catalog(node.data_dir)
    with pytest.raises(StartError, match="eddyline recover"):
        node.start()

    for _ in range(2):
        assert "with the tables plain, secret." in eddyline.succeed("recover", "--data-dir", node.data_dir).text
    node.start()
    samples.assert_as_filled(Client(node.url))
    samples.assert_streams_go_on(Client(node.url))


def test_embedded_node_mends_an_older_copy_of_its_catalog(node: Node, tmp_path: Path) -> None:
    create_quiet_tables(Client(node.url))
    node.kill()
    shutil.copytree(node.data_dir, tmp_path / "older", ignore=shutil.ignore_patterns("store"))
    node.start()
    change_quiet_tables(Client(node.url))
    node.kill()

    lose_catalog(node.data_dir)
    shutil.copytree(tmp_path / "older", node.data_dir, dirs_exist_ok=True)
    node.start()
    assert REBUILT in node.log()
    assert_quiet_tables_changed(Client(node.url))


def test_mistakes_can_still_be_undone_after_a_recovery(node: Node, eddyline: Commands) -> None:
    create_quiet_tables(Client(node.url))
    change_quiet_tables(Client(node.url))
    recover_from_store(node, eddyline)

    client = Client(node.url)
    (mutation,) = client.column("SELECT id FROM system.mutations WHERE table_name = 't'")
    assert client.change(f"UNDO MUTATION '{mutation}'") == 2
    assert_holds(client, range(10))
    client.call("POST", "/v1/query", {"sql": "UNDROP TABLE dropped"})
    assert client.count("dropped") == 0


def test_nothing_secret_is_sent_to_the_store_or_to_a_backup(
    cluster: Cluster, postgres: Postgres, minio: Minio, eddyline: Commands, tmp_path: Path
) -> None:
    # Requests are recorded, because a checkpoint soon deletes the journal's entries from the bucket.
    sent: list[bytes] = []

    def record(request: Request, forward: Forward) -> Reply:
        sent.append(request.body)
        return forward(request)

    def values(table: str) -> list[str]:
        return [f"{table}-{what}-4e1d7b" for what in ("default", "checkpoint", "statement")]

    key = write_key(tmp_path / "keys", samples.KEY)
    cluster.flags = STILL | PATIENT | {"--keys": str(tmp_path / "keys")}
    server = cluster.add_server(record)
    client = Client(server.url)
    for table, spec in samples.TABLES.items():
        default, checkpoint, literal = values(table)
        client.put_table(table, spec)
        client.put_stream(table, "s")
        client.append(table, "s", numbered(range(3)), 0, checkpoint)
        added = {"name": "added", "type": "string", "default": default}
        client.put_table(table, spec | {"columns": [*spec["columns"], added]})
        assert client.change(f"DELETE FROM {table} WHERE k = 1 OR v = '{literal}'") == 1
    wait_until(lambda: cluster.catalog.number("SELECT head - checkpointed FROM journal") == 0, "a checkpoint")
    eddyline.succeed("backup", "backup", "--url", server.url)
    server.kill()

    (node_secret,) = cluster.catalog.sql("SELECT node_secret FROM identity")
    secrets = [key, bytes.fromhex(node_secret), *(text.encode() for text in (node_secret, *values("secret")))]
    saved = [path.read_bytes() for path in (tmp_path / "backup").rglob("*") if path.is_file()]
    for content in (b"".join(sent), b"".join(saved)):
        assert [secret for secret in secrets if secret in content] == []
        # The plain table shows that the search would find them.
        assert [value for value in values("plain") if value.encode() not in content] == []

    # They come back all the same, and the recovery needs no key.
    cluster.catalog = postgres.create_database()
    with_buckets_at(minio.url, eddyline).succeed("recover", *place_of(cluster))
    client, (default, checkpoint, literal) = Client(cluster.add_server().url), values("secret")
    assert client.query("SELECT k, added FROM secret ORDER BY k") == [(0, default), (2, default)]
    assert client.stream("secret", "s")["checkpoint"] == checkpoint
    assert literal in client.column("SELECT sql FROM system.mutations WHERE table_name = 'secret'")[0]
    assert cluster.catalog.sql("SELECT node_secret FROM identity") != [node_secret]
