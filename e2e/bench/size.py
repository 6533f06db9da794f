"""Stored bytes beside ClickHouse, whose tables have the same sort keys and are merged into one part."""

from bench import clickhouse, report, tables
from bench.report import MB
from bench.section import Section, Setup, Target

COMPARED_TABLES = ("reviews", "hits")
MOST_RATIO = 1.2


def run(setup: Setup) -> Section:
    loads, all_tables = tables.loads(setup), tables.all_tables(setup)
    rows, targets = [], []
    for name in COMPARED_TABLES:
        ours = loads[name].stored_bytes
        zstd = clickhouse.zstd_stored_bytes(setup, all_tables[name])
        default = clickhouse.stored_bytes(setup, all_tables[name])
        ratio = ours / zstd
        sizes = (f"{size / MB:,.1f} MB" for size in (ours, zstd, default))
        rows.append([name, f"{loads[name].rows:,}", *sizes, f"{ratio:.2f}x"])
        claim = f"`{name}` takes at most {MOST_RATIO} times the bytes of ClickHouse with ZSTD(1)"
        targets.append(Target(claim, f"{ratio:.2f}x", ratio <= MOST_RATIO))
    header = ["Table", "Rows", "Eddyline", "ClickHouse, ZSTD(1)", "ClickHouse, defaults", "Size against ZSTD(1)"]
    return Section("Stored size", report.table(header, rows, "--:"), targets)
