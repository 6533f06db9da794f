"""Checks that a node stays within its cgroup. Each function prints what it measured, and raises on a failure."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from harness.cgroup import Cgroup
from harness.client import Client, RetryingClient
from harness.node import Node
from strain import hungry
from strain.tables import LOGS, load_logs, load_texts, log_batch, writing

MIB = 1 << 20
CASES = (
    "SELECT *, bytes * 1.0 / sum(bytes) OVER () FROM logs LIMIT 10",
    "SELECT array_agg(message) OVER (PARTITION BY service) FROM (SELECT * FROM logs LIMIT 40000) x",
    "SELECT string_agg(repeat('x', 40), ',') OVER (ORDER BY value) FROM range(20000)",
    "SELECT count(*) FROM (SELECT DISTINCT body FROM texts) x",
    "SELECT length(body), count(*) FROM texts GROUP BY body",
    "SELECT count(DISTINCT body) FROM texts",
)
DASHBOARD = (
    "SELECT date_trunc('hour', ts), level, count(*) FROM live GROUP BY 1, 2",
    "SELECT service, count(*) FROM live WHERE status >= 500 GROUP BY 1 ORDER BY 2 DESC LIMIT 10",
    "SELECT host, sum(bytes), max(ms) FROM live GROUP BY 1 ORDER BY 2 DESC LIMIT 20",
    "SELECT count(*) FROM live WHERE message LIKE '%disk failed%'",
    "SELECT * FROM live WHERE level = 'error' ORDER BY ts DESC LIMIT 100",
    "SELECT * FROM live ORDER BY ms DESC LIMIT 100",
)


@dataclass
class Confined:
    node: Node
    group: Cgroup

    @property
    def client(self) -> Client:
        return Client(self.node.url, timeout=600)

    @contextmanager
    def watched(self, title: str) -> Iterator[list[int]]:
        """Fails if the node dies in the block. Yields the samples of its resident memory."""
        samples, done, began_at = [self.group.resident_bytes()], threading.Event(), time.monotonic()

        def sample() -> None:
            while not done.wait(0.01):
                samples.append(self.group.resident_bytes())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield samples
        finally:
            done.set()
            sampler.join()
            print(
                f"{title}: {time.monotonic() - began_at:.0f} s, at most {max(samples) // MIB} MiB resident", flush=True
            )
            assert self.group.kills() == 0, "the kernel killed the node"
        assert self.node.running and "panicked" not in self.node.log(), self.node.log()[-2000:]

    def load(self, log_rows: int, texts: int) -> None:
        with self.watched(f"Loading {log_rows:,} log rows and {texts:,} long texts"):
            api = RetryingClient(lambda: [self.node.url])
            load_logs(api, "logs", log_rows)
            load_texts(api, "texts", texts)
            for table in ("logs", "texts"):
                self.client.change(f"DELETE FROM {table} WHERE false")

    def run_cases(self) -> None:
        for sql in CASES:
            with self.watched(sql):
                print(hungry.outcome(self.node.url, sql, 120).capitalize(), end=": ")

    def run_dashboard(self, seconds: int) -> None:
        """Refreshes a dashboard's queries for `seconds`, while three writers append at full speed.

        No query may fail.
        """
        self.client.put_table("live", LOGS)
        end, answers = time.monotonic() + seconds, 0
        with self.watched("A dashboard beside ingest"), ThreadPoolExecutor(len(DASHBOARD)) as panels:
            with writing(self.node.url, partial(log_batch, "live"), writers=3) as tally:
                while (began_at := time.monotonic()) < end:
                    answers += len(list(panels.map(self.client.query, DASHBOARD)))
                    time.sleep(max(0, began_at + 2 - time.monotonic()))
            assert self.client.count("live") == tally["rows"] > 0
            print(f"{answers} answers, {dict(tally)}", end=". ")
        self.client.drop_table("live")

    def run_hungry_queries(self, seeds: range, seconds: int) -> None:
        """Runs a memory-hungry query for each seed, eight at a time, beside a writer. Each may take up to `seconds`."""
        self.client.put_table("beside", LOGS)
        running: set[int] = set()

        def run(seed: int) -> str:
            running.add(seed)
            try:
                return hungry.outcome(self.node.url, hungry.query(seed), seconds)
            except Exception as error:
                raise AssertionError(f"seed {seed}, beside {sorted(running)}: {hungry.query(seed)}") from error
            finally:
                running.remove(seed)

        with self.watched(f"{len(seeds):,} hungry queries"), ThreadPoolExecutor(8) as clients:
            with writing(self.node.url, partial(log_batch, "beside", rows=10_000), writers=1, pause=1) as tally:
                outcomes = Counter(clients.map(run, seeds))
            assert self.client.count("beside") == tally["rows"] > 0
            assert outcomes["out of memory"] > 0, "the queries are not hungry"
            print(f"{dict(outcomes)}, {dict(tally)}", end=". ")
        self.client.drop_table("beside")

    def check_peaks(self, rows: int) -> None:
        """Checks that a query's `peakMemoryBytes` is within a factor of two of the growth that the kernel saw.

        The node is restarted before each query. `rows` sets the size of the queries.
        """
        for sql in (
            f"SELECT count(DISTINCT repeat('x', 80) || value), count(*) FROM range({rows})",
            f"SELECT max(v) FROM (SELECT lag(n) OVER (ORDER BY repeat(md5(n::text), 4)) v FROM range({rows}) r(n)) x",
            f"SELECT max(s) FROM (SELECT avg(value) OVER (ORDER BY value DESC) s FROM range({rows // 2})) x",
        ):
            self.node.terminate()
            self.node.start()
            with self.watched(sql) as samples:
                reported = self.client.call("POST", "/v1/query", {"sql": sql})["stats"]["peakMemoryBytes"]
                added = max(samples) - samples[0]
                print(f"Reported {reported // MIB} MiB, added {added // MIB} MiB", end=": ")
            assert added / 2 <= reported <= added * 2

    def check_spilling(self, rows: int, at_once: int) -> None:
        """Checks that queries which sort or group far more data than the node's memory still finish."""
        source = f"(SELECT value, md5(value::text) || repeat('x', 200) AS v FROM range({rows})) s"
        queries = [
            f"SELECT count(*) FROM (SELECT v, count(*) n FROM {source} GROUP BY v) x WHERE n = 1",
            f"SELECT max(n) FROM (SELECT row_number() OVER (ORDER BY v) n FROM {source}) x",
        ]
        with self.watched(f"{at_once} queries that spill {rows:,} rows each"), ThreadPoolExecutor(at_once) as clients:
            assert list(clients.map(self.client.column, (queries * at_once)[:at_once])) == [[rows]] * at_once
