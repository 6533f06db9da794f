"""The catalog as it is really run: behind a pooler, replicated, with TLS, and failing over."""

import shlex
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pytest

from harness.client import Client, RetryingClient, refusal
from harness.cluster import STILL, Cluster
from harness.credentials import issue_certificate
from harness.minio import Minio
from harness.node import StartError
from harness.numbered import SPEC, assert_holds, numbered
from harness.pgbouncer import PgBouncer
from harness.postgres import Database, Postgres
from harness.relay import Relay
from harness.services import free_port
from harness.waiting import wait_until
from harness.workload import Workload
from harness.writers import TABLE


@pytest.fixture
def own_postgres() -> Iterator[Postgres]:
    with Postgres() as service:
        yield service


@pytest.fixture
def own_cluster(binary: Path, tmp_path: Path, own_postgres: Postgres, minio: Minio) -> Iterator[Cluster]:
    """Yields a cluster whose catalog is on a PostgreSQL server of its own, which the test may reconfigure."""
    with Cluster(binary, tmp_path, own_postgres.create_database(), minio.create_bucket()) as empty:
        yield empty


def test_cluster_works_through_a_pooler_in_transaction_mode(cluster: Cluster, pgbouncer: PgBouncer) -> None:
    cluster.url_of = pgbouncer.url_of
    cluster.start(servers=2, workers=1)
    with Workload(cluster.urls) as workload:
        workload.wait_for_progress()
        cluster.servers[0].kill()
        workload.wait_for_progress()
    cluster.wait_until_settled()
    workload.check(Client(cluster.urls()[0]))
    Client(cluster.urls()[0]).verify(TABLE)

    pooled = Database(pgbouncer.url_of(cluster.catalog))
    assert set(pooled.sql("SHOW statement_timeout;" * 12)) == {"0"}, "a setting leaked into the pooler's sessions"


def test_catalog_may_be_published_for_logical_replication(cluster: Cluster) -> None:
    cluster.catalog.sql("SET client_min_messages = error; CREATE PUBLICATION everything FOR ALL TABLES")
    client = Client(cluster.add_server().url)
    client.put_table("t", SPEC)
    client.append("t", None, numbered(range(3)))
    assert client.change("DELETE FROM t WHERE k = 1") == 1
    assert_holds(client, [0, 2])
    unkeyed = "SELECT relname FROM pg_class c WHERE relkind = 'r' AND relnamespace = 'public'::regnamespace"
    assert (
        cluster.catalog.sql(f"{unkeyed} AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)")
        == []
    )


def test_nodes_keep_to_their_few_connections(own_cluster: Cluster) -> None:
    own_cluster.start(servers=2, workers=1)
    others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    with Workload(own_cluster.urls) as workload:
        workload.wait_for_progress()
        assert 3 <= own_cluster.catalog.number(f"{others} AND backend_type = 'client backend'") <= 2 * 5 + 3


def test_demoted_primary_is_not_read(own_cluster: Cluster, own_postgres: Postgres) -> None:
    client = Client(own_cluster.add_server().url)
    client.put_table("t", SPEC)
    own_postgres.restart_with({"standby.signal": b""})
    wait_until(lambda: "standby" in refusal(partial(client.count, "t")).message, "the node to notice")
    assert refusal(partial(client.count, "t")).status == 503

    own_cluster.catalog.sql("SELECT pg_promote()")
    assert RetryingClient(own_cluster.urls).count("t") == 0


def test_url_cannot_turn_off_the_check_of_the_certificate(
    own_cluster: Cluster, own_postgres: Postgres, tmp_path: Path
) -> None:
    real, other = issue_certificate(tmp_path / "real"), issue_certificate(tmp_path / "other")
    tls = {"server.crt": real.chain.read_bytes(), "server.key": real.key.read_bytes()}
    own_postgres.restart_with(tls | {"postgresql.auto.conf": b"ssl = on"})

    for mode, environment in (
        ("require", {}),
        ("require", {"PGSSLMODE": "verify-full"}),
        ("disable", {"PGSSLMODE": "verify-full"}),
    ):
        own_cluster.url_of = lambda catalog, mode=mode: f"{catalog.url}?sslmode={mode}"
        own_cluster.environment = environment | {"PGSSLROOTCERT": str(other.authority)}
        with pytest.raises(StartError, match="certificate"):
            own_cluster.add_server()
        own_cluster.environment = environment | {"PGSSLROOTCERT": str(real.authority)}
        own_cluster.add_server().terminate()


def test_catalog_that_vanishes_and_returns_at_another_address(
    cluster: Cluster, postgres: Postgres, tmp_path: Path
) -> None:
    hosts, launcher, port = tmp_path / "hosts", tmp_path / "launcher", free_port()
    hosts.write_text("127.0.0.2 catalog.test\n")
    script = shlex.quote(f'mount --bind {shlex.quote(str(hosts))} /etc/hosts && exec "$0" "$@"')
    launcher.write_text(f'#!/bin/sh\nexec unshare --map-root-user --mount sh -c {script} "{cluster.binary}" "$@"\n')
    launcher.chmod(0o755)
    cluster.binary = launcher
    cluster.url_of = lambda catalog: catalog.url.replace(f"127.0.0.1:{postgres.port}", f"catalog.test:{port}")

    with Relay(("127.0.0.2", port), postgres.port) as old, Relay(("127.0.0.3", port), postgres.port):
        cluster.start(servers=2, workers=1)
        with Workload(cluster.urls) as workload:
            workload.wait_for_progress()
            old.drop_packets()
            with pytest.raises(TimeoutError):
                Client(cluster.urls()[0], timeout=1).count(TABLE)
            hosts.write_text("127.0.0.3 catalog.test\n")
            returned_at = time.monotonic()
            for number, url in enumerate(cluster.urls()):
                # Append to a new table, which needs the catalog.
                # An existing table's open log could take rows without it.
                api = RetryingClient(partial(list, [url]))
                api.put_table(f"t{number}", SPEC)
                api.append(f"t{number}", None, numbered([1]))
                assert api.count(TABLE) > 0
            seconds = time.monotonic() - returned_at
            print(f"appends and queries resumed {seconds:.1f} s after the catalog's return")
            assert seconds < 30
            workload.wait_for_progress()
        cluster.wait_until_settled()
        workload.check(Client(cluster.urls()[0]))


def test_any_server_takes_rows_while_the_catalog_is_down(cluster: Cluster, postgres: Postgres) -> None:
    cluster.flags |= STILL
    cluster.start(workers=0)
    cluster.wait_for_heartbeats()
    first = cluster.clients()[0]
    first.put_table("t", SPEC)
    first.put_stream("t", "s")
    first.append("t", "s", numbered([0]), 0)
    cluster.wait_for_heartbeats()

    with postgres.down():
        # Every server must accept appends, although at least one has never seen the table and cannot look it up now.
        for offset, client in enumerate(cluster.clients(), start=1):
            client.append("t", "s", numbered([offset]), offset)
            client.append("t", None, numbered([10 + offset]))
        assert refusal(partial(first.append, "t", "unknown", numbered([9]), 0)).status == 503
    assert_holds(RetryingClient(cluster.urls), [0, 1, 2, 3, 11, 12, 13])
