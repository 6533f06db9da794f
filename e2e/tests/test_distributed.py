"""Large queries are spread over the stream servers, on one snapshot, and never give a partial answer."""

import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection, IncompleteRead
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import pytest

from harness.client import Client, refusal
from harness.cluster import Cluster
from harness.credentials import issue_certificate, token_of, write_key, write_tokens
from harness.distributed import (
    ALONE,
    ROW_GROUP_ROWS,
    SCANS,
    append_arrow,
    distributed_over,
    outcomes,
    start_three_servers,
)
from harness.exchange import Request
from harness.proxy import Hold, is_file_get
from harness.waiting import TIMEOUT_SECONDS, wait_until

# These keys fill three row groups, one for each server.
KEYS = range(2 * ROW_GROUP_ROWS + 5_000)
SPEC = {
    "columns": [{"name": "k", "type": "int64"}, {"name": "n", "type": "int64"}, {"name": "body", "type": "string"}],
    "clusterBy": ["k"],
    "settings": {"min_rows_for_distributed_query": 100_000},
}
TOTALS = "SELECT k % 5 AS g, count(*) AS c, sum(n) AS s FROM t GROUP BY g ORDER BY g"
TASKS = "/internal/v1/tasks"
GRANTS = {"admin": {"rights": "admin"}, "writer": {"rights": "write"}, "reader": {"rights": "read"}}
# Maps each row's key `k` to its value in the column `n`.
Values = dict[int, int]


def scattered(keys: range, shift: int = 0) -> Values:
    """Returns a value for each key. The values are distinct, and not in the order of the keys."""
    return {k: k * 7_919 % 200_003 + shift for k in keys}


def append(client: Client, values: Values) -> Values:
    append_arrow(client, "t", pa.table({"k": [*values], "n": [*values.values()], "body": [f"row {k}" for k in values]}))
    return values


def create(client: Client, **spec: object) -> Values:
    """Creates the table `t` as one file that no other server has read, and returns its values."""
    client.put_table("t", SPEC | spec)
    values = append(client, scattered(KEYS))
    client.optimize("t")
    return values


def totals(values: Values) -> list[tuple[int, int, int]]:
    groups = [[n for k, n in values.items() if k % 5 == group] for group in range(5)]
    return [(group, len(members), sum(members)) for group, members in enumerate(groups)]


def hold_reads_of_last_server(cluster: Cluster) -> Hold:
    hold = cluster.proxies[cluster.servers[-1]].fault = Hold(is_file_get)
    return hold


@pytest.fixture
def clients(cluster: Cluster, tmp_path: Path) -> list[Client]:
    write_key(tmp_path / "keys", "first")
    cluster.flags["--keys"] = str(tmp_path / "keys")
    start_three_servers(cluster, proxied=True)
    return cluster.clients()


def test_only_large_queries_are_spread(cluster: Cluster, clients: list[Client]) -> None:
    values = create(clients[0])
    clients[0].put_table("small", SPEC)
    clients[0].append("small", None, [{"k": 1, "n": 2}])

    for sql, expected in (
        ("SELECT sum(n) FROM small", [(2,)]),
        ("SELECT sum(n) FROM t WHERE k < 100", [(sum(values[k] for k in range(100)),)]),
        ("SELECT body FROM t WHERE k = 40000", [("row 40000",)]),
        ("SELECT body FROM t ORDER BY k LIMIT 1", [("row 0",)]),
        (f"{TOTALS} SETTINGS min_rows_for_distributed_query = {len(KEYS) + 1}", totals(values)),
        (f"{TOTALS} {ALONE}", totals(values)),
    ):
        assert clients[0].query(sql) == expected, sql
        assert (outcomes(clients[0]), cluster.metric(SCANS)) == ((0, 0), 0), sql

    for asked in clients:
        with distributed_over(clients, asked):
            assert asked.query(TOTALS) == totals(values)


def test_figures_include_what_the_other_servers_read(clients: list[Client]) -> None:
    create(clients[0])

    def stats(sql: str) -> Any:
        return clients[0].call("POST", "/v1/query", {"sql": sql})["stats"]

    def whole_stats() -> Any:
        with distributed_over(clients, clients[0]):
            found = stats(TOTALS)
        # A reply leaves out the figures of a server that is slow to report them.
        return found if found["rowsRead"] >= len(KEYS) else None

    alone, together = stats(f"{TOTALS} {ALONE}"), wait_until(whole_stats, "the figures of every server")
    assert together["rowsRead"] == alone["rowsRead"] == len(KEYS)
    # Each server needs the file's index, but no page is read twice.
    assert alone["bytesRead"] <= together["bytesRead"] < 1.5 * alone["bytesRead"]


@pytest.mark.parametrize(
    "spec",
    [{}, {"primaryKey": ["k"]}, {"encryption": {"key": "first"}}],
    ids=["plain", "primary_key", "encrypted"],
)
def test_files_masks_and_open_logs_are_read_as_one_snapshot(
    cluster: Cluster, clients: list[Client], background: ThreadPoolExecutor, spec: dict[str, object]
) -> None:
    asked = clients[0]
    values = create(asked, **spec)
    assert asked.change("DELETE FROM t WHERE k % 1000 = 1") == len(KEYS[1::1000])
    values = {k: n for k, n in values.items() if k % 1000 != 1}
    for number, client in enumerate(clients):
        values |= append(client, scattered(range(180_000 + number, 180_300, 3)))
        if "primaryKey" in spec:
            # New versions of rows in every row group.
            values |= append(client, scattered(KEYS[10 + number :: 1000], shift=1_000_000))
    # With a primary key, one server takes all the rows of the default stream.
    assert sum(bool(cluster.streamlets_of(server)) for server in cluster.servers) == (1 if "primaryKey" in spec else 3)

    hold = hold_reads_of_last_server(cluster)
    with distributed_over(clients, asked):
        running = background.submit(asked.query, TOTALS)
        hold.wait_for_request()
        later = values | append(clients[1], scattered(range(190_000, 190_100)))
        assert asked.change("DELETE FROM t WHERE k % 1000 = 2") > 0
        later = {k: n for k, n in later.items() if k % 1000 != 2}
        later |= append(clients[2], scattered(range(190_100, 190_200)))
        assert not running.done()
        hold.release()
        assert running.result() == totals(values)

    with distributed_over(clients, clients[1]):
        assert clients[1].query(TOTALS) == totals(later)
    best = sorted(later, key=lambda k: -later[k])[:5]
    with distributed_over(clients, clients[2]):
        found = clients[2].query("SELECT k, n, body FROM t ORDER BY n + 1 DESC LIMIT 5")
    assert found == [(k, later[k], f"row {k}") for k in best]


def test_top_n_sends_only_keys_and_row_ids(clients: list[Client]) -> None:
    asked = clients[0]
    values = create(asked)
    ascending = sorted(values, key=lambda k: values[k])

    for rest, keys in (
        ("WHERE n % 3 = 1 ORDER BY n LIMIT 7", [k for k in ascending if values[k] % 3 == 1][:7]),
        ("ORDER BY n * 2 DESC LIMIT 4 OFFSET 3", ascending[::-1][3:7]),
    ):
        sql = f"SELECT k, n, body FROM t {rest}"
        plan = "\n".join(asked.column(f"EXPLAIN {sql}"))
        above, network, below = plan.partition("NetworkCoalesceExec")
        assert network and "Lookup: t=[k, body]" in above, plan
        assert re.findall(r"table=t, columns=\[(.*?)\]", below) == ["n, _eddyline_row"], plan
        with distributed_over(clients, asked):
            assert asked.query(sql) == [(k, values[k], f"row {k}") for k in keys]


def test_query_is_run_again_when_a_server_dies_midway(
    cluster: Cluster, clients: list[Client], background: ThreadPoolExecutor
) -> None:
    values = create(clients[0])
    hold = hold_reads_of_last_server(cluster)
    running = background.submit(clients[0].query, TOTALS)
    hold.wait_for_request()
    assert outcomes(clients[0]) == (1, 0)

    cluster.servers[-1].kill()

    assert running.result() == totals(values)
    assert outcomes(clients[0]) == (1, 1)
    hold.release()


def test_query_is_run_again_when_a_server_is_dead_already(cluster: Cluster, clients: list[Client]) -> None:
    values = create(clients[0])
    with distributed_over(clients, clients[0]):
        assert clients[0].query(TOTALS) == totals(values)

    cluster.servers[-1].kill()

    # Both remaining servers still take the dead one to be alive. Only the first has had a connection to it.
    assert [client.query(TOTALS) for client in clients[:2]] == [totals(values)] * 2
    assert [outcomes(client) for client in clients[:2]] == [(2, 1), (1, 1)]


def test_reply_that_has_begun_breaks_when_a_server_dies(cluster: Cluster, clients: list[Client]) -> None:
    create(clients[0])
    hold = hold_reads_of_last_server(cluster)
    with closing(HTTPConnection(urlsplit(clients[0].url).netloc, timeout=TIMEOUT_SECONDS)) as connection:
        # The two unblocked servers produce more rows than a server buffers, so the reply begins before
        # the third is done.
        connection.request("POST", "/v1/query", "SELECT repeat(body, 10) FROM t", {"accept": "text/csv"})
        reply = connection.getresponse()
        assert reply.status == 200
        hold.wait_for_request()

        cluster.servers[-1].kill()

        with pytest.raises((IncompleteRead, ConnectionError)):
            reply.read()
    assert outcomes(clients[0]) == (1, 1)
    hold.release()


@pytest.mark.parametrize("has_tokens", [False, True], ids=["without_tokens", "with_tokens"])
def test_only_nodes_may_send_tasks(cluster: Cluster, tmp_path: Path, has_tokens: bool) -> None:
    if has_tokens:
        write_tokens(tmp_path / "tokens.yaml", GRANTS)
        cluster.flags["--tokens"] = str(tmp_path / "tokens.yaml")
    anonymous = Client(cluster.add_server().url)
    (node_secret,) = cluster.catalog.sql("SELECT node_secret FROM identity")
    node = replace(anonymous, token=node_secret)
    (protocol,) = re.findall(r"eddyline-tasks/\S+", refusal(partial(node.call, "GET", TASKS)).message)
    upgrade = Request("GET", TASKS, {"connection": "upgrade", "upgrade": protocol})

    for token in (None, node_secret[:-1], *map(token_of, GRANTS)):
        assert refusal(partial(replace(anonymous, token=token).send, upgrade)).status in (401, 403)
    assert node.send(upgrade).status == 101


def test_query_is_distributed_over_tls(cluster: Cluster, tmp_path: Path) -> None:
    certificate = issue_certificate(tmp_path / "tls")
    write_tokens(tmp_path / "tokens.yaml", GRANTS)
    cluster.flags |= {
        "--tokens": str(tmp_path / "tokens.yaml"),
        "--tls-cert": str(certificate.chain),
        "--tls-key": str(certificate.key),
        "--tls-ca": str(certificate.authority),
    }
    start_three_servers(cluster)
    assert all(url.startswith("https://") for url in cluster.urls())
    tls = ssl.create_default_context(cafile=certificate.authority)
    clients = [Client(url, token_of("admin"), tls) for url in cluster.urls()]
    values = create(clients[0])

    with distributed_over(clients, clients[1]):
        assert replace(clients[1], token=token_of("reader")).query(TOTALS) == totals(values)
