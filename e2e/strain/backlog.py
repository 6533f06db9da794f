"""Appends faster than a node converts, and checks that the backlog and the cost of a query level off."""

import time
from functools import partial
from statistics import mean

from strain.memory import MIB, Confined
from strain.tables import LOGS, log_batch, writing

SAMPLE_SECONDS = 10
# A figure's mean over the last third of the run may be at most this many times its mean over the middle third.
LEVEL = 1.25
# Maps each table to its spec, and to the number of batches after which its keys repeat. The keys of `keyed` must
# repeat, or merge on read would compare more and more settled keys, however small the backlog.
TABLES = {
    "indexed": (LOGS | {"indexes": [{"column": "message", "type": "text"}]}, None),
    "keyed": ({"columns": LOGS["columns"], "primaryKey": ["trace_id"], "versionColumn": "ts"}, 20),
}


def run(confined: Confined, minutes: float) -> None:
    client = confined.client
    samples: dict[tuple[str, str], list[float]] = {}
    for table, (spec, _) in TABLES.items():
        client.put_table(table, spec)
    indexed, keyed = (partial(log_batch, table, keys=keys) for table, (_, keys) in TABLES.items())
    end = time.monotonic() + 60 * minutes
    with (
        confined.watched(f"{minutes:g} minutes of ingest"),
        writing(client.url, indexed, writers=3) as first,
        writing(client.url, keyed, writers=3) as second,
    ):
        while (began_at := time.monotonic()) < end:
            for table in TABLES:
                waiting = f"SELECT greatest(log_rows, unsettled_rows) FROM system.tables WHERE name = '{table}'"
                top = client.call("POST", "/v1/query", {"sql": f"SELECT * FROM {table} ORDER BY ts DESC LIMIT 3"})
                samples.setdefault((table, "thousand rows wait"), []).append(client.column(waiting)[0] / 1000)
                samples.setdefault((table, "MiB for a top 3"), []).append(top["stats"]["bytesRead"] / MIB)
            time.sleep(max(0, began_at + SAMPLE_SECONDS - time.monotonic()))

    slowed, growing = client.metric("eddyline_slowed_appends_total"), []
    print(f"indexed: {dict(first)}; keyed: {dict(second)}; {slowed:.0f} appends slowed")
    for (table, figure), values in samples.items():
        thirds = [mean(values[len(values) * third // 3 : len(values) * (third + 1) // 3]) for third in range(3)]
        print(f"{table}, {figure}, by thirds: {', '.join(f'{third:.0f}' for third in thirds)}")
        growing += [(table, figure)] if thirds[2] > LEVEL * thirds[1] else []
    assert slowed > 0, "ingest was not faster than conversion"
    assert not growing, growing
