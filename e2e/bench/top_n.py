"""The Top-N suite on warm tables: Eddyline beside the best variants of ClickHouse and DuckDB."""

from pathlib import Path

from bench import chart, comparison, speed_ups, suite
from bench.comparison import Result
from bench.dialects import CLICKHOUSE, DUCKDB, EDDYLINE
from bench.report import MB, megabytes
from bench.section import Section, Setup, Target
from bench.speed_ups import PEERS

LEAST_SPEED_UPS = {CLICKHOUSE: 10, DUCKDB: 6}

NOTE = f"""\
Past LIMIT {suite.GATE:,}, Eddyline and ClickHouse have `{suite.OPEN_GATE}`.
The primary-key table is fully merged in all engines, and ClickHouse reads its own with `FINAL`.
Answers may differ in their choice among ties."""


def run(setup: Setup) -> Section:
    results = comparison.with_peers(setup, setup.chosen(suite.QUERIES))
    if setup.chart:
        _draw(setup.chart, results)
    top_3_reads = [result.usage.bytes_read for result in results if result.query == suite.top_reviews(3)]
    targets = [Target("The top 3 reads under 1 MB", megabytes(read), read < MB) for read in top_3_reads]
    if setup.peers:
        targets += _peer_targets(results)
    return Section("Top-N suite", f"{speed_ups.markdown(setup, results)}\n{NOTE}", targets)


def _peer_targets(results: list[Result]) -> list[Target]:
    targets = [speed_ups.slowest_target("No Top-N query is slower than the better peer", results, PEERS, 1)]
    if len(results) == len(suite.QUERIES):
        varied = [result for result in results if result.query.varies]
        targets += speed_ups.mean_targets("The Top-N queries", results, LEAST_SPEED_UPS)
        # By themselves too, so that repeated rows cannot carry the suite.
        targets += speed_ups.mean_targets("The Top-N queries with changing constants", varied, LEAST_SPEED_UPS)
    return targets


def _draw(path: Path, results: list[Result]) -> None:
    titles = {query.name: query.title for query in suite.QUERIES}
    times = {titles[each.query.name]: {name: time.seconds for name, time in each.timings.items()} for each in results}
    path.write_text(chart.bars(times, [EDDYLINE, *PEERS]))
