"""Appends at full speed to an embedded node, beside ClickHouse with fsync on."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from bench import eddyline, report
from bench.appends import ARROW, NDJSON, append, arrow_body, batches, connections, ndjson_bodies, write_all
from bench.clickhouse_inserts import durable_table, insert
from bench.measured import check_rows, measure
from bench.report import MIB, progress
from bench.section import Setup, Target
from bench.tables import Table
from harness.client import Client as Api
from harness.exchange import Request
from harness.node import Node
from harness.waiting import wait_until

WRITERS = 4
ROWS_PER_APPEND = 1_000
# The default of `--fragment-bytes`. Rows wait in the open fragment however fast conversion is.
BACKLOG_BYTES = 64 * MIB


class Finish(Enum):
    """When Eddyline's clock stops."""

    KEEPING_UP = f"at most one fragment, {BACKLOG_BYTES // MIB} MiB decoded, awaits conversion"
    ALL_CONVERTED = "every row is in a Parquet file"


@dataclass(frozen=True)
class Sustained:
    rows: int
    acknowledged_seconds: float
    # Until the finish.
    seconds: float
    backlog: str

    @property
    def rate(self) -> float:
        return self.rows / self.seconds


def compare(
    setup: Setup, directory: Path, table: Table, finish: Finish, least_gain: float
) -> tuple[str, Target, float]:
    """Returns the report, the target, and Eddyline's rows per second with NDJSON."""
    progress(f"Timing sustained ingest of {table.name}")
    parts = list(batches(table.files[0], ROWS_PER_APPEND))
    lines = ndjson_bodies(parts)
    as_lines = [append(table.name, NDJSON, body) for body in lines]
    ours = _into_eddyline(setup, directory / "ndjson", table, as_lines, finish)
    as_arrow = [append(table.name, ARROW, arrow_body(part)) for part in parts]
    arrow = _into_eddyline(setup, directory / "arrow", table, as_arrow, finish)
    theirs = _into_clickhouse(directory / "clickhouse", table, lines)

    header = ["Sustained ingest", "Rows/s", "Against ClickHouse", "Rows/s until acknowledged", "Backlog at the end"]
    cells = (
        [
            name,
            f"{each.rate:,.0f}",
            f"{each.rate / theirs.rate:.2f}x",
            f"{each.rows / each.acknowledged_seconds:,.0f}",
            each.backlog,
        ]
        for name, each in (("Eddyline, NDJSON", ours), ("Eddyline, Arrow", arrow), ("ClickHouse, NDJSON", theirs))
    )
    markdown = (
        f"{report.table(header, cells, '--:')}\n\n"
        f"{table.rows:,} rows of `{table.name}` in prepared appends of {ROWS_PER_APPEND:,}, from {WRITERS} writers on "
        f"each side. Eddyline's clock runs until {finish.value}. "
        "ClickHouse's stops at the last acknowledgement. Neither waits for merges."
    )
    gain = ours.rate / theirs.rate
    claim = f"NDJSON ingest of `{table.name}`, until {finish.value}, is at least {least_gain:g}x ClickHouse's"
    return markdown, Target(claim, f"{gain:.2f}x", gain >= least_gain), ours.rate


def _into_eddyline(
    setup: Setup, directory: Path, table: Table, requests: Sequence[Request], finish: Finish
) -> Sustained:
    with (
        ThreadPoolExecutor(1) as background,
        Node(setup.binary, directory) as node,
        connections(node.url, WRITERS) as writers,
        closing(eddyline.Client(node.url)) as client,
    ):
        progress(f"Eddyline is process {node.pid}, at {node.url}")
        api = Api(node.url, timeout=eddyline.TIMEOUT_SECONDS)
        api.put_table(table.name, table.spec)
        start = time.perf_counter()
        write_all(writers, requests)
        acknowledged = time.perf_counter()
        if finish is Finish.ALL_CONVERTED:
            # A DELETE first closes the open fragment, which would otherwise wait for a timer. It may also wait for a
            # merge, so the clock does not wait for it.
            sealing, most_rows = background.submit(api.change, f"DELETE FROM {table.name} WHERE false"), 0.0
        else:
            sealing, most_rows = None, BACKLOG_BYTES * table.rows / api.metric("eddyline_appended_bytes_total")

        def log_rows() -> int:
            return int(measure(client, "SELECT log_rows FROM system.tables").rows[0][0])

        wait_until(lambda: log_rows() <= most_rows, "conversion to catch up", eddyline.TIMEOUT_SECONDS)
        converted = time.perf_counter()
        backlog = f"{log_rows():,} unconverted rows"
        if sealing:
            sealing.result()
        check_rows("Eddyline's table", api.count(table.name), table.rows)
    return Sustained(table.rows, acknowledged - start, converted - start, backlog)


def _into_clickhouse(directory: Path, table: Table, bodies: Sequence[bytes]) -> Sustained:
    statements = [insert(table.name, body) for body in bodies]
    with durable_table(directory, table, WRITERS) as clickhouse:
        start = time.perf_counter()
        write_all(clickhouse.writers, statements)
        seconds = time.perf_counter() - start
        backlog = f"{clickhouse.parts():,} parts"
        check_rows("ClickHouse's table", clickhouse.rows(), table.rows)
    return Sustained(table.rows, seconds, seconds, backlog)
