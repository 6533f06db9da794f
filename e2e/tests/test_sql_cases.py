"""The statements in conformance/cases get PostgreSQL's answers, with the rows in the log and in files."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from conformance.cases.runner import FILES, mismatches
from conformance.judge import Judge, open_judge
from harness.postgres import Postgres


@pytest.fixture(scope="module")
def judge(binary: Path, postgres: Postgres) -> Iterator[Judge]:
    with open_judge(binary, postgres.url) as opened:
        yield opened


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_cases_get_the_answers_of_postgresql(judge: Judge, path: Path) -> None:
    if found := mismatches(judge, path):
        pytest.fail("\n\n".join(found), pytrace=False)
