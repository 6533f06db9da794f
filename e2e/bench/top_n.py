"""The Top-N suite on warm tables: Eddyline beside ClickHouse's best variant and DuckDB."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import geometric_mean

import pyarrow as pa
import pyarrow.compute as pc

from bench import chart, clickhouse, duck, report, served, suite, tables, texts, timing
from bench.answers import BenchmarkError, Row, disagreement
from bench.report import MB, MIB, megabytes, milliseconds, progress
from bench.section import Section, Setup, Target
from bench.served import Eddyline, Usage
from bench.suite import TopN
from bench.timing import Contender, Timing

TITLE = "Top-N suite"
LEAST_SPEED_UPS = {"ClickHouse": 5, "DuckDB": 2}

METHOD = f"""\
Medians of {timing.LEAST_RUNS} to {timing.MOST_RUNS} warm runs, in which the engines take turns. No results are cached.
Eddyline is timed over HTTP and ClickHouse in process, both returning JSON. DuckDB runs in process on its own format,
within {duck.MEMORY_LIMIT} of memory, and returns Arrow, which is less work than JSON. Its time is the better of two:
at its defaults, and with `late_materialization_max_rows` above every LIMIT.
ClickHouse's time is its best of three: at its defaults, with a minmax index on the sort column, and on Eddyline's
Parquet files. Past LIMIT {suite.GATE:,}, it and Eddyline have `{suite.OPEN_GATE}`.
The primary-key table is fully merged in all engines, and ClickHouse reads its own with `FINAL`.
The answers, fetched once as Arrow, agree up to ties."""


@dataclass(frozen=True)
class Result:
    query: TopN
    # Each engine's timing, by the engine's name.
    timings: Mapping[str, Timing]
    usage: Usage

    def speed_up(self, peer: str) -> float:
        return self.timings[peer].seconds / self.timings["Eddyline"].seconds


def run(setup: Setup) -> Section:
    queries = [query for query in suite.QUERIES if not setup.queries or query.name in setup.queries]
    if not queries:
        return Section(TITLE, "None of its queries was chosen.")
    with served.started(setup, served.JSON) as ours:
        if not setup.peers:
            results = [_time(query, ours, {}, lambda *_: None) for query in queries]
            return Section(TITLE, _own_table(results), _own_targets(setup, results))
        with duck.opened(setup) as duckdb, clickhouse.variants(setup, ours.parquet_files) as variants:
            results = []
            for query in queries:
                peers = {
                    "DuckDB": Contender(query.duckdb_sql(), duckdb.variants()),
                    "ClickHouse": Contender(query.sql(), variants),
                }
                results.append(_time(query, ours, peers, _Check(query, duckdb)))
    if setup.chart:
        times = {each.query.title: {name: time.seconds for name, time in each.timings.items()} for each in results}
        setup.chart.write_text(chart.bars(times, ["Eddyline", *LEAST_SPEED_UPS]))
    return Section(TITLE, f"{_peer_table(results)}\n\n{METHOD}", _peer_targets(results) + _own_targets(setup, results))


def _time(
    query: TopN, ours: Eddyline, peers: Mapping[str, Contender], check: Callable[[str, pa.Table], None]
) -> Result:
    timings = timing.race({**peers, "Eddyline": Contender(query.sql(), {"HTTP": ours})}, check)
    progress(f"{query.name}: {', '.join(f'{name} {milliseconds(time.seconds)}' for name, time in timings.items())}")
    return Result(query, timings, ours.usage(query.sql()))


class _Check:
    """Checks that each engine's answer agrees with the first engine's.

    Every returned row must also be among the rows that DuckDB finds with a plain filter on the sort key.
    """

    def __init__(self, query: TopN, duckdb: duck.DuckDb) -> None:
        self._query = query
        self._duckdb = duckdb
        self._first_engine = ""
        self._expected: list[Row] = []
        self._candidates: list[Row] = []

    def __call__(self, engine: str, answer: pa.Table) -> None:
        query, rows = self._query, self._rows(answer)
        if not rows:
            raise BenchmarkError(f"{query.name}: {engine} returns no rows")
        if not self._expected:
            worst_key = (pc.min if query.descending else pc.max)(answer[query.key]).as_py()
            self._first_engine, self._expected = engine, rows
            self._candidates = self._rows(self._duckdb.fetch(query.candidates_sql(), worst_key))
        if difference := disagreement(rows, self._expected, self._candidates):
            raise BenchmarkError(f"{query.name}: {engine} differs from {self._first_engine}: {difference}")

    def _rows(self, table: pa.Table) -> list[Row]:
        return list(zip(texts.lines(table, self._query.sort_columns), texts.lines(table), strict=True))


def _mean_speed_up(results: list[Result], peer: str) -> float:
    return geometric_mean(result.speed_up(peer) for result in results)


def _peer_targets(results: list[Result]) -> list[Target]:
    if len(results) < len(suite.QUERIES):
        return []
    targets = []
    for peer, least in LEAST_SPEED_UPS.items():
        mean = _mean_speed_up(results, peer)
        claim = f"The Top-N suite is {least} times as fast as {peer}, by geometric mean"
        targets.append(Target(claim, f"{mean:.2f}x", mean >= least))
    worst = min(results, key=lambda result: result.speed_up("ClickHouse"))
    ratio = worst.speed_up("ClickHouse")
    return [
        *targets,
        Target("No Top-N query is slower than ClickHouse", f"{ratio:.2f}x ({worst.query.title})", ratio >= 1),
    ]


def _own_targets(setup: Setup, results: list[Result]) -> list[Target]:
    top_3_reads = [result.usage.bytes_read for result in results if result.query == suite.top_reviews(3)]
    peak = max(load.peak_resident_bytes for load in tables.loads(setup).values())
    return [
        *(Target("The top 3 reads under 1 MB", megabytes(read), read < MB) for read in top_3_reads),
        Target("The server stays under 1 GiB while loading", f"{peak / MIB:,.0f} MiB", peak < 1_024 * MIB),
    ]


def _peer_table(results: list[Result]) -> str:
    engines = ["Eddyline", *LEAST_SPEED_UPS]
    header = ["Query", *engines, *(f"Speed-up on {peer}" for peer in LEAST_SPEED_UPS), "ClickHouse's best", "bytesRead"]
    rows = [
        [
            result.query.title,
            *(milliseconds(result.timings[engine].seconds) for engine in engines),
            *(f"{result.speed_up(peer):.2f}x" for peer in LEAST_SPEED_UPS),
            result.timings["ClickHouse"].variant,
            megabytes(result.usage.bytes_read),
        ]
        for result in results
    ]
    means = [
        "**Geometric mean**",
        *(milliseconds(geometric_mean(result.timings[engine].seconds for result in results)) for engine in engines),
        *(f"**{_mean_speed_up(results, peer):.2f}x**" for peer in LEAST_SPEED_UPS),
    ]
    return report.table(header, [*rows, [*means, "", ""]], "--:")


def _own_table(results: list[Result]) -> str:
    rows = (
        [
            result.query.title,
            milliseconds(result.timings["Eddyline"].seconds),
            str(result.timings["Eddyline"].runs),
            megabytes(result.usage.bytes_read),
            megabytes(result.usage.peak_memory_bytes),
        ]
        for result in results
    )
    table = report.table(["Query", "Eddyline", "Runs", "bytesRead", "Query memory"], rows, "--:")
    return f"{table}\n\nMedians of warm runs over HTTP, returning JSON. Without peers, the answers are not checked."
