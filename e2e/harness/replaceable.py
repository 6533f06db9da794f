"""A PostgreSQL server that can lose its latest transactions, or all of them, and stay at its address."""

import shutil
import subprocess

from harness.postgres import Database, Postgres, unprivileged
from harness.services import program
from harness.waiting import TIMEOUT_SECONDS, wait_until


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
    script = f"SET lock_timeout = '500ms'; BEGIN; DROP SCHEMA public CASCADE; CREATE SCHEMA public;\n{dump}\nCOMMIT"

    # It can deadlock with a node's transaction, and then gives way and tries again.
    def attempt() -> bool:
        try:
            database.sql(script)
        except AssertionError as error:
            if "lock timeout" not in str(error) and "deadlock" not in str(error):
                raise
            return False
        return True

    wait_until(attempt, "the dump to be restored")
