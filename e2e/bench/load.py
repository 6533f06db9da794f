"""Prepares the tables in all engines, and reports what loading them cost Eddyline."""

from bench import clickhouse, duck, report, size, tables
from bench.report import MB, MIB
from bench.section import Section, Setup


def run(setup: Setup) -> Section:
    loads = tables.loads(setup)
    if setup.peers:
        duck.loaded_file(setup)
        with clickhouse.loaded(setup):
            pass
        for name in size.COMPARED_TABLES:
            clickhouse.zstd_stored_bytes(setup, tables.all_tables(setup)[name])
    header = ["Table", "Rows", "`eddyline load`", "`optimize`", "Stored", "Server's peak memory so far"]
    rows = (
        [
            name,
            f"{load.rows:,}",
            f"{load.load_seconds:.1f} s",
            f"{load.optimize_seconds:.1f} s",
            f"{load.stored_bytes / MB:,.1f} MB",
            f"{load.peak_resident_bytes / MIB:,.0f} MiB",
        ]
        for name, load in loads.items()
    )
    note = "One server loaded the tables from Parquet in this order, in the run that made the kept node."
    return Section("Loading", f"{report.table(header, rows, '--:')}\n\n{note}")
