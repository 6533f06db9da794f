"""Times a top-3 query on a slow disk with nothing cached, to show what lazy reads and other optimizations gain."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from bench import disk, loaded, machine, scratch, tables, usage
from bench.answers import BenchmarkError
from bench.appends import ARROW, arrow_body, batches, send
from bench.disk import Throttle
from bench.eddyline import Client
from bench.measured import Measured, check_top_reviews, measure, mebibytes, milliseconds, summary, top_reviews
from bench.report import MIB, megabytes, progress, table
from bench.section import Section, Setup, Target
from harness.client import Client as Api
from harness.node import Node

BYTES_PER_SECOND = 125 * MIB
OPERATIONS_PER_SECOND = 3_000
LIMIT = 3
LAZY_RUNS = 7
# The last third of the dates, and three categories that have about 6% of the rows.
FILTER = (
    "review_date >= '2008-05-01' AND product_category IN ('category_03', 'category_10', 'category_20') "
    "AND verified_purchase AND star_rating > 4"
)
WARM_UP_TABLE = "warm_up"
# Turns off transparent huge pages. With them, touching one byte can add 2 MiB to the resident memory.
NO_HUGE_PAGES = {"MIMALLOC_ALLOW_THP": "0"}
# The warm-up table needs this many rows for the planner to read it lazily.
WARM_UP_ROWS = 10_000

# The target speed-up from lazy reads. ClickHouse published this figure for an equally slow disk and 151M rows.
LAZY_GAIN = 1_576
MAX_LAZY_MEMORY = 4 * MIB
# The most that a scan may add to resident memory. It holds a few row groups at a time, however large the table.
MAX_SCAN_GROWTH = 512 * MIB


@dataclass(frozen=True)
class Run:
    query: Measured
    disk_bytes: int
    disk_reads: int
    # How far resident memory rose.
    # Unlike `peak_memory_bytes`, it includes pages and indexes that the query does not reserve.
    resident_growth: int


@dataclass(frozen=True)
class Step:
    name: str
    runs: list[Run]

    @property
    def query(self) -> Measured:
        return summary([run.query for run in self.runs])

    @property
    def resident_growth(self) -> int:
        return max(run.resident_growth for run in self.runs)


@dataclass(frozen=True)
class ColdServer:
    node: Node
    throttle: Throttle
    # The files of the table `reviews`, which are evicted from the page cache before each run.
    files: list[Path]

    def step(self, name: str, where: str, settings: Mapping[str, bool], runs: int = 1) -> Step:
        progress(f"Cold top {LIMIT}: {name}")
        return Step(name, [self._run(where, settings) for _ in range(runs)])

    def _run(self, where: str, settings: Mapping[str, bool]) -> Run:
        with self.node, closing(Client(self.node.url)) as client:
            # The warm-up query loads the binary's code into memory, so that the timed query reads only
            # the table from disk.
            measure(client, top_reviews(LIMIT, where, WARM_UP_TABLE), settings)
            disk.evict(self.files)
            self.throttle.admit(self.node.pid)
            bytes_before, reads_before = self.throttle.read_bytes(), self.throttle.read_operations()
            machine.forget_peak(self.node.pid)
            resident_before = usage.resident_bytes(self.node)
            query = measure(client, top_reviews(LIMIT, where), settings)
            resident_growth = max(0, machine.peak_resident_bytes(self.node.pid) - resident_before)
            disk_bytes = self.throttle.read_bytes() - bytes_before
            disk_reads = self.throttle.read_operations() - reads_before
            self.node.terminate()
        # Check that the query really read from the slow disk. Half of `bytes_read` is enough, because that figure
        # counts a page again each time that it is needed.
        if disk_bytes < query.bytes_read / 2:
            raise BenchmarkError(
                f"a cold query needed {query.bytes_read:,} bytes, but only {disk_bytes:,} passed the throttle"
            )
        return Run(query, disk_bytes, disk_reads, resident_growth)


def run(setup: Setup) -> Section:
    with (
        scratch.directory(setup, "cold") as directory,
        disk.throttled(directory, BYTES_PER_SECOND, OPERATIONS_PER_SECOND) as throttle,
    ):
        node = Node(setup.binary, directory, *scratch.SHORT_GRACE)
        loaded.copy(loaded.node_dir(setup, ["reviews"]), directory)
        with node, closing(Client(node.url)) as client:
            _add_warm_up_table(setup, node)
            rows, files, off = Api(node.url).count("reviews"), _files_of_reviews(node), _optimizations_off(client)
            node.terminate()

        server = ColdServer(node, throttle, files)
        plain = [server.step("Every optimization off", "true", off), server.step("Lazy", "true", {}, LAZY_RUNS)]
        small_pages = replace(server, node=Node(setup.binary, directory, *scratch.SHORT_GRACE, env=NO_HUGE_PAGES))
        plain.append(small_pages.step("Lazy, without huge pages", "true", {}, LAZY_RUNS))
        with_key = off | {"use_primary_key": True}
        filtered = [
            server.step("Full scan", FILTER, off),
            server.step("With the key index", FILTER, with_key),
            server.step("With PREWHERE too", FILTER, with_key | {"optimize_move_to_prewhere": True}),
            server.step("Lazy", FILTER, {}, LAZY_RUNS),
        ]
        with node, closing(Client(node.url)) as client:
            for steps, where in ((plain, "true"), (filtered, FILTER)):
                check_top_reviews(client, [each.query for step in steps for each in step.runs], LIMIT, where)

    markdown = (
        f"`{top_reviews(LIMIT)}`\n\n{_table(plain)}\n\n`{top_reviews(LIMIT, FILTER)}`\n\n{_table(filtered)}\n\n"
        f"{rows:,} rows on a disk held to {BYTES_PER_SECOND // MIB} MiB/s and {OPERATIONS_PER_SECOND:,} IOPS. "
        "The kernel enforces that per time slice, so a short query may finish within one burst. "
        "Each run has a new server, which has run the query on a small table, and none of the table's files in the "
        "page cache. Lazy is the default settings. Times are medians, and the other figures the most of any run. "
        "Allocated is `peakMemoryBytes`, and resident is how far the server's memory grew during the query. "
        "The answers agree, up to ties."
    )
    return Section("Cold reads from a throttled disk", markdown, _targets(plain[:2], filtered))


def _add_warm_up_table(setup: Setup, node: Node) -> None:
    api = Api(node.url)
    api.put_table(WARM_UP_TABLE, tables.REVIEWS_SPEC)
    # `later` puts the dates within the range of `FILTER`. Otherwise zones would let the warm-up skip most of its work.
    (rows,) = batches(tables.reviews_file(setup), WARM_UP_ROWS, 1, later=True)
    send(api, WARM_UP_TABLE, ARROW, arrow_body(rows))
    api.optimize(WARM_UP_TABLE)
    scratch.wait_for_collection(node)


def _files_of_reviews(node: Node) -> list[Path]:
    (path,) = Api(node.url).column("SELECT min(path) FROM system.files WHERE table_name = 'reviews'")
    return list((node.data_dir / "store" / path).parent.iterdir())


def _optimizations_off(client: Client) -> dict[str, bool]:
    """Returns settings that turn every optimization off. It relies on each boolean setting being an optimization."""
    settings = json.loads(client.request("GET", "/v1/settings"))["settings"]
    return {name: False for name, value in settings.items() if isinstance(value, bool)}


def _table(steps: Sequence[Step]) -> str:
    header = ["Plan", "Runs", "Time", "Gain", "bytesRead", "From the disk", "Disk reads", "Allocated", "Resident"]
    rows = (
        [
            step.name,
            str(len(step.runs)),
            milliseconds(step.query.seconds),
            f"{steps[0].query.seconds / step.query.seconds:,.1f}x",
            megabytes(step.query.bytes_read),
            megabytes(max(each.disk_bytes for each in step.runs)),
            f"{max(each.disk_reads for each in step.runs):,}",
            mebibytes(step.query.peak_memory_bytes),
            mebibytes(step.resident_growth),
        ]
        for step in steps
    )
    return table(header, rows, "--:")


def _targets(plain: Sequence[Step], filtered: Sequence[Step]) -> list[Target]:
    eager, lazy = (step.query for step in plain)
    gain = eager.seconds / lazy.seconds
    sizes = [step.query.bytes_read for step in filtered]
    growth = max(step.resident_growth for step in [*plain, *filtered])
    return [
        Target(
            f"The cold top {LIMIT} is at least {LAZY_GAIN:,}x faster than with every optimization off",
            f"{gain:,.1f}x",
            gain >= LAZY_GAIN,
        ),
        Target(
            f"The cold top {LIMIT} takes under {MAX_LAZY_MEMORY // MIB} MiB of query memory",
            f"{mebibytes(lazy.peak_memory_bytes)} allocated, {mebibytes(plain[-1].resident_growth)} resident",
            max(lazy.peak_memory_bytes, plain[-1].resident_growth) < MAX_LAZY_MEMORY,
        ),
        Target(
            f"No cold scan grows the server by {MAX_SCAN_GROWTH // MIB} MiB",
            mebibytes(growth),
            growth < MAX_SCAN_GROWTH,
        ),
        Target(
            f"Each step of the filtered top {LIMIT} reads fewer bytes",
            "; ".join(map(megabytes, sizes)),
            all(earlier > later for earlier, later in pairwise(sizes)),
        ),
    ]
