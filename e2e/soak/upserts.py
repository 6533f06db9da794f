"""A table with a fixed number of keys, which are replaced and deleted over and over."""

import hashlib
import random
from typing import Any

from harness.client import Api

TABLE = "accounts"
SPEC = {
    "columns": [
        {"name": "id", "type": "int64"},
        {"name": "version", "type": "int64"},
        {"name": "note", "type": "string"},
    ],
    "primaryKey": ["id"],
    "versionColumn": "version",
}
KEYS = 2_000
ROWS_PER_APPEND = 100
SHARE_OF_DELETES = 0.1
LATEST = 10


def note(version: int) -> str:
    return hashlib.shake_128(str(version).encode()).hexdigest(200)


class Upserter:
    """Replaces and deletes keys, and checks the table after each append.

    It is the table's only writer, and a resent append changes nothing.
    So between appends, a query has exactly one right answer.
    """

    def __init__(self, api: Api) -> None:
        # The number of rows written so far. It is also the next row's version, so versions are unique.
        self.rows = 0
        self._api = api
        self._versions: dict[int, int] = {}
        self._random = random.Random(TABLE)
        api.put_table(TABLE, SPEC)

    def step(self) -> None:
        rows: list[dict[str, Any]] = []
        for version in range(self.rows, self.rows + ROWS_PER_APPEND):
            key = self._random.randrange(KEYS)
            if self._random.random() < SHARE_OF_DELETES:
                rows.append({"id": key, "version": version, "_change_type": "delete"})
                self._versions.pop(key, None)
            else:
                rows.append({"id": key, "version": version, "note": note(version)})
                self._versions[key] = version
        self._api.append(TABLE, None, rows)

        totals = self._api.query(f"SELECT count(*) AS keys, sum(version) AS versions FROM {TABLE}")
        expected = [(len(self._versions), sum(self._versions.values()))]
        assert totals == expected, f"the count and the sum of the versions are {totals}, not {expected}"
        self.check(self._api, LATEST)
        self.rows += len(rows)

    def check(self, api: Api, limit: int = KEYS + 1) -> None:
        latest = sorted(self._versions.items(), key=lambda item: -item[1])[:limit]
        expected = [(key, version, note(version)) for key, version in latest]
        found = api.query(f"SELECT id, version, note FROM {TABLE} ORDER BY version DESC LIMIT {limit}")
        differing = sorted(row[:2] for row in set(found) ^ set(expected))
        assert found == expected, f"{len(found)} rows for {len(expected)}; these keys and versions differ: {differing}"
