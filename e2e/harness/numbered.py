"""A table of numbered rows, for tests that follow each row through deletes and merges."""

from collections.abc import Iterable
from typing import Any

from harness.client import Api

SPEC = {"columns": [{"name": "k", "type": "int64"}, {"name": "v", "type": "string"}], "clusterBy": ["k"]}


def numbered(keys: Iterable[int]) -> list[dict[str, Any]]:
    return [{"k": key, "v": f"row {key}"} for key in keys]


def assert_holds(api: Api, keys: Iterable[int], table: str = "t") -> None:
    expected = [(row["k"], row["v"]) for row in numbered(sorted(keys))]
    found = api.query(f"SELECT k, v FROM {table} ORDER BY k")
    assert found == expected, f"missing: {set(expected) - set(found)}; found: {found}"
    # Check `count(*)` separately, because it is answered without reading the rows.
    assert api.count(table) == len(expected), f"count(*) is not {len(expected)}"
