"""Seeded random queries, on tables with a history of changes, give the answers that DuckDB gives.

EDDYLINE_E2E_SEED picks other tables and queries, and EDDYLINE_E2E_QUERIES sets the number of queries of each shape.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from random import Random

import duckdb
import pytest

from agreement import shapes, tables
from agreement.answers import disagreement
from harness.client import Client
from harness.cluster import STILL, command_line
from harness.node import Node
from harness.waiting import wait_until

SEED = int(os.environ.get("EDDYLINE_E2E_SEED", "1"))
QUERIES_PER_SHAPE = int(os.environ.get("EDDYLINE_E2E_QUERIES", "13"))


@pytest.fixture(scope="module")
def reference() -> Iterator[duckdb.DuckDBPyConnection]:
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as connection:
        # DuckDB's optimizer is turned off, because it can mishandle NaN.
        connection.execute("PRAGMA disable_optimizer")
        yield connection


@pytest.fixture(scope="module")
def api(
    binary: Path, reference: duckdb.DuckDBPyConnection, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Client]:
    # A stream server converts nothing by itself, and with these flags no fragment closes by the clock.
    with Node(binary, tmp_path_factory.mktemp("agreement"), "--role", "stream-server", *command_line(STILL)) as node:
        client = Client(node.url)
        tables.create(client, reference, SEED)
        yield client
        assert "panicked" not in node.log()


def assert_agreement(api: Client, reference: duckdb.DuckDBPyConnection, name: str, shape: shapes.Shape) -> int:
    """Asserts that both systems agree on random queries of this shape. Returns how many of them had a lazy plan."""
    random, failures, lazy_queries = Random(f"{SEED} {name}"), [], 0
    decisions = api.metric("eddyline_lazy_decisions_total", reason="lazy")
    for _ in range(QUERIES_PER_SHAPE):
        query = shape(random)
        if difference := disagreement(api, reference, query):
            failures.append(f"{query.sql}\n    {difference}")
        before, decisions = decisions, api.metric("eddyline_lazy_decisions_total", reason="lazy")
        lazy_queries += decisions > before
    if failures:
        pytest.fail("\n".join([f"With seed {SEED}:", *failures]), pytrace=False)
    return lazy_queries


@pytest.mark.parametrize("table", tables.TABLES)
def test_tables_agree(api: Client, reference: duckdb.DuckDBPyConnection, table: str) -> None:
    figures = "files > 1, removed_rows > 0, log_rows > 0, tombstones > 0"
    layout = api.query(f"SELECT {figures} FROM system.tables WHERE name = '{table}'")
    assert layout == [(True, True, table != tables.CONVERTED_TABLE, table in tables.KEYED_TABLES)]
    assert disagreement(api, reference, shapes.Query(f"SELECT * FROM {table}", ordered_columns=0)) is None


@pytest.mark.parametrize("name", shapes.EAGER_SHAPES)
def test_eager_shapes_agree(api: Client, reference: duckdb.DuckDBPyConnection, name: str) -> None:
    assert_agreement(api, reference, name, shapes.EAGER_SHAPES[name])


@pytest.mark.parametrize("name", shapes.LAZY_SHAPES)
def test_lazy_shapes_agree(api: Client, reference: duckdb.DuckDBPyConnection, name: str) -> None:
    assert assert_agreement(api, reference, name, shapes.LAZY_SHAPES[name]) > QUERIES_PER_SHAPE / 2


def test_lazy_final_agrees(api: Client, reference: duckdb.DuckDBPyConnection) -> None:
    def key_sets_used() -> float:
        return api.metric("eddyline_scan_decisions_total", setting="query_plan_optimize_lazy_final", reason="used")

    before = key_sets_used()
    assert assert_agreement(api, reference, "lazy final", shapes.lazy_final) > QUERIES_PER_SHAPE / 2
    # A scan's decisions are counted when its query ends, which may be after the reply.
    wait_until(lambda: key_sets_used() - before > QUERIES_PER_SHAPE / 4, "scans to have used key sets")
