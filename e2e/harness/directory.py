"""What an embedded node keeps in its data directory."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class DataDirectory:
    path: Path

    @property
    def catalog(self) -> Path:
        return self.path / "catalog.db"

    @property
    def marker(self) -> Path:
        return self.path / "store" / "eddyline.json"

    def sql(self, statement: str, *parameters: object) -> list[Any]:
        with closing(sqlite3.connect(self.catalog)) as catalog, catalog:
            return catalog.execute(statement, parameters).fetchall()

    def objects(self) -> dict[Path, bytes]:
        """The content of the journal, the logs, the files and their indexes."""
        return {path: path.read_bytes() for path in self.path.glob("store/*/**/*") if path.is_file()}

    def row_objects(self) -> dict[Path, bytes]:
        """`objects` without the journal, which a running node adds to."""
        return {path: content for path, content in self.objects().items() if path.parent.name != "journal"}

    def only(self, suffix: str) -> Path:
        (path,) = self.path.glob(f"store/**/*{suffix}")
        return path
