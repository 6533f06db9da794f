"""A PostgreSQL server that can lose its latest transactions, or all of them, and stay at its address."""

import shutil
import subprocess

from harness.postgres import Database, Postgres, unprivileged
from harness.services import program
from harness.waiting import TIMEOUT_SECONDS


class ReplaceablePostgres(Postgres):
    def make_replica(self) -> None:
        """Takes a base backup, which is what a replica holds that stops replaying now."""
        flags = ["--pgdata=replica", "--checkpoint=fast", "--no-sync", "--no-manifest", f"--dbname={self.url}/postgres"]
        options = unprivileged(self._directory)
        subprocess.run([program("pg_basebackup"), *flags], check=True, timeout=2 * TIMEOUT_SECONDS, **options)

    def fail_over(self) -> None:
        """Crashes the server, starts the replica in its place as a standby, and promotes that."""
        data = self._directory / "data"
        with self.down():
            shutil.rmtree(data)
            (self._directory / "replica").rename(data)
            (data / "standby.signal").touch()
        assert Database(f"{self.url}/postgres").sql("SELECT pg_promote()") == ["t"]

    def start_anew(self, database: Database) -> None:
        """Crashes the server, and starts a new one on which `database` is empty."""
        with self.down():
            shutil.rmtree(self._directory / "data")
        Database(f"{self.url}/postgres").sql(f"CREATE DATABASE {name_of(database)}")


def name_of(database: Database) -> str:
    return database.url.rpartition("/")[2]


def roll_back(database: Database, dump: str) -> None:
    """Puts the dump in place of the database's content, in one transaction and without ending any connection."""
    # If this deadlocks with a node, the node's transaction is the one to fail.
    database.sql(
        f"SET deadlock_timeout = '1h'; BEGIN; DROP SCHEMA public CASCADE; CREATE SCHEMA public;\n{dump}\nCOMMIT"
    )
