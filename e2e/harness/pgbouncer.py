"""Runs PgBouncer in transaction mode, in front of every database of one PostgreSQL server."""

import os
import socket
import subprocess
from pathlib import Path

from harness.environment import child_environment
from harness.postgres import USER, Database, Postgres, unprivileged
from harness.services import Service


class PgBouncer(Service):
    def __init__(self, postgres: Postgres) -> None:
        super().__init__()
        self._postgres = postgres

    def url_of(self, database: Database) -> str:
        return database.url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def _spawn(self, log: int) -> subprocess.Popen[bytes]:
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            # A small pool is used round-robin, so that a client seldom gets the same PostgreSQL process twice in a row.
            "default_pool_size": 6,
            "server_round_robin": 1,
            "server_idle_timeout": 5,
            "server_login_retry": 1,
        }
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._postgres.port} user={USER}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self._directory / "pgbouncer.ini").write_text("\n".join(lines))
        # `install_services` in tools.sh unpacks Debian's PgBouncer packages into this folder.
        root = Path(os.environ["EDDYLINE_E2E_SERVICES"]).parent / "pgbouncer"
        libraries = {"LD_LIBRARY_PATH": ":".join(map(str, root.glob("usr/lib/*-linux-gnu")))}
        command: list[str | Path] = [root / "usr/sbin/pgbouncer", "pgbouncer.ini"]
        options = unprivileged(self._directory)
        options["env"] = child_environment(libraries)
        return subprocess.Popen(command, stdout=log, stderr=log, **options)

    def _answers(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
