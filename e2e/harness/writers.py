"""Writers for each stream type, which know at every moment which of their rows a query must and may see.

A writer numbers its rows from 0 and makes them visible in that order. So one count says which of them are visible.
"""

import random
from abc import ABC, abstractmethod
from typing import Any

from harness.client import ApiError, RetryingClient

TABLE = "events"
SPEC = {
    "columns": [
        {"name": "writer", "type": "string", "nullable": False},
        {"name": "seq", "type": "int64", "nullable": False},
        {"name": "payload", "type": "string", "nullable": False},
    ],
    "clusterBy": ["seq"],
}
# The SQL expression for the payload that `rows` gives each row.
PAYLOAD = "concat(writer, '/', seq)"
MAX_APPEND_ROWS = 8
MAX_ABANDONED_ROWS = 10


def rows(writer: str, first: int, count: int) -> list[dict[str, Any]]:
    return [{"writer": writer, "seq": seq, "payload": f"{writer}/{seq}"} for seq in range(first, first + count)]


class Writer(ABC):
    def __init__(self, name: str, api: RetryingClient) -> None:
        self.name = name
        self.api = api
        # How many of this writer's rows a query must see. It rises after the reply that makes rows visible.
        self.must_see = 0
        # The row counts that a query may see. A count is added before the request that would make those rows visible.
        self.may_see = {0}
        # How many extra copies of rows the retries may have stored.
        self.resent = 0
        # How many of this writer's oldest rows a query must find deleted.
        self.must_lack = 0
        # The counts of deleted rows that a query may find.
        self.may_lack = {0}
        self._random = random.Random(name)

    @abstractmethod
    def step(self) -> None:
        """Makes at least one more row visible."""

    def _size(self) -> int:
        return self._random.randint(1, MAX_APPEND_ROWS)

    def _append_once(self, stream: str, offset: int, first: int, count: int) -> None:
        end = offset + count
        faults_before = len(self.api.faults)
        try:
            reply = self.api.append(TABLE, stream, rows(self.name, first, count), offset, checkpoint=f"to-{end}")
        except ApiError as error:
            # `offset_already_exists` is right only if an earlier attempt may have stored the rows. An attempt that was
            # refused as `overloaded` stored nothing.
            if error.code != "offset_already_exists" or set(self.api.faults[faults_before:]) <= {"overloaded"}:
                raise
            assert (error.details["expectedOffset"], error.details["checkpoint"]) == (end, f"to-{end}"), error
        else:
            assert reply.json() == {"offset": offset, "rows": count, "nextOffset": end}, reply


class DefaultWriter(Writer):
    """Writes to the default stream, where each attempt with an unknown outcome may store another copy of the rows."""

    def step(self) -> None:
        count = self._size()
        self.may_see.add(self.must_see + count)
        # Allow any number of copies until the append returns, since the number of retries is not known yet.
        resent, self.resent = self.resent, 1 << 62
        faults_before = len(self.api.faults)
        reply = self.api.append(TABLE, None, rows(self.name, self.must_see, count))
        assert reply.json() == {"rows": count}, reply
        self.resent = resent + count * (len(self.api.faults) - faults_before)
        self.must_see += count


class CommittedWriter(Writer):
    def __init__(self, name: str, api: RetryingClient) -> None:
        super().__init__(name, api)
        api.put_stream(TABLE, name, "committed")

    def step(self) -> None:
        count = self._size()
        self.may_see.add(self.must_see + count)
        self._append_once(self.name, self.must_see, self.must_see, count)
        self.must_see += count


class BufferedWriter(Writer):
    """Writes to a buffered stream. It never flushes to the end, so some acknowledged rows must always stay hidden."""

    def __init__(self, name: str, api: RetryingClient) -> None:
        super().__init__(name, api)
        self._appended = 0
        api.put_stream(TABLE, name, "buffered")

    def step(self) -> None:
        count = self._size() + 1
        self._append_once(self.name, self._appended, self._appended, count)
        self._appended += count
        visible = self._random.randrange(self.must_see + 1, self._appended)
        self.may_see.add(visible)
        reply = self.api.flush(TABLE, self.name, visible - 1)
        assert reply == {"offset": visible - 1}, reply
        self.must_see = visible


class PendingWriter(Writer):
    """Commits two pending streams at a time, and also writes to a third stream that it never commits."""

    def __init__(self, name: str, api: RetryingClient) -> None:
        super().__init__(name, api)
        self._abandoned = f"{name}.abandoned"
        self._abandoned_rows = 0
        api.put_stream(TABLE, self._abandoned, "pending")

    def step(self) -> None:
        # The abandoned stream's rows are numbered -1, so that the check fails if a query ever sees one.
        self._append_once(self._abandoned, self._abandoned_rows, -1, 1)
        self._abandoned_rows += 1

        streams = self._next_streams()
        end = self.must_see
        for stream in streams:
            count = self._size()
            self.api.put_stream(TABLE, stream, "pending")
            self._append_once(stream, 0, end, count)
            reply = self.api.finalize(TABLE, stream)
            assert reply == {"rows": count}, reply
            end += count
        self.may_see.add(end)
        reply = self.api.commit(TABLE, streams)
        assert reply == {"rows": end - self.must_see}, reply
        self.must_see = end

    def _next_streams(self) -> list[str]:
        return [f"{self.name}.{self.must_see}.{half}" for half in "ab"]


class TidyPendingWriter(PendingWriter):
    """A `PendingWriter` that deletes the streams it has finished with, so that the catalog does not keep growing."""

    def step(self) -> None:
        streams = self._next_streams()
        super().step()
        if self._abandoned_rows == MAX_ABANDONED_ROWS:
            streams.append(self._abandoned)
            self._abandoned, self._abandoned_rows = f"{self.name}.{self.must_see}.abandoned", 0
            self.api.put_stream(TABLE, self._abandoned, "pending")
        for stream in streams:
            faults_before = len(self.api.faults)
            try:
                self.api.delete_stream(TABLE, stream)
            except ApiError as error:
                if error.code != "stream_not_found" or len(self.api.faults) == faults_before:
                    raise
