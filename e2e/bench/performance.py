"""Measures Eddyline beside ClickHouse, DuckDB and DataFusion, and prints the figures as Markdown.

Exits with status 1 if answers differ, a section fails or a target is missed. The targets are for a release build,
scale 1 and an idle machine.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

from bench import analytics, dashboard, eddyline, loaded, machine, report, scans, suite, unconverted
from bench.answers import BenchmarkError
from bench.query import Query
from bench.report import progress
from bench.section import Section, Setup, Target
from bench.timing import BUDGET_SECONDS

# Modules of this package, each with `run(setup) -> Section`.
SECTIONS = [
    "load",
    "top_n",
    "dashboard",
    "analytics",
    "sweep",
    "scans",
    "protocol",
    "size",
    "cold",
    "bucket",
    "bucket_fresh",
    "bucket_dashboard",
    "ingest",
    "log_ingest",
    "shippers",
    "unconverted",
    "upserts",
    "hints",
    "files",
    "growth",
]
# The sections that compare engines, which are the ones that `--queries` runs unless `--only` names others.
SUITES: dict[str, Sequence[Query]] = {
    "top_n": suite.QUERIES,
    "dashboard": dashboard.QUERIES,
    "analytics": analytics.QUERIES,
    "scans": scans.QUERIES,
}
SELECTABLE = SUITES | {"bucket_dashboard": dashboard.QUERIES, "unconverted": unconverted.QUERIES}
QUERY_NAMES = [query.name for queries in SUITES.values() for query in queries]
PEER_PACKAGES = {"ClickHouse": "chdb-core", "DuckDB": "duckdb", "DataFusion": "datafusion"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.performance", description=__doc__)
    add = parser.add_argument
    binary, work_dir = os.environ.get("EDDYLINE_BINARY"), Path(tempfile.gettempdir()) / "eddyline-bench"
    add("--binary", type=Path, default=binary, required=not binary, metavar="PATH", help="by default $EDDYLINE_BINARY")
    add("--work-dir", type=Path, default=work_dir, metavar="DIR", help="keeps data for later runs (%(default)s)")
    add("--scale", type=float, default=1.0, metavar="X", help="multiplies rows, files, tables and durations (1)")
    add("--only", nargs="+", choices=SECTIONS, metavar="NAME", help="sections to run, of: %(choices)s")
    add("--queries", nargs="+", choices=QUERY_NAMES, metavar="NAME", help="queries to run, of: %(choices)s")
    add("--no-peers", action="store_true", help=f"leave the peers out of {', '.join(SUITES)}, as for profiling")
    add("--budget", type=float, default=BUDGET_SECONDS, metavar="SECONDS", help="to repeat a query for (%(default)s)")
    add("--released-binary", type=Path, metavar="PATH", help="the binary that the section load compares with")
    add("--reload", action="store_true", help="load Eddyline's tables anew, even if this binary loaded them")
    add("--keep-loaded", action="store_true", help="use the tables that another binary loaded, as for profiling")
    add("--chart", type=Path, metavar="FILE", help="draw the Top-N suite as SVG")
    arguments = parser.parse_args()
    if arguments.only is None:
        suites = [name for name in SUITES if _has_any(name, arguments.queries or [])]
        arguments.only = suites or SECTIONS
    for name in SELECTABLE:
        if arguments.queries and name in arguments.only and not _has_any(name, arguments.queries):
            parser.error(f"the section {name} has none of these queries")
    for path in (arguments.binary, arguments.released_binary):
        if path and not path.is_file():
            parser.error(f"{path} is not a file")
    if not 0 < arguments.scale < math.inf:
        parser.error("--scale must be above 0")
    if arguments.chart and (arguments.no_peers or "top_n" not in arguments.only):
        parser.error("--chart needs the section top_n, with the peers")
    if arguments.chart and not arguments.chart.parent.is_dir():
        parser.error(f"{arguments.chart.parent} is not a folder")
    return arguments


def _has_any(section: str, names: list[str]) -> bool:
    return any(query.name in names for query in SELECTABLE[section])


def run_section(name: str, setup: Setup) -> Section:
    """Runs one section of the benchmark. If the section fails, the result reports that as a missed target."""
    # Each section runs in its own process. That frees the other engines' memory for the page cache afterwards, and a
    # crash does not stop later sections.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(_run_here, name, setup).result()
        except Exception as error:
            return _failed(name, error)


def _run_here(name: str, setup: Setup) -> Section:
    try:
        section: Section = importlib.import_module(f"bench.{name}").run(setup)
    except Exception as error:
        # The error is handled in this process, because not every exception can be pickled for the parent.
        return _failed(name, error)
    return section


def _failed(name: str, error: Exception) -> Section:
    if not isinstance(error, BenchmarkError):
        traceback.print_exception(error)
    markdown = f"**Failed.**\n\n```text\n{type(error).__name__}: {error}\n```"
    return Section(name, markdown, [Target(f"The section `{name}` runs to its end", "failed", met=False)])


def conditions(setup: Setup) -> str:
    peers = (f"{peer} {version(package)}" for peer, package in PEER_PACKAGES.items())
    versions = ", ".join([eddyline.version(setup.binary), *peers])
    return f"- Scale: {setup.scale:g}\n- Versions: {versions}\n- Hardware: {machine.hardware()}"


def main() -> int:
    arguments = parse_arguments()
    setup = Setup(
        binary=arguments.binary.resolve(),
        work_dir=arguments.work_dir.resolve(),
        scale=arguments.scale,
        budget_seconds=arguments.budget,
        queries=tuple(arguments.queries or ()),
        peers=not arguments.no_peers,
        chart=arguments.chart,
        released_binary=arguments.released_binary and arguments.released_binary.resolve(),
    )
    # The footer is built first because that runs the binary, so a broken binary fails at once.
    footer = conditions(setup)
    loaded.begin_run(setup, arguments.reload, arguments.keep_loaded)

    targets: list[Target] = []
    for name in (name for name in SECTIONS if name in arguments.only):
        progress(f"Starting {name}")
        start = time.monotonic()
        section = run_section(name, setup)
        progress(f"Ended {name} after {time.monotonic() - start:.0f} s")
        print(f"## {section.title}\n\n{section.markdown}\n", flush=True)
        targets += section.targets
    if targets:
        print(f"## Targets\n\n{report.verdicts(targets)}\n")
    print(footer)
    return 0 if all(target.met for target in targets) else 1


if __name__ == "__main__":
    sys.exit(main())
