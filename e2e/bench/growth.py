"""How time and memory grow with a table's rows, with its files, and with the number of tables."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import pyarrow as pa

from bench import loaded, machine, many_files, scratch, tables, usage
from bench.answers import BenchmarkError, Row
from bench.appends import ARROW, append, arrow_body, connections, send, timed
from bench.eddyline import Client
from bench.many_files import ROWS_PER_FILE, TABLE
from bench.measured import (
    Measured,
    check_rows,
    check_top_reviews,
    measure,
    mebibytes,
    milliseconds,
    summary,
    top_reviews,
)
from bench.report import MIB, megabytes, progress
from bench.section import Section, Setup
from bench.series import Growth, Series
from harness.client import Client as Api
from harness.node import Node

ROWS_FACTOR = 10
FILES = 10_000
FILES_FACTOR = 100
TABLES = 1_000

WARM_UP_RUNS = 2
RUNS = 15
SCAN_RUNS = 5
APPENDS = 200
STARTS = 3
# How long idle nodes are measured. Every periodic task of a node runs within this time, except a check of all tables
# that runs every ten minutes.
IDLE_SECONDS = 30

# If a query's work is linear in the size, then at N times the size it may take `N * LINEAR_MARGIN` times as long.
LINEAR_MARGIN = 1.2
# How far a query's memory may exceed its allowed growth. Amounts this small are fixed-size buffers, so comparing them
# by ratio means nothing.
SMALL_QUERY_MEMORY = MIB
KIB = 2**10

AGGREGATE = "SELECT product_category, count(*), avg(star_rating), sum(helpful_votes) FROM reviews GROUP BY 1"


def run(setup: Setup) -> Section:
    with scratch.directory(setup, "growth") as directory:
        series = [_rows(setup, directory), _files(setup, directory), _tables(setup, directory)]
    method = "Times are medians of warm runs, in which two servers, one of each size, take turns."
    markdown = "\n\n".join([method, *(each.markdown() for each in series)])
    return Section("Growth", markdown, [target for each in series for target in each.targets()])


def _rows(setup: Setup, directory: Path) -> Series:
    progress("Growth with rows")
    directories = [directory / "rows", loaded.node_dir(setup, ["reviews"])]
    fewer = tables.table(setup.shrunk(1 / ROWS_FACTOR), "reviews")
    scratch.prepare(setup.binary, directories[0], [fewer])
    sizes = [fewer.rows, setup.scaled(tables.REVIEW_ROWS)]
    nodes = [Node(setup.binary, each) for each in directories]
    figures = []
    with _running(nodes) as clients:
        # Zones let a Top-N query read about the same number of pages, however many rows the table has.
        for limit in (3, 100):
            runs = _take_turns(clients, top_reviews(limit), RUNS)
            figures += _time_and_memory(f"Top {limit}", runs, 3)
            for client, each in zip(clients, runs, strict=True):
                check_top_reviews(client, [each], limit)
    # New servers, so that the checks above do not count towards the resident memory.
    with _running(nodes) as clients:
        runs = _take_turns(clients, AGGREGATE, SCAN_RUNS)
        figures += _time_and_memory("Aggregate", runs, ROWS_FACTOR * LINEAR_MARGIN)
        peaks = [machine.peak_resident_bytes(node.pid) for node in nodes]
        figures.append(Growth("Aggregate, peak resident memory", peaks, mebibytes, 2))
    for each, rows in zip(runs, sizes, strict=True):
        check_rows("the aggregate's input", sum(row[1] for row in each.rows), rows)
    return Series(
        "rows", sizes, figures, f"The top is that of `reviews` by `helpful_votes`. The aggregate is `{AGGREGATE}`."
    )


def _files(setup: Setup, directory: Path) -> Series:
    fewer = setup.scaled(FILES // FILES_FACTOR)
    sizes = [fewer, fewer * FILES_FACTOR]
    progress("Growth with files")
    for files in sizes:
        many_files.prepare(setup.binary, directory / f"files-{files}", files)
    nodes = [Node(setup.binary, directory / f"files-{files}", *scratch.NO_COMPACTION) for files in sizes]
    contents = [many_files.content(files) for files in sizes]
    added = sizes[1] - sizes[0]
    lookup_sql = f"SELECT * FROM {TABLE} WHERE id = 0"
    top_sql = f"SELECT * FROM {TABLE} ORDER BY score DESC LIMIT 3"
    scan_sql = f"SELECT sum(score) FROM {TABLE}"

    starts = _start_seconds(nodes)
    with _running(nodes) as clients:
        lookups, tops = _take_turns(clients, lookup_sql, RUNS), _take_turns(clients, top_sql, RUNS)
        resident = [usage.resident_bytes(node) for node in nodes]
        scans = _take_turns(clients, scan_sql, SCAN_RUNS)
        appends = _append_seconds(nodes)
    for content, lookup, top, scan in zip(contents, lookups, tops, scans, strict=True):
        _check(lookup_sql, lookup, _tuples(content.slice(0, 1)))
        _check(top_sql, top, _tuples(content.sort_by([("score", "descending")]).slice(0, 3)))
        _check(scan_sql, scan, [(int(content["score"].to_numpy().sum()),)])

    # The key lookup and the top 3 open a few files at either size. Each further file costs them one zone comparison.
    figures = [
        Growth("Key lookup, time", _seconds(lookups), milliseconds, 1.5, added * 1e-6),
        Growth("Top 3, time", _seconds(tops), milliseconds, 1.5, added * 1e-6),
        Growth("Top 3, bytes read", [each.bytes_read for each in tops], megabytes, 2),
        *_time_and_memory("Sum", scans, FILES_FACTOR * LINEAR_MARGIN),
        Growth("Append, time", appends, milliseconds, 1.5),
        Growth("Resident memory", resident, mebibytes, extra=added * 10 * KIB),
        Growth("Start time", starts, milliseconds, 2),
    ]
    note = (
        f"Each file has {ROWS_PER_FILE} rows and its own range of keys, and the servers' role keeps them unmerged. "
        "The bounds allow a further file 1 µs in a query that skips it, and 10 KiB of resident memory. "
        "That memory is taken before the sum, which opens every file."
    )
    return Series("files", sizes, figures, note)


def _tables(setup: Setup, directory: Path) -> Series:
    sizes = [1, setup.scaled(TABLES, least=2)]
    progress(f"Growth with tables: making {sum(sizes):,}")
    nodes = [_node_with_tables(setup, directory / f"tables-{count}", count) for count in sizes]
    added = sizes[1] - sizes[0]
    sql = f"SELECT * FROM {TABLE} ORDER BY id LIMIT 3"
    idle_seconds = setup.scaled(IDLE_SECONDS, least=2)

    starts = _start_seconds(nodes)
    with _running(nodes) as clients:
        # Skip each node's first check of its tables, which is a cost of starting and not of idling.
        time.sleep(idle_seconds / 10)
        before = [usage.processor_seconds(node) for node in nodes]
        time.sleep(idle_seconds)
        idle = [(usage.processor_seconds(node) - used) / idle_seconds for node, used in zip(nodes, before, strict=True)]
        queries = _take_turns(clients, sql, RUNS)
        appends = _append_seconds(nodes)
        resident = [usage.resident_bytes(node) for node in nodes]
    for each in queries:
        _check(sql, each, _tuples(many_files.rows(0).slice(0, 3)))

    figures = [
        Growth("Query, time", _seconds(queries), milliseconds, 1.5),
        Growth("Append, time", appends, milliseconds, 1.5),
        Growth("Idle processor time", idle, lambda share: f"{share:.1%} of a core", extra=0.02),
        Growth("Resident memory", resident, mebibytes, extra=added * 50 * KIB),
        Growth("Start time", starts, milliseconds, 2),
    ]
    note = (
        f"Each table has one file of {ROWS_PER_FILE} rows, and no retention. A top 3 and one-row appends go to one "
        f"of them. The servers idle for {idle_seconds} s. The bound allows a further table 50 KiB of resident memory."
    )
    return Series("tables", sizes, figures, note)


def _node_with_tables(setup: Setup, directory: Path, count: int) -> Node:
    body = arrow_body(many_files.rows(0))
    with Node(setup.binary, directory, *scratch.SHORT_GRACE) as node:
        api = Api(node.url)
        for name in [TABLE, *(f"{TABLE}_{number}" for number in range(1, count))]:
            api.put_table(name, many_files.SPEC)
            send(api, name, ARROW, body)
            api.optimize(name)
        check_rows("system.files", api.count("system.files"), count)
        scratch.wait_for_collection(node)
        node.terminate()
    return Node(setup.binary, directory)


@contextmanager
def _running(nodes: Sequence[Node]) -> Iterator[list[Client]]:
    with ExitStack() as stack:
        for node in nodes:
            stack.enter_context(node)
        with ExitStack() as clients:
            yield [clients.enter_context(closing(Client(node.url))) for node in nodes]
        for node in nodes:
            node.terminate()


def _take_turns(clients: Sequence[Client], sql: str, runs: int) -> list[Measured]:
    """Runs `sql` on the clients in turn, and returns a summary of each client's runs.

    Taking turns means that a busy spell of the machine slows all clients alike.
    """
    # The condition cache is off, because it would let later runs skip data that the first run had to read.
    settings = {"use_query_condition_cache": False}
    rounds = [[measure(client, sql, settings) for client in clients] for _ in range(WARM_UP_RUNS + runs)]
    return [summary(each) for each in zip(*rounds[WARM_UP_RUNS:], strict=True)]


def _append_seconds(nodes: Sequence[Node]) -> list[float]:
    """Returns each node's median time for a one-row append."""
    request = append(TABLE, ARROW, arrow_body(many_files.rows(0).slice(0, 1)))
    before = [Api(node.url).count(TABLE) for node in nodes]
    with ExitStack() as stack:
        writers = [stack.enter_context(connections(node.url, 1))[0] for node in nodes]
        rounds = [[timed(writer, request) for writer in writers] for _ in range(APPENDS)]
    for node, rows in zip(nodes, before, strict=True):
        check_rows(TABLE, Api(node.url).count(TABLE), rows + APPENDS)
    return [median(each) for each in zip(*rounds, strict=True)]


def _start_seconds(nodes: Sequence[Node]) -> list[float]:
    rounds = [[usage.start_seconds(node) for node in nodes] for _ in range(STARTS)]
    return [median(each) for each in zip(*rounds, strict=True)]


def _time_and_memory(name: str, runs: Sequence[Measured], time_factor: float) -> list[Growth]:
    memory = [each.peak_memory_bytes for each in runs]
    return [
        Growth(f"{name}, time", _seconds(runs), milliseconds, time_factor),
        Growth(f"{name}, query memory", memory, mebibytes, 2, SMALL_QUERY_MEMORY),
    ]


def _seconds(runs: Sequence[Measured]) -> list[float]:
    return [each.seconds for each in runs]


def _tuples(rows: pa.Table | pa.RecordBatch) -> list[Row]:
    return [tuple(row.values()) for row in rows.to_pylist()]


def _check(sql: str, answer: Measured, expected: list[Row]) -> None:
    if answer.rows != expected:
        raise BenchmarkError(f"{sql} gave {answer.rows} instead of {expected}")
