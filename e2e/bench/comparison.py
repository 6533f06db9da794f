"""Times queries on several engines, or on several Eddyline nodes, and checks their answers."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa

from bench import clickhouse, duck, loaded, served, timing
from bench.dialects import CLICKHOUSE, DATAFUSION, DUCKDB, EDDYLINE
from bench.duck import DuckDb
from bench.query import Draw, Query, tables_of
from bench.reference import Reference
from bench.report import milliseconds, progress
from bench.section import Setup
from bench.served import Usage
from bench.stock_datafusion import DataFusion
from bench.timing import Timing, Variant
from harness.node import Node

# By engine, then by the name of the variant.
Engines = Mapping[str, Mapping[str, Variant]]


@dataclass(frozen=True)
class Result:
    query: Query
    # By engine.
    timings: Mapping[str, Timing]
    # Eddyline's, on a server that has just started.
    first_seconds: float
    usage: Usage

    def speed_up(self, peer: str) -> float:
        return self.timings[peer].seconds / self.timings[EDDYLINE].seconds


def with_peers(setup: Setup, queries: Sequence[Query], with_datafusion: bool = False) -> list[Result]:
    """On the kept tables. If the setup has no peers, Eddyline runs alone and its answers are not checked."""
    names = tables_of(queries)
    node = Node(setup.binary, loaded.node_dir(setup, names))
    with ExitStack() as stack:
        ours = stack.enter_context(served.serving(node))
        engines: dict[str, Mapping[str, Variant]] = {EDDYLINE: {served.HTTP: ours}}
        duckdb = stack.enter_context(duck.opened(setup, names)) if setup.peers else None
        if duckdb:
            files = {name: ours.parquet_files(name) for name in names}
            engines[CLICKHOUSE] = stack.enter_context(clickhouse.variants(setup, files))
            engines[DUCKDB] = duckdb.variants()
            if with_datafusion:
                engines[DATAFUSION] = {clickhouse.PARQUET: DataFusion(files)}
        timings = [race(setup, query, _variants_for(query, engines), duckdb) for query in queries]
    # After the warm runs, so that the files are in the page cache and only the server's own caches are empty.
    first_runs = [first_run(setup, node, query) for query in queries]
    return [Result(query, times, *first) for query, times, first in zip(queries, timings, first_runs, strict=True)]


def race(setup: Setup, query: Query, engines: Engines, duckdb: DuckDb | None) -> dict[str, Timing]:
    """The warm time of each engine. With `duckdb`, the answers must agree with its own."""
    reference = Reference(query, duckdb) if duckdb else None

    def sql(engine: str, draw: int) -> str:
        return query.sql(engine, Draw(draw, setup.scale))

    def verify(engine: str, draw: int, answer: pa.Table) -> None:
        if reference:
            reference.check(engine, Draw(draw, setup.scale), answer)

    timings = timing.race(engines, timing.Course(sql, verify, query.varies, setup.budget_seconds))
    progress(f"{query.name}: {', '.join(f'{name} {milliseconds(time.seconds)}' for name, time in timings.items())}")
    return timings


def check(setup: Setup, query: Query, servers: Mapping[str, Variant], duckdb: DuckDb) -> None:
    """Runs the query once more on each of these Eddyline servers, whose answers must agree with DuckDB's."""
    reference, draw = Reference(query, duckdb), Draw(0, setup.scale)
    for name, server in servers.items():
        reference.check(name, draw, server.fetch(query.sql(EDDYLINE, draw)))


def first_run(setup: Setup, node: Node, query: Query) -> tuple[float, Usage]:
    """Starts the node for just this query, and returns its seconds and what it used."""
    sql = query.sql(EDDYLINE, Draw(0, setup.scale))
    with served.serving(node, announce=False) as engine:
        # Opens the connection and pages the code in, but reads no table.
        engine.run("SELECT 1")
        return timing.seconds_of(engine, sql), engine.usage(sql)


def _variants_for(query: Query, engines: Engines) -> Engines:
    """Leaves out the peers' aids for a Top-N where they would only repeat the defaults."""
    sql = query.sql(EDDYLINE, Draw(0, 1))
    if " LIMIT " in sql and " GROUP BY " not in sql:
        return engines
    aids = (clickhouse.MINMAX, duck.OPEN_GATE)
    return {
        engine: {name: variant for name, variant in variants.items() if name not in aids}
        for engine, variants in engines.items()
    }
