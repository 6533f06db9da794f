"""Generated SQL gets PostgreSQL's answers. `conformance/run` is the long form of this test.

EDDYLINE_E2E_SEED picks other tables and statements.
"""

import os
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any

import pytest

from conformance.comparison import are_same
from conformance.embedded import Layout, Protocol
from conformance.judge import open_judge
from conformance.replies import Answer
from conformance.trial import Trial
from harness.postgres import Postgres

SEED = int(os.environ.get("EDDYLINE_E2E_SEED", "0"))
QUERIES = 1_500
FINDINGS_SHOWN = 5


@pytest.mark.parametrize(("protocol", "seed"), [(Protocol.HTTP, SEED), (Protocol.POSTGRES, SEED + 100)])
def test_generated_statements_get_the_answers_of_postgresql(
    binary: Path, postgres: Postgres, protocol: Protocol, seed: int
) -> None:
    with open_judge(binary, postgres.url, protocol) as judge:
        trial = Trial(judge)
        tally = trial.run(count(seed), QUERIES)
        if not tally.has_passed:
            pytest.fail("\n".join(tally.report(FINDINGS_SHOWN, trial.shrink)), pytrace=False)
    assert tally.rejected_share < 0.15, "the generator writes too much that PostgreSQL rejects"


def test_rows_stay_where_the_layout_puts_them(binary: Path, postgres: Postgres) -> None:
    with open_judge(binary, postgres.url) as judge:
        judge.reference.require("CREATE TABLE t AS SELECT generate_series(1, 4) AS id")
        for layout, in_log in ((Layout.LOG, 4), (Layout.FILES, 0), (Layout.SPLIT, 2)):
            judge.copy_tables(layout)
            judge.check("DELETE FROM t WHERE id = 1")
            found = judge.check("SELECT rows, log_rows FROM system.tables").found
            assert isinstance(found, Answer) and found.rows == [(4, in_log)]


@pytest.mark.parametrize(
    ("expected_type", "expected", "found_type", "same", "different"),
    [
        ("int8", "9007199254740993", "int64", 9007199254740993, 9007199254740992),
        ("numeric", "1.50", "decimal(38,18)", "1.5", "1.500000000000000001"),
        ("numeric", "0.33333333333333333333", "float64", Decimal("0.3333333333333333"), Decimal("0.333333")),
        ("float8", "NaN", "float64", "NaN", None),
        ("text", "", "string", "", None),
        ("bool", "t", "bool", True, 1),
        ("timestamptz", "2026-03-01 12:00:00.5+00", "timestamp", "2026-03-01T12:00:00.500Z", "2026-03-01T12:00:00Z"),
        ("jsonb", '{"a": [1, true]}', "json", {"a": [Decimal("1.0"), True]}, {"a": [1, 1]}),
        ("_text", '{a,NULL,"b c"}', "list<string>", ["a", None, "b c"], ["a", "NULL", "b c"]),
    ],
)
def test_values_may_differ_only_in_spelling(
    expected_type: str, expected: str, found_type: str, same: Any, different: Any
) -> None:
    right = Answer([expected_type], [(expected,)])
    assert are_same(right, Answer([found_type], [(same,)]), ordered=False)
    assert not are_same(right, Answer([found_type], [(different,)]), ordered=False)


def test_values_in_text_are_compared_by_their_types() -> None:
    right = Answer(["numeric", "_int4", "bool"], [("1.50", "{1,NULL}", "t")])
    types = ["float8", "_int8", "bool"]
    assert are_same(right, Answer(types, [("1.5", "{1,NULL}", "t")], is_text=True), ordered=False)
    for wrong in [("1.6", "{1,NULL}", "t"), ("1.5", "{1}", "t"), ("1.5", "{1,NULL}", "f")]:
        assert not are_same(right, Answer(types, [wrong], is_text=True), ordered=False)


def test_repeats_always_count_and_order_only_if_asked_for() -> None:
    right = Answer(["int4"], [("1",), ("1",), ("2",)])
    shuffled = Answer(["int32"], [(1,), (2,), (1,)])
    assert are_same(right, shuffled, ordered=False)
    assert not are_same(right, shuffled, ordered=True)
    assert not are_same(right, Answer(["int32"], [(1,), (2,), (2,)]), ordered=False)
