"""Three servers together answer TPC-H's queries as one does alone."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from harness.client import Client
from harness.cluster import Cluster
from harness.distributed import ALONE, ROWS, SCANS, distributed_over, start_three_servers
from harness.minio import Minio
from harness.postgres import Postgres
from harness.tpch import PARAMETERS, TABLES, Tpch

# A scan is distributed from this many rows up. Three tables have more, and every query reads one of them.
MIN_ROWS = 50_000
# The timeout is long enough for an unoptimized binary on a busy machine.
TIMEOUT_SECONDS = 600


@pytest.fixture(scope="module")
def tpch(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Tpch:
    return Tpch.generate(binary, tmp_path_factory.mktemp("tpch"))


@pytest.fixture(scope="module")
def loaded(
    binary: Path, tmp_path_factory: pytest.TempPathFactory, postgres: Postgres, minio: Minio, tpch: Tpch
) -> Iterator[Cluster]:
    with Cluster(
        binary, tmp_path_factory.mktemp("nodes"), postgres.create_database(), minio.create_bucket()
    ) as cluster:
        start_three_servers(cluster)
        client = Client(cluster.servers[0].url, timeout=TIMEOUT_SECONDS)
        with ThreadPoolExecutor(max_workers=2) as pool:
            list(pool.map(lambda table: tpch.load(client, table, min_rows_for_distributed_query=MIN_ROWS), TABLES))
        yield cluster


@pytest.mark.parametrize("number", PARAMETERS)
def test_three_servers_return_what_one_returns(
    loaded: Cluster, tpch: Tpch, background: ThreadPoolExecutor, number: int
) -> None:
    clients = [replace(client, timeout=TIMEOUT_SECONDS) for client in loaded.clients()]
    asked, sql = clients[number % 3], tpch.query(number)
    # Only `lineitem` and `orders` are large enough for every server to read rows. `partsupp`, the next largest, has
    # just two row groups. So for the other queries, count scans instead of rows.
    work = ROWS if "lineitem" in sql or "orders" in sql else SCANS
    logged = [len(server.log()) for server in loaded.servers]

    try:
        with distributed_over(clients, asked, work):
            running_alone = background.submit(asked.query, f"{sql} {ALONE}")
            together, alone = asked.query(sql), running_alone.result()
    finally:
        # pytest shows the printed logs if the test fails.
        log = "".join(server.log()[start:] for server, start in zip(loaded.servers, logged, strict=True))
        print(log)

    assert together == alone
    # Make sure that the query matched some rows. A sum over no rows still returns one row, which holds NULL.
    assert alone and None not in alone[0]
    assert "panicked" not in log
