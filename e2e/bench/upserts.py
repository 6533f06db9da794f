"""The top 10 of a primary-key table after a few random upserts, as the table grows tenfold."""

from dataclasses import replace
from pathlib import Path

from bench import comparison, duck, eddyline, loaded, scratch, served, suite, tables
from bench.appends import ARROW, arrow_body, batches, send
from bench.measured import milliseconds
from bench.section import Section, Setup
from bench.series import Growth, Series
from bench.tables import Table
from harness.client import Client as Api
from harness.node import Node
from harness.waiting import wait_until

SHARES_OF_REVIEWS = (0.1, 1)
UPSERTS = 5_000
ROWS_PER_APPEND = 100
MOST_GROWTH = 2


def run(setup: Setup) -> Section:
    upserts = setup.scaled(UPSERTS)
    sized = [tables.upserted_reviews(setup.shrunk(share), upserts) for share in SHARES_OF_REVIEWS]
    with scratch.directory(setup, "upserts") as directory:
        directories = [_upserted(setup, directory / str(table.rows), table) for table in sized]
        figures = _figures(setup, "Upserts in the log", directories, sized)
        for each in directories:
            _settle(setup, each)
        figures += _figures(setup, "Upserts settled", directories, sized)
    note = (
        f"The top 10 by `helpful_votes`, after {upserts:,} upserts of random keys into an optimized table. "
        "The servers' role holds each state still. Requests are those of a new server's first run. "
        "The answers agree with DuckDB's."
    )
    series = Series("rows", [table.rows for table in sized], figures, note)
    return Section("A primary key after upserts", series.markdown(), series.targets())


def _upserted(setup: Setup, directory: Path, table: Table) -> Path:
    """A copy of the kept node with the table's first file, and the second in its log."""
    first_versions = replace(table, files=table.files[:1])
    kept = loaded.own_node_dir(
        setup, f"keyed-{table.rows}", lambda path: scratch.prepare(setup.binary, path, [first_versions])
    )
    with Node(setup.binary, loaded.copy(kept, directory), *scratch.NO_COMPACTION) as node:
        for batch in batches(table.files[1], ROWS_PER_APPEND):
            send(Api(node.url), table.name, ARROW, arrow_body(batch))
        node.terminate()
    return directory


def _settle(setup: Setup, directory: Path) -> None:
    with Node(setup.binary, directory) as node:
        waiting = "SELECT log_rows + unsettled_rows FROM system.tables"
        wait_until(lambda: Api(node.url).column(waiting) == [0], "the upserts to settle", eddyline.TIMEOUT_SECONDS)
        node.terminate()


def _figures(setup: Setup, state: str, directories: list[Path], sized: list[Table]) -> list[Growth]:
    query = suite.PRIMARY_KEY
    nodes = {f"{each.name} rows": Node(setup.binary, each, *scratch.NO_COMPACTION) for each in directories}
    with served.all_serving(nodes) as engines:
        # Each size has its own answer, so the race cannot check them.
        timings = comparison.race(setup, query, engines, None)
        for (name, variants), table in zip(engines.items(), sized, strict=True):
            with duck.on_files(table) as duckdb:
                comparison.check(setup, query, {name: variants[served.HTTP]}, duckdb)
    requests = [comparison.first_run(setup, node, query)[1].store_requests for node in nodes.values()]
    return [
        Growth(f"{state}, requests of the top 10", requests, "{:,.0f}".format, MOST_GROWTH),
        Growth(f"{state}, time of the top 10", [each.seconds for each in timings.values()], milliseconds, MOST_GROWTH),
    ]
