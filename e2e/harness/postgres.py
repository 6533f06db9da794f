"""A PostgreSQL server, and databases on it."""

import os
import pwd
import signal
import subprocess
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.environment import child_environment
from harness.services import Service, program

USER = "eddyline"


@dataclass(frozen=True)
class Database:
    url: str

    def sql(self, script: str) -> list[str]:
        """Runs the script and returns its rows, one a line."""
        flags = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1"]
        return self._run("psql", flags, script).splitlines()

    def number(self, query: str) -> int:
        (value,) = self.sql(query)
        return int(value)

    def dump(self) -> str:
        """A backup, as a script for `sql`. Binary values are in hexadecimal."""
        return self._run("pg_dump", [], "")

    def _run(self, name: str, flags: list[str], stdin: str) -> str:
        command = [program(name), *flags, self.url]
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, env=child_environment(), timeout=60)
        assert done.returncode == 0, f"{name} failed:\n{done.stderr}"
        return done.stdout


def unprivileged(directory: Path) -> dict[str, Any]:
    """Returns `subprocess` options that start a process in `directory`.

    Under root, they switch to the user `nobody`, because PostgreSQL and PgBouncer refuse to run as root.
    """
    options: dict[str, Any] = {"cwd": directory, "env": child_environment(), "stdin": subprocess.DEVNULL}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    return options


class Postgres(Service):
    # An immediate shutdown: no checkpoint, and crash recovery at the next start.
    stop_signal = signal.SIGQUIT

    @property
    def url(self) -> str:
        """The server's URL, without a database name. The user in the URL may create databases."""
        return f"postgres://{USER}@127.0.0.1:{self.port}"

    def create_database(self) -> Database:
        name = f"catalog_{uuid.uuid4().hex}"
        Database(f"{self.url}/postgres").sql(f"CREATE DATABASE {name}")
        return Database(f"{self.url}/{name}")

    def restart_with(self, files: Mapping[str, bytes]) -> None:
        """Restarts the server with these files, such as `standby.signal` or `server.crt`, in its data directory."""
        with self.down():
            data = self._directory / "data"
            for name, content in files.items():
                (data / name).write_bytes(content)
                (data / name).chmod(0o600)
                os.chown(data / name, data.stat().st_uid, data.stat().st_gid)

    def _spawn(self, log: int) -> subprocess.Popen[bytes]:
        options = unprivileged(self._directory)
        if not (self._directory / "data").exists():
            flags = [f"--username={USER}", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
            subprocess.run([program("initdb"), *flags, "data"], check=True, stdout=subprocess.DEVNULL, **options)
        # fsync can be off, because the tests kill only processes and the page cache survives that.
        settings = [f"--port={self.port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off"]
        return subprocess.Popen([program("postgres"), "-D", "data", *settings], stdout=log, stderr=log, **options)

    def _answers(self) -> bool:
        command = [program("pg_isready"), "--quiet", f"--dbname={self.url}/postgres"]
        return subprocess.run(command, env=child_environment()).returncode == 0
