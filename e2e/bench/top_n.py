"""Times Top-N queries on Eddyline and on ClickHouse, and prints the figures as Markdown.

Exits with status 1 if a target is missed or the answers differ. The targets are for a release build, the default
number of rows and an idle machine.
"""

import argparse
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pyarrow.parquet as pq

from bench import clickhouse, eddyline, report, reviews
from bench.answers import BenchmarkError
from bench.comparison import Comparison, compare
from bench.report import progress
from harness.node import Node, StartError

# Short queries are the noisiest, and the cheapest to repeat.
RUNS_BY_LIMIT = {3: 101, 100: 31, 10_000: 7}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.top_n", description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, metavar="PATH", help="the eddyline binary")
    parser.add_argument("--work-dir", type=Path, required=True, metavar="DIR", help="keeps data for later runs")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--rows", type=int, default=10_000_000, metavar="N", help="rows to generate (%(default)s)")
    source.add_argument("--reviews", type=Path, metavar="FILE", help="a Parquet file to use instead of generated rows")
    arguments = parser.parse_args()
    if arguments.rows < 1:
        parser.error("--rows must be at least 1")
    for path in (arguments.binary, arguments.reviews):
        if path is not None and not path.is_file():
            parser.error(f"{path} is not a file")
    return arguments


def run(binary: Path, work_dir: Path, reviews_file: Path) -> bool:
    """Prints the report, and returns whether every target was met."""
    file_rows = pq.read_metadata(reviews_file).num_rows
    if file_rows == 0:
        raise BenchmarkError(f"{reviews_file} has no rows")
    eddyline_version = eddyline.version(binary)
    # The load is measured, so each run starts empty. What it leaves stays until the next, for profiling.
    node_dir = work_dir / "top-n-node"
    if node_dir.exists():
        shutil.rmtree(node_dir)

    with Node(binary, node_dir) as node:
        progress(f"Loading {file_rows:,} rows into Eddyline, which logs to {node.log_path}")
        load = eddyline.load_reviews(binary, node, reviews_file)
        if load.rows != file_rows:
            raise BenchmarkError(f"Eddyline has {load.rows:,} of the file's {file_rows:,} rows")

        progress("Loading them into ClickHouse, unless an earlier run did")
        comparisons: dict[int, Comparison] = {}
        with clickhouse.with_reviews(work_dir, reviews_file) as peer:
            for limit, runs in RUNS_BY_LIMIT.items():
                progress(f"Timing the top {limit:,}")
                with closing(eddyline.Client(node.url)) as client:
                    comparisons[limit] = compare(client, peer, limit, runs)
            conditions = report.conditions(load, peer.stored_bytes(), [eddyline_version, peer.version()])

    targets = report.targets(load, comparisons[3])
    print(report.timings(comparisons.values()), report.verdicts(targets), conditions, sep="\n\n")
    return all(target.met for target in targets)


def main() -> int:
    arguments = parse_arguments()
    work_dir = arguments.work_dir.resolve()
    work_dir.mkdir(parents=True, exist_ok=True)
    if arguments.reviews is None:
        progress(f"Generating {arguments.rows:,} reviews, unless an earlier run did")
        arguments.reviews = reviews.generated_file(work_dir, arguments.rows)
    try:
        return 0 if run(arguments.binary.resolve(), work_dir, arguments.reviews.resolve()) else 1
    except (BenchmarkError, StartError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
