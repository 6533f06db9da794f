"""Whether `optimize` builds the column of a hint that was added after the rows."""

from dataclasses import dataclass, replace

from bench import comparison, duck, report, scratch, served, tables
from bench.dialects import DUCKDB
from bench.eddyline import TIMEOUT_SECONDS
from bench.query import Draw, Query
from bench.report import megabytes, milliseconds
from bench.section import Section, Setup, Target
from bench.tables import Table
from harness.client import Client as Api
from harness.node import Node

SHARE_OF_LOGS = 0.1
# Two loads need not cut their files at the same rows.
MOST_RATIO = 1.2


@dataclass(frozen=True)
class Regions(Query):
    def sql(self, engine: str, draw: Draw) -> str:
        path = "attributes ->> 'region'" if engine == DUCKDB else "attributes.region"
        return f"SELECT {path} AS region, count(*) FROM {{logs}} GROUP BY 1 ORDER BY 1"


QUERY = Regions("regions")


def run(setup: Setup) -> Section:
    plain = tables.table(setup.shrunk(SHARE_OF_LOGS), "logs")
    hinted = _with_hint(plain)
    with scratch.directory(setup, "hints") as directory:
        scratch.prepare(setup.binary, directory / "early", [hinted])
        scratch.prepare(setup.binary, directory / "late", [plain])
        early, late = (Node(setup.binary, directory / name) for name in ("early", "late"))
        with late:
            api = Api(late.url, timeout=TIMEOUT_SECONDS)
            api.put_table(hinted.name, hinted.spec)
            api.optimize(hinted.name)
            late.terminate()
        nodes = {"Before the rows": early, "After the rows, then `optimize`": late}
        with served.all_serving(nodes) as engines, duck.on_files(plain) as duckdb:
            timings = comparison.race(setup, QUERY, engines, duckdb)
        reads = [comparison.first_run(setup, node, QUERY)[1].bytes_read for node in nodes.values()]

    rows = (
        [name, milliseconds(timings[name].seconds), megabytes(read)] for name, read in zip(nodes, reads, strict=True)
    )
    table = report.table(["The hint was added", "Warm time", "bytesRead"], rows, "--:")
    note = f"A count of {plain.rows:,} log lines by `attributes.region`. The answers agree with DuckDB's."
    ratio = reads[1] / reads[0]
    claim = f"After `optimize`, a new hint costs at most {MOST_RATIO} times the bytes read of one that was always there"
    return Section("New hints", f"{table}\n\n{note}", [Target(claim, f"{ratio:.2f}x", ratio <= MOST_RATIO)])


def _with_hint(logs: Table) -> Table:
    hint = {"hints": {"region": "string"}}
    columns = [column | hint if column["name"] == "attributes" else column for column in logs.spec["columns"]]
    return replace(logs, spec={**logs.spec, "columns": columns})
