"""A workload with deletes and changes of spec, which can also check a copy of its table from an earlier moment."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

from harness.client import Api, RetryingClient
from harness.workload import Workload
from harness.writers import SPEC, TABLE, BufferedWriter, CommittedWriter, DefaultWriter, PendingWriter, Writer, rows

# Each writer is named after its type of stream.
WRITERS: Mapping[str, type[Writer]] = {
    "default": DefaultWriter,
    "committed": CommittedWriter,
    "buffered": BufferedWriter,
    "pending": PendingWriter,
}
# Deletes and changes of spec seal every log. With this pause between them, most appends still find an open one.
PAUSE_BETWEEN_CHANGES_SECONDS = 0.7
KEPT_ROWS = 5


def spec_after(changes: int) -> dict[str, Any]:
    """Each change adds a column, renames the one that was added last, and drops the one that was renamed last."""
    columns = [{"name": f"added_{changes}", "type": "int64"}]
    if changes > 1:
        columns.insert(0, {"name": f"renamed_{changes}", "type": "int64", "renamedFrom": f"added_{changes - 1}"})
    first: Any = SPEC["columns"]
    return SPEC | {"columns": [*first, *columns], "dropColumns": [f"renamed_{changes - 1}"]} if changes else SPEC


def column_names(spec: Mapping[str, Any]) -> list[str]:
    return [column["name"] for column in spec["columns"]]


@dataclass(frozen=True)
class Acknowledged:
    """What had been acknowledged at some moment. Rows are counted for each writer."""

    visible: Mapping[str, int]
    deleted: Mapping[str, int]
    spec_changes: int

    def is_beyond(self, earlier: "Acknowledged") -> bool:
        """Whether a delete, a change of spec and rows of each writer came in between."""
        has_rows = all(count > earlier.visible[writer] for writer, count in self.visible.items())
        return has_rows and self.deleted != earlier.deleted and self.spec_changes > earlier.spec_changes


class Churn(Workload):
    def __init__(self, urls: Callable[[], Sequence[str]]) -> None:
        super().__init__(urls, WRITERS)
        self._spec_changes = 0
        self._changer = RetryingClient(urls)
        self.add(self._delete)
        self.add(self._change_spec)

    def acknowledged(self) -> Acknowledged:
        visible = {writer.name: writer.must_see for writer in self.writers}
        return Acknowledged(visible, {writer.name: writer.must_lack for writer in self.writers}, self._spec_changes)

    def wait_for_changes(self) -> None:
        """Returns once a delete, a change of spec, a query and rows of each writer have been acknowledged."""
        before = self.acknowledged()
        self.wait_for_progress()
        self.wait_until(lambda: self.acknowledged().is_beyond(before), "a delete and a change of spec")

    def check(self, api: Api) -> None:
        # A query may see a commit that is not acknowledged yet, and that is then lost with the catalog.
        del self._seen["pending"]
        super().check(api)

    def check_stopped(self, api: Api) -> None:
        """Checks the rows, the spec, the offsets and the checkpoints, once the workload has stopped."""
        self.check(api)
        self._check_spec(api, self._spec_changes)
        self._check_streams(api)
        api.verify(TABLE)

    def check_copy(self, api: Api, since: Acknowledged) -> None:
        """Checks a copy of the table that was made after `since`, and lets each writer go on where the copy ends."""
        past = copy(self)
        past.writers, past._seen = [copy(writer) for writer in self.writers], Counter()
        for writer in past.writers:
            writer.must_see, writer.must_lack = since.visible[writer.name], since.deleted[writer.name]
        past.check(api)
        self._check_spec(api, since.spec_changes)
        past._check_streams(api)
        for writer in past.writers:
            writer.must_see = resume(api, writer.name, past._seen[writer.name])
            writer.may_see = {writer.must_see}
        past.check(api)
        api.verify(TABLE)

    def _check_streams(self, api: Api) -> None:
        """Compares the streams with the rows that the last check saw."""
        committed, buffered = (api.stream(TABLE, name) for name in ("committed", "buffered"))
        assert committed["nextOffset"] == self._seen["committed"], committed
        assert buffered["nextOffset"] > buffered["visibleRows"] == self._seen["buffered"], buffered
        pending = [stream for stream in api.streams(TABLE) if stream["type"] == "pending"]
        for stream in (committed, buffered, *pending):
            assert stream["checkpoint"] == (f"to-{stream['nextOffset']}" if stream["nextOffset"] else None), stream

    def _check_spec(self, api: Api, least_changes: int) -> None:
        allowed = [column_names(spec_after(changes)) for changes in range(least_changes, self._spec_changes + 1)]
        found = column_names(api.table(TABLE)["spec"])
        assert found in allowed, f"the columns are {found} after {least_changes} changes"

    def _delete(self) -> None:
        if not self._stopping.wait(PAUSE_BETWEEN_CHANGES_SECONDS):
            self.trim(self._changer, KEPT_ROWS)

    def _change_spec(self) -> None:
        if not self._stopping.wait(PAUSE_BETWEEN_CHANGES_SECONDS):
            self._check_spec(self._changer, self._spec_changes)
            self._changer.put_table(TABLE, spec_after(self._spec_changes + 1))
            self._spec_changes += 1


def resume(api: Api, writer: str, visible: int) -> int:
    """Makes all rows of the writer's streams visible, and one more. Returns how many rows it then has."""
    if writer == "default":
        api.append(TABLE, None, rows(writer, visible, 1))
        return visible + 1
    if writer == "pending":
        begun = [stream["name"] for stream in api.streams(TABLE) if stream["name"].startswith(f"{writer}.{visible}.")]
        end = visible + sum(int(api.finalize(TABLE, stream)["rows"]) for stream in begun)
        api.put_stream(TABLE, "resumed", "pending")
        api.append(TABLE, "resumed", rows(writer, end, 1), 0)
        api.finalize(TABLE, "resumed")
        api.commit(TABLE, [*begun, "resumed"])
        return end + 1
    offset = int(api.stream(TABLE, writer)["nextOffset"])
    api.append(TABLE, writer, rows(writer, offset, 1), offset)
    if writer == "buffered":
        api.flush(TABLE, writer, offset)
    return offset + 1
