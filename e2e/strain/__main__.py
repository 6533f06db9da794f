"""Strains a node at its default flags in a real cgroup. Exits with an error if a check fails."""

import argparse
import os
import tempfile
from pathlib import Path

from harness.cgroup import confined_node
from strain import backlog
from strain.memory import MIB, Confined

PARTS = ("peaks", "spill", "dashboard", "cases", "hungry", "backlog")


def main() -> None:
    parser = argparse.ArgumentParser(prog="e2e/strain/run", description=__doc__)
    parser.add_argument("--memory", type=int, default=2048, metavar="MIB", help="the cgroup's limit")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--queries", type=int, default=2000, help="how many hungry queries to run")
    parser.add_argument("--seed", type=int, default=0, help="that of the first of them")
    parser.add_argument("--seconds", type=int, default=3, help="the time limit of each")
    parser.add_argument("--minutes", type=float, default=10, help="how long to build up a backlog")
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        confined_node(Path(os.environ["EDDYLINE_BINARY"]), Path(scratch), flags.memory * MIB) as (node, group),
    ):
        confined = Confined(node, group)
        if "peaks" in flags.only:
            confined.check_peaks(rows=flags.memory * 1000)
        if "spill" in flags.only:
            confined.check_spilling(rows=flags.memory * 2000, at_once=4)
        if "dashboard" in flags.only:
            confined.run_dashboard(seconds=60)
        if {"cases", "hungry"} & set(flags.only):
            confined.load(log_rows=6_000_000, texts=15_000)
        if "cases" in flags.only:
            confined.run_cases()
        if "hungry" in flags.only:
            confined.run_hungry_queries(range(flags.seed, flags.seed + flags.queries), flags.seconds)
        if "backlog" in flags.only:
            backlog.run(confined, flags.minutes)


if __name__ == "__main__":
    main()
