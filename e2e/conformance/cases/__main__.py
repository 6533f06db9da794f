"""Runs files of cases on PostgreSQL and on Eddyline, and prints the mismatches."""

import argparse
import os
import sys
from pathlib import Path

from conformance.cases.runner import FILES, mismatches
from conformance.embedded import Protocol
from conformance.judge import open_judge
from harness.postgres import Postgres


def main() -> int:
    parser = argparse.ArgumentParser(prog="e2e/conformance/run cases", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=FILES, help="by default, all in conformance/cases")
    parser.add_argument("--protocol", type=Protocol, choices=Protocol, default=Protocol.HTTP, help="http by default")
    arguments = parser.parse_args()
    binary, files = Path(os.environ["EDDYLINE_BINARY"]), arguments.files
    total = 0
    with Postgres() as postgres, open_judge(binary, postgres.url, arguments.protocol) as judge:
        for path in files:
            for mismatch in mismatches(judge, path):
                print(mismatch, end="\n\n", flush=True)
                total += 1
    print(f"Files: {len(files)}. Mismatches: {total}.")
    return 1 if total else 0


if __name__ == "__main__":
    sys.exit(main())
