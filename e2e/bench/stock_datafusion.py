"""DataFusion in this process, with its own Parquet reader and default settings, on Eddyline's files."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
from datafusion import SessionContext

from bench import tables


class DataFusion:
    """Runs queries on DataFusion. It implements `timing.Variant`."""

    def __init__(self, parquet_files: Mapping[str, list[Path]]) -> None:
        self._context = SessionContext()
        for name, paths in parquet_files.items():
            # The loaded node keeps no garbage, so a table's folder has just these files.
            self._context.register_parquet(name, paths[0].parent)

    def fetch(self, sql: str) -> pa.Table:
        return self._context.sql(tables.named(sql)).to_arrow_table()

    def run(self, sql: str) -> None:
        self._context.sql(tables.named(sql)).collect()
