"""A plain and an encrypted table, each with a stream of every type, for tests that bring tables back."""

from functools import partial

from harness.client import Api, refusal
from harness.numbered import SPEC, assert_holds, numbered

KEY = "k1"
TABLES = {"plain": SPEC, "secret": SPEC | {"encryption": {"key": KEY}}}
# Maps each stream to its first key. A stream is named after its type.
STREAMS = {"committed": 100, "buffered": 200, "pending": 300}
STREAM_ROWS, FLUSHED_ROWS, DELETED = 10, 7, 3
VISIBLE = {*range(20), *range(100, 100 + STREAM_ROWS), *range(200, 200 + FLUSHED_ROWS)} - {DELETED}


def append(api: Api, table: str, stream: str, offset: int, end: int) -> None:
    keys = range(STREAMS[stream] + offset, STREAMS[stream] + end)
    api.append(table, stream, numbered(keys), offset, checkpoint=f"line {end}")


def fill(api: Api) -> None:
    """Creates and fills the tables, on nodes that are `STILL`.

    Half of each stream's rows stay in the logs, and one file gets a mask.
    """
    for table, spec in TABLES.items():
        api.put_table(table, spec)
        api.append(table, None, numbered(range(10)))
        for stream in STREAMS:
            api.put_stream(table, stream, stream)
            append(api, table, stream, 0, STREAM_ROWS // 2)
        assert api.change(f"DELETE FROM {table} WHERE k = {DELETED}") == 1
        api.append(table, None, numbered(range(10, 20)))
        for stream in STREAMS:
            append(api, table, stream, STREAM_ROWS // 2, STREAM_ROWS)
        api.flush(table, "buffered", FLUSHED_ROWS - 1)
        status = api.status(table)
        assert status["rosFiles"] > 0 and status["wosBytes"] > 0


def move_on(api: Api) -> None:
    append(api, "plain", "committed", STREAM_ROWS, STREAM_ROWS + 5)
    api.change("DELETE FROM plain WHERE k < 15")
    api.drop_table("secret")


def assert_as_filled(api: Api) -> None:
    for table in TABLES:
        assert_holds(api, VISIBLE, table)
        api.verify(table)


def assert_streams_go_on(api: Api) -> None:
    """Checks each stream's offset and checkpoint. Then adds a row to each, and makes all their rows visible."""
    for table in TABLES:
        for stream in STREAMS:
            resent = refusal(partial(append, api, table, stream, STREAM_ROWS // 2, STREAM_ROWS))
            assert resent.code == "offset_already_exists"
            assert resent.details["expectedOffset"] == STREAM_ROWS
            assert resent.details["checkpoint"] == f"line {STREAM_ROWS}"
            append(api, table, stream, STREAM_ROWS, STREAM_ROWS + 1)
        api.flush(table, "buffered", STREAM_ROWS)
        api.finalize(table, "pending")
        api.commit(table, ["pending"])
        api.optimize(table)
        streamed = {first + offset for first in STREAMS.values() for offset in range(STREAM_ROWS + 1)}
        assert_holds(api, VISIBLE | streamed, table)
        api.verify(table)
