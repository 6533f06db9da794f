"""DataFusion in this process, with its own Parquet reader and default settings, on Eddyline's files."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
from datafusion import SessionContext

from bench import tables

_NAMES = {name: name for name in tables.SPECS}


class DataFusion:
    """Runs queries on DataFusion. It implements `timing.Variant`."""

    def __init__(self, parquet_files: Callable[[str], list[Path]]) -> None:
        self._context = SessionContext()
        for name in tables.SPECS:
            # Registering the whole folder is safe: the loaded node has no garbage, so the folder has only live files.
            self._context.register_parquet(name, parquet_files(name)[0].parent)

    def fetch(self, sql: str) -> pa.Table:
        return self._context.sql(sql.format_map(_NAMES)).to_arrow_table()

    def run(self, sql: str) -> None:
        self._context.sql(sql.format_map(_NAMES)).collect()
