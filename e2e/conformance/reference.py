"""PostgreSQL, which gives the right answers."""

import re
import uuid
from dataclasses import dataclass
from typing import Any

from conformance.libpq import Libpq
from conformance.replies import Answer, Failure, Refusal
from harness.postgres import Database

# This locale sorts like C, by bytes, but changes case by Unicode's rules.
LOCALE = "TEMPLATE template0 LOCALE_PROVIDER builtin BUILTIN_LOCALE 'PG_UNICODE_FAST'"
SETTINGS = "SET TimeZone = 'UTC'; SET jit = off; SET statement_timeout = '5s'; SET client_min_messages = error"
COLUMN_TYPES = {
    "smallint": "int16",
    "integer": "int32",
    "bigint": "int64",
    "real": "float32",
    "double precision": "float64",
    "text": "string",
    "character varying": "string",
    "timestamp with time zone": "timestamp",
    "date": "date",
    "boolean": "bool",
    "jsonb": "json",
    "bytea": "bytes",
}


@dataclass(frozen=True)
class Table:
    """A table of PostgreSQL's, in the form that Eddyline takes."""

    name: str
    columns: list[dict[str, Any]]
    json_rows: list[str]


class Reference:
    """A new database on the server at `url`. Values come back in their text form."""

    def __init__(self, url: str) -> None:
        name = f"conformance_{uuid.uuid4().hex}"
        Database(f"{url}/postgres").sql(f"CREATE DATABASE {name} {LOCALE}")
        self._connection = Libpq(f"{url}/{name}")
        self.require(SETTINGS)

    def close(self) -> None:
        self._connection.close()

    def run(self, sql: str) -> Answer | Refusal:
        reply = self._connection.run(sql)
        return Refusal(reply.message) if isinstance(reply, Failure) else reply

    def require(self, sql: str) -> Answer:
        reply = self.run(sql)
        assert isinstance(reply, Answer), f"PostgreSQL refuses {sql}\n{reply}"
        return reply

    def clear(self) -> None:
        self.require("DROP SCHEMA public CASCADE; CREATE SCHEMA public")

    def tables(self) -> list[Table]:
        names = self.require("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")
        return [self._table(name) for (name,) in names.rows]

    def _table(self, name: str) -> Table:
        described = self.require(
            "SELECT attname, format_type(atttypid, atttypmod), attnotnull FROM pg_attribute "
            f"WHERE attrelid = '\"{name}\"'::regclass AND attnum > 0 ORDER BY attnum"
        )
        columns = [
            {"name": column, "type": _column_type(type_name), "nullable": not_null == "f"}
            for column, type_name, not_null in described.rows
        ]
        for column in columns:
            if column["type"] == "json":
                nulls = self.require(f"""SELECT FROM "{name}" WHERE "{column["name"]}" = 'null'""")
                assert not nulls.rows, f"{name} has a document that is just null, which an append takes for NULL"
        values = ", ".join(_as_appended(column["name"], column["type"]) for column in columns)
        rows = self.require(f'SELECT row_to_json(whole_row) FROM (SELECT {values} FROM "{name}") whole_row')
        return Table(name, columns, [row for (row,) in rows.rows])


def _as_appended(name: str, column_type: str) -> str:
    column = f'"{name}"'
    return f"translate(encode({column}, 'base64'), chr(10), '') AS {column}" if column_type == "bytes" else column


def _column_type(name: str) -> str:
    if name.endswith("[]"):
        return f"list<{_column_type(name[:-2])}>"
    if name.startswith("numeric("):
        return name.replace("numeric", "decimal")
    name = re.sub(r"\(\d+\)", "", name)
    assert name in COLUMN_TYPES, f"a column cannot be {name}; use numeric(p,s) or one of {', '.join(COLUMN_TYPES)}"
    return COLUMN_TYPES[name]
