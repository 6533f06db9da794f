"""TPC-H's tables and queries, from the `tpch` example of the server's crate."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.csv

from harness.client import Api
from harness.distributed import append_arrow

SCALE = 0.1
TABLES = ("lineitem", "orders", "partsupp", "part", "customer", "supplier", "nation", "region")
ROWS_PER_APPEND = 100_000
# A column's type is chosen by the end of its name, and is string by default. Fractions are decimals, so that their sums
# do not depend on the order of the rows.
TYPES = (
    (("key", "linenumber", "size", "availqty", "shippriority"), "int64", pa.int64()),
    (("price", "acctbal", "supplycost", "quantity", "discount", "tax"), "decimal(15,2)", pa.decimal128(15, 2)),
    (("date",), "date", pa.date32()),
    (("",), "string", pa.string()),
)
# The parameters of each query, as the TPC-H specification gives them for validation.
PARAMETERS: dict[int, tuple[object, ...]] = {
    1: (90,),
    2: (15, "BRASS", "EUROPE"),
    3: ("BUILDING", "1995-03-15"),
    4: ("1993-07-01",),
    5: ("ASIA", "1994-01-01"),
    6: ("1994-01-01", 0.06, 24),
    7: ("FRANCE", "GERMANY"),
    8: ("BRAZIL", "AMERICA", "ECONOMY ANODIZED STEEL"),
    9: ("green",),
    10: ("1993-10-01",),
    11: ("GERMANY", f"{0.0001 / SCALE:f}"),
    12: ("MAIL", "SHIP", "1994-01-01"),
    13: ("special", "requests"),
    14: ("1995-09-01",),
    15: ("1996-01-01",),
    16: ("Brand#45", "MEDIUM POLISHED", 49, 14, 23, 45, 19, 3, 36, 9),
    17: ("Brand#23", "MED BOX"),
    18: (300,),
    19: ("Brand#12", "Brand#23", "Brand#34", 1, 10, 20),
    20: ("forest", "1994-01-01", "CANADA"),
    21: ("SAUDI ARABIA",),
    22: (13, 31, 23, 29, 30, 18, 17),
}
# The LIMIT of each query that has one. The specification gives these only in prose, so the templates lack them.
LIMITS = {2: 100, 3: 10, 10: 20, 18: 100, 21: 100}


def type_of(column: str) -> tuple[str, pa.DataType]:
    return next((name, arrow) for endings, name, arrow in TYPES if column.endswith(endings))


@dataclass(frozen=True)
class Tpch:
    directory: Path

    @classmethod
    def generate(cls, binary: Path, directory: Path) -> Self:
        generator = binary.parent / "examples" / "tpch"
        assert generator.exists(), f"{generator} is missing; `cargo build --workspace --all-targets` builds it"
        subprocess.run([generator, directory, str(SCALE)], check=True)
        return cls(directory)

    def rows(self, table: str) -> pa.Table:
        path = self.directory / f"{table}.csv"
        with path.open() as file:
            types = {column: type_of(column)[1] for column in file.readline().strip().split(",")}
        return pyarrow.csv.read_csv(path, convert_options=pyarrow.csv.ConvertOptions(column_types=types))

    def load(self, api: Api, table: str, **settings: object) -> None:
        """Creates the table, and returns once its rows are in Parquet files."""
        rows = self.rows(table)
        columns = [{"name": name, "type": type_of(name)[0], "nullable": False} for name in rows.column_names]
        api.put_table(table, {"columns": columns, "settings": settings})
        for first in range(0, rows.num_rows, ROWS_PER_APPEND):
            append_arrow(api, table, rows.slice(first, ROWS_PER_APPEND))
        api.optimize(table)

    def query(self, number: int) -> str:
        sql = (self.directory / f"{number}.sql").read_text()
        sql = re.sub(r":(\d+)", lambda found: str(PARAMETERS[number][int(found[1]) - 1]), sql)
        # In a template, `:s` is the number of the TPC-H query stream, which becomes part of a view's name.
        sql = sql.replace(":s", "0").replace(" day (3)", " day")
        sql = re.sub(r"create view (.*?) as(.*?);(.*?);\s*drop view.*", r"with \1 as (\2)\3", sql, flags=re.DOTALL)
        sql = sql.strip().removesuffix(";")
        return f"{sql} limit {LIMITS[number]}" if number in LIMITS else sql
