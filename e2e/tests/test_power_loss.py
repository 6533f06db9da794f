"""Tests an embedded node whose machine loses power, and with it whatever was not synced.

A seed fixes when the power fails and what gets damaged, but not the order of the node's threads. Set
EDDYLINE_POWER_LOSS_SEEDS to run more seeds.
"""

import os
import random
import signal
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from harness.client import ApiError, Client
from harness.cluster import PATIENT, STILL, command_line
from harness.commands import Commands
from harness.node import Node, StartError
from harness.numbered import SPEC, assert_holds, numbered
from harness.power import Moment, Sync, VolatileDisk, build_library
from harness.workload import Workload
from harness.writers import TABLE

SEEDS = range(int(os.environ.get("EDDYLINE_POWER_LOSS_SEEDS", "2")))
HASTY = {"--fragment-age": "200ms", "--garbage-grace": "200ms"}
# The most syncs that succeed before the node dies. With 0 to 4, it can die at any of a job's five syncs: the file, its
# folder, the index, the folder again, and the catalog.
MOST_SYNCS_PASSED = 4
MOST_SYNCS_IN_RECOVERY = 12


@dataclass(frozen=True)
class Machine:
    disk: VolatileDisk
    node: Node
    eddyline: Commands

    def urls(self) -> list[str]:
        return [self.node.url] if self.node.running else []

    def in_catalog(self, rows: str) -> bool:
        """Whether `SELECT 1 FROM {rows}` finds a row. It opens the catalog read-only, so as not to affect recovery."""
        with closing(sqlite3.connect(f"{(self.disk.root / 'data/catalog.db').as_uri()}?mode=ro", uri=True)) as catalog:
            return catalog.execute(f"SELECT 1 FROM {rows}").fetchone() is not None

    def moments(self) -> Mapping[str, Moment]:
        def append(stream_type: str) -> Moment:
            # Committed streams and the default stream share a log that has no `stream_id`, hence the
            # LEFT JOIN and `coalesce`.
            logs = "streamlets LEFT JOIN streams ON streams.id = stream_id"
            of_type = f"{logs} WHERE coalesce(stream_type, 'committed') = '{stream_type}' AND streamlets.id ="
            return lambda sync: (
                sync.path.suffix == ".log" and self.in_catalog(f"{of_type} {sync.path.stem.split('-')[1]}")
            )

        def job(inputs: str) -> Moment:
            def is_part_of_it(sync: Sync) -> bool:
                may_be = sync.path.parent.name == "ros" or sync.path.match("ros/*/*") or sync.path.match("*.db-wal")
                return may_be and self.in_catalog(f"{inputs} WHERE lease_id IS NOT NULL")

            return is_part_of_it

        def collection(suffix: str) -> Moment:
            return lambda sync: any(name.endswith(suffix) for name in sync.removed)

        return {
            "a committed append": append("committed"),
            "a buffered append": append("buffered"),
            "a pending append": append("pending"),
            "the creation of a log": lambda sync: any(name.endswith(".log") for name in sync.added),
            "a conversion": job("fragments"),
            "a merge": job("files"),
            "the collection of a log": collection(".log"),
            "the collection of a file": collection(".parquet"),
            "an entry of the journal": lambda sync: sync.path.match("journal") or sync.path.match("journal/*"),
            "a commit of the catalog": lambda sync: sync.path.match("catalog.db-wal"),
        }

    def stop_during(self, workload: Workload, moment: str, passing: int) -> None:
        print(f"The node dies during {moment}, after {passing} such syncs.")
        self.disk.stop_at(self.moments()[moment], passing)
        workload.wait_until(lambda: not self.node.running, moment)
        assert self.disk.stopped, f"the node ended by itself:\n{self.node.log()}"

    def start_until_power_fails(self, syncs: int) -> bool:
        """Starts the node, and cuts the power after `syncs` syncs or once it listens. Returns whether it listened."""
        self.disk.stop_at(lambda _: True, passing=syncs)
        listened = True
        try:
            self.node.start()
        except StartError as error:
            if error.status != -signal.SIGKILL:
                raise
            listened = False
        self.node.close()
        self.disk.lose_power()
        return listened

    def assert_recovers(self, workload: Workload) -> None:
        self.node.start()
        workload.check(Client(self.node.url))
        self.eddyline.succeed("verify", TABLE, "--url", self.node.url)


@pytest.fixture(scope="module")
def library(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return build_library(tmp_path_factory.mktemp("library"))


@contextmanager
def new_machine(
    binary: Path, library: Path, directory: Path, seed: int, flags: Mapping[str, str] = HASTY
) -> Iterator[Machine]:
    """Yields a `Machine` whose disk is empty and whose node has not started."""
    directory.mkdir(exist_ok=True)
    with VolatileDisk(directory / "disk", library, seed) as disk:
        arguments = command_line({"--data-dir": str(disk.root / "data"), **flags, **PATIENT})
        with closing(Node(binary, directory, *arguments, env=disk.environment)) as node:
            yield Machine(disk, node, Commands(binary, directory))


@pytest.mark.parametrize("seed", SEEDS)
def test_power_loss_at_any_moment_leaves_each_acknowledged_row_once(
    binary: Path, library: Path, tmp_path: Path, seed: int
) -> None:
    with new_machine(binary, library, tmp_path, seed) as machine:
        machine.node.start()
        dice, moments = random.Random(seed), list(machine.moments())
        with Workload(machine.urls) as workload:
            workload.wait_for_progress()
            for moment in dice.sample(moments, len(moments)):
                machine.stop_during(workload, moment, passing=dice.randint(0, MOST_SYNCS_PASSED))
                power_fails = dice.choice([{"now"}, {"now"}, {"now", "in recovery"}, {"in recovery"}])
                if "now" in power_fails:
                    machine.disk.lose_power()
                else:
                    machine.disk.resume()
                if "in recovery" in power_fails:
                    machine.start_until_power_fails(dice.randint(0, MOST_SYNCS_IN_RECOVERY))
                machine.assert_recovers(workload)
            workload.wait_for_progress()
        assert set(machine.disk.harm) - {"content kept"}, "the power losses did no harm"

        client = Client(machine.node.url)
        client.optimize(TABLE)
        workload.check(client)
        client.verify(TABLE)


def test_power_loss_at_each_sync_of_the_first_start_leaves_a_usable_directory(
    binary: Path, library: Path, tmp_path: Path
) -> None:
    for syncs in count():
        with new_machine(binary, library, tmp_path / f"after-{syncs}", seed=syncs) as machine:
            listened = machine.start_until_power_fails(syncs)
            machine.node.start()
            client = Client(machine.node.url)
            client.put_table("t", SPEC)
            client.append("t", None, numbered(range(3)))
            machine.node.kill()
            machine.disk.lose_power()
            machine.node.start()
            assert_holds(Client(machine.node.url), range(3))
        if listened:
            break
    assert syncs > 0, "the node started without a sync"


@pytest.mark.parametrize("pattern", ["*", "*.log", "store/wos", "*.parquet.partial"])
def test_power_loss_shows_when_syncs_do_nothing(binary: Path, library: Path, tmp_path: Path, pattern: str) -> None:
    with new_machine(binary, library, tmp_path, seed=0, flags=STILL) as machine:
        machine.node.start()
        workload = Workload(machine.urls)
        machine.disk.ignores = lambda sync: sync.path.match(pattern)
        machine.disk.drops_all = True
        with pytest.raises((AssertionError, ApiError), match=r"rows lost|not a prefix|data_damaged"), workload:
            workload.wait_for_progress()
            if "parquet" in pattern:
                Client(machine.node.url).optimize(TABLE)
            machine.stop_during(workload, "a committed append", passing=0)
            machine.disk.lose_power()
            machine.assert_recovers(workload)


def test_power_loss_keeps_the_folders_above_a_new_data_directory(binary: Path, library: Path, tmp_path: Path) -> None:
    with (
        VolatileDisk(tmp_path / "disk", library, seed=0) as disk,
        Node(binary, tmp_path, "--data-dir", str(disk.root / "a/b/data"), env=disk.environment) as node,
    ):
        disk.drops_all = True
        Client(node.url).put_table("t", SPEC)
        Client(node.url).append("t", None, numbered([1]))
        node.kill()
        disk.lose_power()
        node.start()
        assert_holds(Client(node.url), [1])
