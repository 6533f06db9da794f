"""Runs generated SQL on PostgreSQL and on Eddyline.

Fails if Eddyline gives a wrong answer, has an internal failure, or refuses 2% or more of the compared statements.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

from conformance.embedded import Protocol
from conformance.generator.tables import tables
from conformance.judge import Verdict, open_judge
from conformance.tally import Tally
from conformance.trial import Trial
from harness.postgres import Postgres


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="e2e/conformance/run", description=__doc__)
    parser.add_argument("--queries", type=int, default=200_000, help="statements to compare; 200,000 by default")
    parser.add_argument("--seed", type=int, default=0, help="the first seed; each has its own tables")
    parser.add_argument("--jobs", type=int, default=2, help="processes, each with its own node; 2 by default")
    parser.add_argument("--protocol", type=Protocol, choices=Protocol, default=Protocol.HTTP, help="http by default")
    parser.add_argument("--show", type=int, default=20, help="findings to show of each verdict; 20 by default")
    parser.add_argument("--no-shrink", action="store_true", help="show the findings as they were generated")
    parser.add_argument("--rejected", action="store_true", help="also show what PostgreSQL rejects")
    parser.add_argument("--replay", metavar="SEED:INDEX", nargs="+", help="run only these statements")
    parser.add_argument("--sql", nargs="+", help="run only these statements, on the tables of --seed")
    parser.add_argument("--tables", action="store_true", help="with --replay or --sql, print the tables")
    return parser.parse_args()


def job(binary: Path, postgres_url: str, protocol: Protocol, first_seed: int, jobs: int, queries: int) -> Tally:
    with open_judge(binary, postgres_url, protocol) as judge:
        return Trial(judge).run(count(first_seed, jobs), queries)


def compare(binary: Path, postgres_url: str, arguments: argparse.Namespace) -> bool:
    jobs, systems = arguments.jobs, (binary, postgres_url, arguments.protocol)
    tally = Tally()
    with ProcessPoolExecutor(jobs) as pool:
        running = [
            pool.submit(job, *systems, arguments.seed + number, jobs, (arguments.queries + number) // jobs)
            for number in range(jobs)
        ]
        for future in running:
            tally.merge(future.result())
    print(tally.counts(), file=sys.stderr)
    with open_judge(*systems) as judge:
        shrink = (lambda finding: finding) if arguments.no_shrink else Trial(judge).shrink
        for paragraph in tally.report(arguments.show, shrink, arguments.rejected):
            print(paragraph, flush=True)
    return tally.has_passed


def replay(trial: Trial, arguments: argparse.Namespace) -> bool:
    findings = [trial.check(arguments.seed, 0, sql) for sql in arguments.sql or ()]
    for name in arguments.replay or ():
        seed, index = map(int, name.split(":"))
        findings.append(finding := trial.check(seed, index))
        if finding.outcome.verdict not in (Verdict.AGREED, Verdict.REJECTED) and not arguments.no_shrink:
            findings.append(trial.shrink(finding))
    if arguments.tables:
        for seed in sorted({finding.seed for finding in findings}):
            print(f"-- Seed {seed}\n{tables(seed)}\n")
    for finding in findings:
        print(f"{finding.outcome.verdict.capitalize()}: {finding.outcome}\n")
    return all(finding.outcome.verdict not in (Verdict.WRONG, Verdict.FAILED) for finding in findings)


def main() -> int:
    arguments = parse_arguments()
    binary = Path(os.environ["EDDYLINE_BINARY"])
    with Postgres() as postgres:
        if arguments.replay or arguments.sql:
            with open_judge(binary, postgres.url, arguments.protocol) as judge:
                return 0 if replay(Trial(judge), arguments) else 1
        return 0 if compare(binary, postgres.url, arguments) else 1


if __name__ == "__main__":
    sys.exit(main())
