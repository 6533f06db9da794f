"""A million rows through PostgreSQL's protocol, from Eddyline and from PostgreSQL itself."""

import statistics
import time
from contextlib import ExitStack

from psycopg.pq import ExecStatus, Format

from bench import scratch
from bench.answers import BenchmarkError
from bench.measured import check_rows, milliseconds
from bench.report import table
from bench.section import Section, Setup, Target
from harness.client import Client
from harness.node import Node
from harness.postgres import Postgres
from harness.sql_clients import PG_LISTEN, Connection, connect, rows, url_of

ROWS = 1_000_000
RUNS = 7
CREATE = "CREATE TABLE events (id bigint, at timestamptz, level text, ms double precision, ok boolean, message text)"
FILL = """INSERT INTO events SELECT n, timestamptz '2026-03-01' + n * interval '1.001 second',
    CASE WHEN n % 9 = 0 THEN 'error' ELSE 'info' END, n::float8 / 7, n % 3 = 0, 'request ' || md5(n::text)
    FROM generate_series(1, {}) n"""
SELECT = "SELECT * FROM events"


def run(setup: Setup) -> Section:
    count = setup.scaled(ROWS)
    with ExitStack() as stack:
        node = stack.enter_context(
            Node(setup.binary, stack.enter_context(scratch.directory(setup, "protocol")), *PG_LISTEN)
        )
        urls = [url_of(node), stack.enter_context(Postgres()).create_database().url]
        ours, theirs = both = [stack.enter_context(connect(url, options="-c TimeZone=UTC")) for url in urls]
        for connection in both:
            connection.execute(f"{CREATE}; {FILL.format(count)}".encode())
        Client(node.url).optimize("events")
        theirs.execute("VACUUM FREEZE events")
        if sorted(rows(ours, SELECT)) != sorted(rows(theirs, SELECT)):
            raise BenchmarkError("Eddyline and PostgreSQL send different rows")
        seconds = {form.name.lower(): _medians(both, form, count) for form in Format}
    lines = [[form, *map(milliseconds, times), f"{times[1] / times[0]:.2f}x"] for form, times in seconds.items()]
    note = (
        f"`{SELECT}` of {count:,} rows with six columns, until libpq has them all. "
        f"Medians of {RUNS} warm runs, in which the servers take turns."
    )
    targets = [
        Target(f"Rows as {form} arrive no slower than from PostgreSQL", f"{peer / own:.2f}x", own <= peer)
        for form, (own, peer) in seconds.items()
    ]
    markdown = table(["Values", "Eddyline", "PostgreSQL", "Against PostgreSQL"], lines, "--:")
    return Section("PostgreSQL's protocol", f"{markdown}\n\n{note}", targets)


def _medians(connections: list[Connection], form: Format, count: int) -> list[float]:
    turns = [[_fetch(connection, form, count) for connection in connections] for _ in range(RUNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _fetch(connection: Connection, form: Format, count: int) -> float:
    start = time.perf_counter()
    result = connection.pgconn.exec_params(SELECT.encode(), [], result_format=form)
    elapsed = time.perf_counter() - start
    if result.status != ExecStatus.TUPLES_OK:
        raise BenchmarkError(result.error_message.decode())
    check_rows("events", result.ntuples, count)
    return elapsed
