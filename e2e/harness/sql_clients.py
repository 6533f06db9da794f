"""Clients of PostgreSQL's protocol, which reach an Eddyline node and PostgreSQL itself alike."""

import subprocess
from pathlib import Path
from typing import Any

import psycopg

from harness.commands import Outcome
from harness.environment import child_environment
from harness.node import Node
from harness.services import program
from harness.waiting import TIMEOUT_SECONDS

PG_LISTEN = ("--pg-listen", "127.0.0.1:0")
Connection = psycopg.Connection[tuple[Any, ...]]


def url_of(node: Node, password: str = "") -> str:
    return f"postgresql://eddyline{password and ':'}{password}@{node.postgres_address}/eddyline"


def connect(url: str, **options: Any) -> Connection:
    """Unless `options` say otherwise, the driver sends no BEGIN of its own."""
    return psycopg.connect(url, **{"autocommit": True, "connect_timeout": int(TIMEOUT_SECONDS), **options})


def rows(connection: Connection, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
    return connection.execute(sql.encode(), parameters or None).fetchall()


def failure(connection: Connection, sql: str, *parameters: object) -> psycopg.Error:
    """Returns the error of a statement that must fail."""
    try:
        connection.execute(sql.encode(), parameters or None)
    except psycopg.Error as error:
        return error
    raise AssertionError(f"{sql} should have failed")


def psql(url: str, script: str, directory: Path | None = None) -> Outcome:
    """Stops at the first error."""
    done = subprocess.run(
        [program("psql"), "--no-psqlrc", "--no-password", "--set=ON_ERROR_STOP=1", url],
        input=script.encode(),
        capture_output=True,
        cwd=directory,
        env=child_environment({"PGTZ": "UTC", "PGCLIENTENCODING": "UTF8"}),
        timeout=TIMEOUT_SECONDS,
    )
    return Outcome(done.returncode, done.stdout, done.stderr)
