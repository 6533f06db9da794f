"""Stored bytes beside ClickHouse, whose tables have the same sort keys and are merged into one part."""

from bench import clickhouse, loaded, report, tables
from bench.report import MB
from bench.section import Section, Setup, Target
from harness.client import Client
from harness.node import Node

COMPARED_TABLES = ("reviews", "hits", "logs")
MOST_RATIO = 1.2


def run(setup: Setup) -> Section:
    with Node(setup.binary, loaded.node_dir(setup, COMPARED_TABLES)) as node:
        stored = {name: Client(node.url).status(name)["rosBytes"] for name in COMPARED_TABLES}
        node.terminate()
    rows, targets = [], []
    for name, ours in stored.items():
        table = tables.table(setup, name)
        zstd, default = clickhouse.zstd_stored_bytes(setup, table), clickhouse.stored_bytes(setup, table)
        ratio = ours / zstd
        sizes = (f"{size / MB:,.1f} MB" for size in (ours, zstd, default))
        rows.append([name, f"{table.rows:,}", *sizes, f"{ratio:.2f}x"])
        claim = f"`{name}` takes at most {MOST_RATIO} times the bytes of ClickHouse with ZSTD(1)"
        targets.append(Target(claim, f"{ratio:.2f}x", ratio <= MOST_RATIO))
    header = ["Table", "Rows", "Eddyline", "ClickHouse, ZSTD(1)", "ClickHouse, defaults", "Size against ZSTD(1)"]
    return Section("Stored size", report.table(header, rows, "--:"), targets)
