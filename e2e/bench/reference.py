"""Checks the answers of any engine against DuckDB's."""

import math
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from bench import texts
from bench.answers import BenchmarkError, Row, disagreement
from bench.dialects import DUCKDB
from bench.duck import DuckDb
from bench.query import Draw, Query
from bench.suite import TopN

# Engines add floats in different orders.
FLOAT_TOLERANCE = 1e-9

# Says how an answer differs from the expected one, if it does.
Comparison = Callable[[pa.Table], str | None]


class Reference:
    def __init__(self, query: Query, duckdb: DuckDb) -> None:
        self._query = query
        self._duckdb = duckdb
        # By the text of the query, so that draws with equal constants share one.
        self._comparisons: dict[str, Comparison] = {}

    def check(self, engine: str, draw: Draw, answer: pa.Table) -> None:
        sql = self._query.sql(DUCKDB, draw)
        if sql not in self._comparisons:
            self._comparisons[sql] = self._comparison(draw, self._duckdb.fetch(sql))
        if difference := self._comparisons[sql](answer):
            raise BenchmarkError(f"{self._query.name}: {engine} differs from DuckDB on {sql}: {difference}")

    def _comparison(self, draw: Draw, expected: pa.Table) -> Comparison:
        query = self._query
        if not isinstance(query, TopN):
            return partial(_difference, expected)
        if not expected.num_rows:
            raise BenchmarkError(f"{query.name} has no rows to return; raise --scale")
        bounds = [bound(expected[column]).as_py() for column in query.sort_columns for bound in (pc.min, pc.max)]
        candidates = _keyed_rows(query, self._duckdb.fetch(query.candidates_sql(draw), *bounds))
        expected_rows = _keyed_rows(query, expected)
        return lambda answer: disagreement(_keyed_rows(query, answer), expected_rows, candidates)


def _keyed_rows(query: TopN, table: pa.Table) -> list[Row]:
    return list(zip(texts.lines(table, query.sort_columns), texts.lines(table), strict=True))


def _difference(expected: pa.Table, answer: pa.Table) -> str | None:
    if answer.shape != expected.shape:
        return f"it has {answer.shape} rows and columns instead of {expected.shape}"
    for number, name in enumerate(expected.column_names):
        is_float = pa.types.is_floating(expected.schema.field(number).type)
        values = (texts.lines(table.select([number])) for table in (answer, expected))
        for row, (value, expected_value) in enumerate(zip(*values, strict=True)):
            if value != expected_value and not (is_float and _are_close(value, expected_value)):
                return f"row {row} has {value!r} in {name} instead of {expected_value!r}"
    return None


def _are_close(left: str, right: str) -> bool:
    return texts.NULL not in (left, right) and math.isclose(float(left), float(right), rel_tol=FLOAT_TOLERANCE)
