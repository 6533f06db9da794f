"""`cargo test` runs the catalog's suite on SQLite. This runs it on PostgreSQL."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from harness.postgres import Postgres

WORKSPACE = Path(__file__).parents[2]


@pytest.mark.cargo
def test_catalog_passes_its_suite_on_postgres(postgres: Postgres) -> None:
    done = subprocess.run(
        ["cargo", "test", "--workspace", "--features", "eddyline-catalog/postgres-tests", "--lib", "postgres::"],
        cwd=WORKSPACE,
        env=os.environ | {"EDDYLINE_TEST_POSTGRES": postgres.url},
        stdout=subprocess.PIPE,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0
    passed = sum(map(int, re.findall(r"^test result: .* (\d+) passed;", done.stdout, re.MULTILINE)))
    assert passed > 0, "the filter matched no test"
