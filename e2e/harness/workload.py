"""Writers and a reader that run while a test injects faults. Every answer is checked against Eddyline's guarantees."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Self, TypeVar

from harness.client import Api, RetryingClient
from harness.waiting import TIMEOUT_SECONDS, wait_until
from harness.writers import PAYLOAD, SPEC, TABLE, BufferedWriter, CommittedWriter, DefaultWriter, PendingWriter, Writer

T = TypeVar("T")

EVERY_TYPE: Mapping[str, type[Writer]] = {
    "committed-0": CommittedWriter,
    "committed-1": CommittedWriter,
    "committed-2": CommittedWriter,
    "buffered": BufferedWriter,
    "pending": PendingWriter,
    "default": DefaultWriter,
}
# Writers and the reader pause between steps, so that the nodes get processor time on a two-core machine.
PAUSE_BETWEEN_STEPS_SECONDS = 0.15
CENSUS = f"""
    SELECT writer, count(*) AS stored, count(DISTINCT seq) AS different, min(seq) AS lowest, max(seq) AS highest,
        count(*) FILTER (WHERE payload = {PAYLOAD}) AS intact
    FROM {TABLE} GROUP BY writer
"""


class Workload:
    """Creates a table, and runs the writers and the reader during the `with` block.

    When the block ends, it stops them and checks that the table holds exactly the right rows.
    """

    def __init__(
        self,
        urls: Callable[[], Sequence[str]],
        writers: Mapping[str, type[Writer]] = EVERY_TYPE,
        attempt_timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        connect = partial(RetryingClient, urls, attempt_timeout)
        connect().put_table(TABLE, SPEC)
        self.writers = [kind(name, connect()) for name, kind in writers.items()]
        self._reader = connect()
        self._answers_checked = 0
        self._seen: Counter[str] = Counter()
        self._failures: list[BaseException] = []
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        for step in [self._read, *(writer.step for writer in self.writers)]:
            self.add(step)

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stopping.set()
        if failure is None:
            self.wait_until(lambda: not any(thread.is_alive() for thread in self._threads), "the writers to stop")
            self.check(self._reader)

    def add(self, step: Callable[[], None]) -> None:
        """Adds a thread that calls `step` repeatedly while the workload runs. Call this before the `with` block."""
        self._threads.append(threading.Thread(target=self._repeat, args=[step], daemon=True))

    def trim(self, api: Api, keep: int) -> None:
        """Deletes all but the latest `keep` rows of each writer, in one statement.

        It does nothing until some writer has `2 * keep` rows.
        """
        if all(writer.must_see - writer.must_lack < 2 * keep for writer in self.writers):
            return
        ends = {writer: max(writer.must_see - keep, 0) for writer in self.writers}
        for writer, end in ends.items():
            writer.may_lack.add(end)
        oldest = (f"(writer = '{writer.name}' AND seq BETWEEN 0 AND {end - 1})" for writer, end in ends.items())
        api.change(f"DELETE FROM {TABLE} WHERE {' OR '.join(oldest)}")
        for writer, end in ends.items():
            writer.must_lack = end

    def faults(self) -> Counter[str]:
        """Counts the attempts that had to be retried, by error code or "no reply"."""
        clients = [self._reader, *(writer.api for writer in self.writers)]
        return Counter(fault for client in clients for fault in client.faults)

    def wait_until(self, condition: Callable[[], T | None], what: str) -> T:
        """Waits for `condition`, but raises at once if a writer or the reader has failed."""

        def checked_condition() -> T | None:
            value = condition()
            if self._failures:
                raise self._failures[0]
            return value

        return wait_until(checked_condition, what, 2 * TIMEOUT_SECONDS)

    def wait_for_progress(self) -> None:
        """Returns once each writer and the reader has finished a step that it began after this call."""

        def counters() -> list[int]:
            return [self._answers_checked, *(writer.must_see for writer in self.writers)]

        def all_passed(marks: list[int]) -> bool:
            return all(now > mark for now, mark in zip(counters(), marks, strict=True))

        for _ in range(2):
            self.wait_until(partial(all_passed, counters()), "each writer and the reader to make progress")

    def check(self, api: Api) -> None:
        """Queries the table, and checks the answer against what each writer says a query must and may see.

        Once the writers have stopped, only one answer passes.
        """
        # Rows that an earlier query saw must stay visible, even if their writer has had no reply yet.
        must_see = {writer.name: max(writer.must_see, self._seen[writer.name]) for writer in self.writers}
        must_lack = {writer.name: writer.must_lack for writer in self.writers}
        census = {name: counts for name, *counts in api.query(CENSUS)}
        assert set(census) <= set(must_see), f"rows of unknown writers: {census}"
        for writer in self.writers:
            stored, different, lowest, highest, intact = census.get(writer.name, (0, 0, 0, -1, 0))
            found = f"{writer.name} has {stored} rows, {different} different, numbered {lowest} to {highest}"
            end = highest + 1
            assert lowest in writer.may_lack and different == end - lowest, f"not a prefix: {found}"
            assert lowest >= must_lack[writer.name], f"deleted rows seen: {found}"
            assert end >= must_see[writer.name], f"rows lost: {found}, but {must_see[writer.name]} were visible"
            assert end in writer.may_see, f"hidden rows or part of an append seen: {found}"
            assert stored - different <= writer.resent, f"rows doubled: {found}"
            assert intact == stored, f"payloads changed: {found}, {intact} intact"
            self._seen[writer.name] = end

    def _read(self) -> None:
        self.check(self._reader)
        self._answers_checked += 1

    def _repeat(self, step: Callable[[], None]) -> None:
        try:
            while not self._stopping.wait(PAUSE_BETWEEN_STEPS_SECONDS):
                step()
        except BaseException as failure:
            self._failures.append(failure)
