"""Kills the nodes of a cluster under load. Fails if an answer is wrong, or if memory, descriptors or catalog grow."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from harness.cluster import Cluster
from harness.minio import Minio
from harness.postgres import Postgres
from soak.gauges import Gauge, gauges
from soak.load import Load

KEEP_ROWS = 500
SECONDS_BETWEEN_SAMPLES = 2
SAMPLES_BETWEEN_KILLS = 6


def soak(cluster: Cluster, minutes: float) -> list[Gauge]:
    load = Load(cluster, KEEP_ROWS)
    watched = gauges(load.survivors, cluster.catalog)
    began = time.monotonic()
    with load.running():
        while True:
            for _ in range(SAMPLES_BETWEEN_KILLS):
                time.sleep(SECONDS_BETWEEN_SAMPLES)
                for gauge in watched:
                    gauge.sample()
            load.kill_next()
            passed = (time.monotonic() - began) / 60
            latest = "; ".join(f"{gauge.name}: {gauge.samples[-1]:.1f}" for gauge in watched)
            print(f"{passed:.1f} min; {latest}", file=sys.stderr)
            if passed >= minutes:
                break

    writers = load.workload.writers
    print(f"Minutes: {passed:.1f}. Kills: {load.kills}. Retries: {load.workload.faults().total():,}.")
    print(
        f"Rows appended: {sum(writer.must_see for writer in writers):,}. "
        f"Deleted: {sum(writer.must_lack for writer in writers):,}. Upserted: {load.upserter.rows:,}. Lost: 0."
    )
    return watched


def print_levels(watched: list[Gauge]) -> None:
    print(f"\n{'Median by third of the run':28}{'First':>9}{'Second':>9}{'Last':>9}{'Limit':>9}{'Peak':>9}")
    for gauge in watched:
        figures = "".join(f"{figure:9.1f}" for figure in [*gauge.thirds(), gauge.limit(), max(gauge.samples)])
        print(f"{gauge.name:28}{figures}  {'level' if gauge.is_level() else 'GROWS'}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="e2e/soak/run", description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=30, help="30 by default; under about 15, warming up can look like growth"
    )
    minutes = parser.parse_args().minutes
    binary = Path(os.environ["EDDYLINE_BINARY"])
    directory = Path(tempfile.mkdtemp(prefix="eddyline-soak-"))
    print(f"The nodes log to {directory}, which is kept if the soak fails.", file=sys.stderr)
    with (
        Postgres() as postgres,
        Minio() as minio,
        Cluster(binary, directory, postgres.create_database(), minio.create_bucket()) as cluster,
    ):
        watched = soak(cluster, minutes)

    print_levels(watched)
    panics = [log for log in directory.glob("*/node.log") if b"panicked" in log.read_bytes()]
    for log in panics:
        print(f"A node panicked; see {log}")
    if panics or not all(gauge.is_level() for gauge in watched):
        return 1
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
