"""The cases in conformance/cases get PostgreSQL's answers, with the rows in the log and in files, by both protocols."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from conformance.cases.runner import FILES, mismatches
from conformance.embedded import Protocol
from conformance.judge import Judge, open_judge
from harness.postgres import Postgres


@pytest.fixture(scope="module", params=Protocol)
def judge(request: pytest.FixtureRequest, binary: Path, postgres: Postgres) -> Iterator[Judge]:
    with open_judge(binary, postgres.url, request.param) as opened:
        yield opened


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_cases_get_the_answers_of_postgresql(judge: Judge, path: Path) -> None:
    if found := mismatches(judge, path):
        pytest.fail("\n\n".join(found), pytrace=False)
