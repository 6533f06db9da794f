"""Measures background merging of rows with shuffled keys, and prints the figures as Markdown.

Runs a stream server and a compaction worker on PostgreSQL and MinIO, from the folder in $EDDYLINE_E2E_SERVICES.
Exits with status 1 if a target is missed or the answers differ. The targets are for a release build and the default
sizes. They measure bytes and memory, not time, so it does not matter if the machine is busy.
"""

import argparse
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import compaction, eddyline, machine, report
from bench.answers import BenchmarkError
from bench.compaction import Files, SmallAppends, Work
from bench.report import MB, MIB, progress
from bench.section import Target
from harness.client import ApiError
from harness.cluster import Cluster
from harness.node import StartError
from harness.postgres import Postgres
from harness.services import program


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.optimizer", description=__doc__)
    add = parser.add_argument
    add("--binary", type=Path, required=True, metavar="PATH", help="the eddyline binary")
    add("--work-dir", type=Path, required=True, metavar="DIR", help="holds the bucket for a while, and keeps the logs")
    add("--appends", type=int, default=10_000, metavar="N", help="small appends (%(default)s)")
    add("--rows-per-append", type=int, default=100, metavar="N", help="rows in each (%(default)s)")
    add("--appends-per-second", type=int, default=50, metavar="N", help="the fastest that they are sent (%(default)s)")
    add("--table-megabytes", type=int, default=5_000, metavar="N", help="the large table's least size (%(default)s)")
    arguments = parser.parse_args()
    for name in ("appends", "rows_per_append", "appends_per_second", "table_megabytes"):
        if getattr(arguments, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    if not arguments.binary.is_file():
        parser.error(f"{arguments.binary} is not a file")
    try:
        program("minio")
    except FileNotFoundError as error:
        parser.error(str(error))
    return arguments


@contextmanager
def empty_cluster(binary: Path, directory: Path) -> Iterator[Cluster]:
    """Yields a cluster with no nodes, on a new PostgreSQL and MinIO. Only the nodes' logs are kept afterwards."""
    if directory.exists():
        shutil.rmtree(directory)
    directory.mkdir(parents=True)
    with (
        Postgres() as postgres,
        compaction.MinioOnDisk(directory) as minio,
        Cluster(binary, directory, postgres.create_database(), minio.create_bucket()) as cluster,
    ):
        yield cluster


def run(arguments: argparse.Namespace) -> bool:
    """Prints the report, and returns whether every target was met."""
    binary, work_dir = arguments.binary.resolve(), arguments.work_dir.resolve()
    version = eddyline.version(binary)

    progress(f"Sending {arguments.appends:,} small appends, and waiting for merging to settle")
    with empty_cluster(binary, work_dir / "optimizer-appends") as cluster:
        small = compaction.small_appends(
            binary, cluster, work_dir, arguments.appends, arguments.rows_per_append, arguments.appends_per_second
        )
    progress(f"Sending {arguments.table_megabytes:,} MB, and waiting for the worker to make one run of them")
    with empty_cluster(binary, work_dir / "optimizer-large") as cluster:
        large = compaction.large_table(cluster, arguments.table_megabytes * MB)

    checked = targets(small, large)
    conditions = (
        f"- Small appends: {small.appends:,} in {small.seconds:.0f} s\n"
        f"- Loaded in one go: {describe(small.loaded)}\n"
        f"- Version: {version}\n"
        f"- Hardware: {machine.hardware()}"
    )
    print(reads_table(small), work_table(small.work, large), report.verdicts(checked), conditions, sep="\n\n")
    return all(target.met for target in checked)


def targets(small: SmallAppends, large: Work) -> list[Target]:
    ratio = max(reads.ratio for reads in small.reads)
    writes, peak_bytes = small.work.files.most_writes, large.peak_resident_bytes
    return [
        Target("Key ranges read at most twice the bytes of a table loaded in one go", f"{ratio:.2f}x", ratio <= 2),
        Target("No row of the small appends is written more than 6 times", str(writes), writes <= 6),
        Target("The large table's worker stays under 1 GiB", f"{peak_bytes / MIB:,.0f} MiB", peak_bytes < 1_024 * MIB),
    ]


def reads_table(small: SmallAppends) -> str:
    header = ["Share of keys", "Rows", "bytesRead, appended", "bytesRead, loaded in one go", "Ratio"]
    rows = (
        [
            f"{100 * reads.width:g}%",
            f"{reads.rows:,.0f}",
            report.megabytes(reads.appended_bytes),
            report.megabytes(reads.loaded_bytes),
            f"{reads.ratio:.2f}x",
        ]
        for reads in small.reads
    )
    return f"{report.table(header, rows, '--:')}\n\nMeans of {compaction.RANGES_PER_WIDTH} key ranges of each width."


def work_table(small: Work, large: Work) -> str:
    header = ["Table", "Once settled", "Conversions", "Merges", "Most writes", "Mean writes", "Worker's peak memory"]
    rows = (
        [
            name,
            describe(work.files),
            f"{work.conversions:,}",
            f"{work.merges:,}",
            str(work.files.most_writes),
            f"{work.mean_writes:.2f}",
            f"{work.peak_resident_bytes / MIB:,.0f} MiB",
        ]
        for name, work in (("Small appends", small), ("Large", large))
    )
    return report.table(header, rows, "---")


def describe(files: Files) -> str:
    return f"{files.rows:,} rows, {files.stored_bytes / MB:,.0f} MB, files: {files.count:,}, runs: {files.runs}"


def main() -> int:
    arguments = parse_arguments()
    try:
        return 0 if run(arguments) else 1
    except (ApiError, BenchmarkError, StartError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
