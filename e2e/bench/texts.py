"""Arrow results as text, in which the answers of engines with different types can be compared."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

NULL = "NULL"


def lines(table: pa.Table, columns: Sequence[str] | None = None) -> list[str]:
    """Returns each row as one tab-separated string. Arrow does the joining, since Python would be too slow."""
    chosen = table if columns is None else table.select(columns)
    texts = [_text(column) for column in chosen.columns]
    separator = pa.scalar("\t", pa.large_string())
    joined = pc.binary_join_element_wise(*texts, separator, null_handling="replace", null_replacement=NULL)
    return list(joined.to_pylist())


def _text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_timestamp(column.type):
        # Drop the time zone, because engines label the same instant with different ones.
        column = column.cast(pa.timestamp("us"))
    return column.cast(pa.large_string())
