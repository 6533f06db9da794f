"""Queries over log lines that are still in Eddyline's log, against the same rows in files."""

from pathlib import Path

from bench import comparison, dashboard, duck, loaded, report, scratch, served, tables
from bench.appends import ARROW, arrow_body, batches, send
from bench.measured import check_rows
from bench.report import milliseconds, progress
from bench.section import Section, Setup, Target
from bench.tables import Table
from harness.client import Client as Api
from harness.node import Node

SHARE_OF_LOGS = 0.2
ROWS_PER_APPEND = 1_000
MOST_RATIO = 3

QUERIES = [dashboard.SERVICE_COUNT, dashboard.LATEST_ERRORS, dashboard.SLOWEST_REQUESTS]


def run(setup: Setup) -> Section:
    logs, queries = tables.table(setup.shrunk(SHARE_OF_LOGS), "logs"), setup.chosen(QUERIES)
    files_dir = loaded.own_node_dir(setup, "converted", lambda path: scratch.prepare(setup.binary, path, [logs]))
    log_dir = loaded.own_node_dir(setup, "unconverted", lambda path: _append(setup, path, logs))
    nodes = {"log": Node(setup.binary, log_dir, *scratch.NO_COMPACTION), "files": Node(setup.binary, files_dir)}
    with served.all_serving(nodes) as engines, duck.on_files(logs) as duckdb:
        timings = [comparison.race(setup, query, engines, duckdb) for query in queries]
        check_rows("the log", Api(nodes["log"].url).column("SELECT log_rows FROM system.tables")[0], logs.rows)

    rows, targets = [], []
    for query, warm in zip(queries, timings, strict=True):
        first = [comparison.first_run(setup, node, query)[0] for node in nodes.values()]
        ratio = warm["log"].seconds / warm["files"].seconds
        times = [*first, *(warm[name].seconds for name in nodes)]
        rows.append([query.name, *map(milliseconds, times), f"{ratio:.2f}x"])
        claim = f"On rows in the log, `{query.name}` takes at most {MOST_RATIO} times its time on files"
        targets.append(Target(claim, f"{ratio:.2f}x", ratio <= MOST_RATIO))
    header = ["Query", "First run, log", "First run, files", "Warm, log", "Warm, files", "Log against files"]
    note = (
        f"{logs.rows:,} log lines. One server got them in appends of {ROWS_PER_APPEND:,}, and has a role that converts "
        "nothing. The other has them in optimized files. Both have restarted since. The answers agree with DuckDB's."
    )
    return Section("Rows that are still in the log", f"{report.table(header, rows, '--:')}\n\n{note}", targets)


def _append(setup: Setup, directory: Path, logs: Table) -> None:
    progress(f"Appending {logs.rows:,} log lines")
    with Node(setup.binary, directory, *scratch.NO_COMPACTION) as node:
        api = Api(node.url)
        api.put_table(logs.name, logs.spec)
        for batch in batches(logs.files[0], ROWS_PER_APPEND):
            send(api, logs.name, ARROW, arrow_body(batch))
        node.terminate()
