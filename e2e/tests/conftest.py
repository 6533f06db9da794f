import os
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness.cluster import PATIENT, STILL, Cluster, command_line
from harness.commands import Commands
from harness.minio import Minio
from harness.node import Node
from harness.pgbouncer import PgBouncer
from harness.postgres import Postgres
from harness.sql_clients import PG_LISTEN, Connection, connect, url_of

LOG_LINES_IN_REPORT = 30


@pytest.fixture(scope="session")
def binary() -> Path:
    assert "EDDYLINE_BINARY" in os.environ, "start the tests with e2e/run"
    return Path(os.environ["EDDYLINE_BINARY"])


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    with Postgres() as service:
        yield service


@pytest.fixture(scope="session")
def minio() -> Iterator[Minio]:
    with Minio() as service:
        yield service


@pytest.fixture(scope="session")
def pgbouncer(postgres: Postgres) -> Iterator[PgBouncer]:
    with PgBouncer(postgres) as service:
        yield service


@pytest.fixture
def cluster(
    request: pytest.FixtureRequest, binary: Path, tmp_path: Path, postgres: Postgres, minio: Minio
) -> Iterator[Cluster]:
    """An empty catalog and an empty bucket, with no nodes yet."""
    with Cluster(binary, tmp_path, postgres.create_database(), minio.create_bucket()) as empty:
        if "EDDYLINE_E2E_PGBOUNCER" in os.environ:
            empty.url_of = request.getfixturevalue("pgbouncer").url_of
        yield empty


@pytest.fixture(scope="module")
def quiet_node(binary: Path, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    """An embedded node that runs no background job."""
    flags = ("--role", "stream-server", *command_line(STILL | PATIENT))
    with Node(binary, tmp_path_factory.mktemp("quiet"), *flags) as started:
        yield started
        assert "panicked" not in started.log()


@pytest.fixture
def sql_node(binary: Path, tmp_path: Path) -> Iterator[Node]:
    """An embedded node that speaks PostgreSQL's protocol too."""
    with Node(binary, tmp_path / "sql-node", *PG_LISTEN) as node:
        yield node


@pytest.fixture
def ours(sql_node: Node) -> Iterator[Connection]:
    with connect(url_of(sql_node)) as connection:
        yield connection


@pytest.fixture
def theirs(postgres: Postgres) -> Iterator[Connection]:
    """A connection to an empty database of PostgreSQL's, in UTC."""
    with connect(postgres.create_database().url, options="-c TimeZone=UTC") as connection:
        yield connection


@pytest.fixture
def eddyline(binary: Path, tmp_path: Path) -> Commands:
    return Commands(binary, tmp_path)


@pytest.fixture
def background() -> Iterator[ThreadPoolExecutor]:
    """Yields a thread pool for calls that block while the test goes on."""
    executor = ThreadPoolExecutor(max_workers=200)
    yield executor
    executor.shutdown(wait=False, cancel_futures=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Generator[None, None, None]:
    """Fails a test in which a node panicked, and adds the end of each node's log to a failure's report."""
    directory = item.funcargs.get("tmp_path")

    def logs() -> dict[str, str]:
        paths = sorted(directory.glob("**/node.log")) if isinstance(directory, Path) else []
        return {path.parent.name: path.read_text(errors="replace") for path in paths}

    try:
        yield
        panics = [line for log in logs().values() for line in log.splitlines() if "panicked" in line]
        assert not panics
    except BaseException:
        for node, log in logs().items():
            item.add_report_section("call", f"log of {node}", "\n".join(log.splitlines()[-LOG_LINES_IN_REPORT:]))
        raise
