"""Log lines as NDJSON at full speed, until all are in Parquet files, beside ClickHouse with fsync on."""

from bench import scratch, sustained, tables
from bench.section import Section, Setup

SHARE_OF_LOGS = 0.3
LEAST_GAIN = 3


def run(setup: Setup) -> Section:
    logs = tables.table(setup.shrunk(SHARE_OF_LOGS), "logs")
    with scratch.directory(setup, "log-ingest") as directory:
        markdown, target, _ = sustained.compare(setup, directory, logs, sustained.Finish.ALL_CONVERTED, LEAST_GAIN)
    return Section("Ingest of logs", markdown, [target])
