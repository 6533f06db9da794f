"""PostgreSQL, which gives the right answers."""

import re
import uuid
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus

from conformance.replies import Answer, Refusal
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
        self._connection = psycopg.connect(f"{url}/{name}", autocommit=True, client_encoding="UTF8")
        self._type_names: dict[int, str] = {}
        self.require(SETTINGS)
        self._type_names = {int(oid): name for oid, name in self.require("SELECT oid, typname FROM pg_type").rows}

    def close(self) -> None:
        self._connection.close()

    def run(self, sql: str) -> Answer | Refusal:
        """Runs `sql`. If the statement returns no result set, the answer is the number of rows that it changed."""
        result = self._connection.pgconn.exec_(sql.encode())
        if result.status == ExecStatus.COMMAND_OK:
            return Answer(["int8"], [(str(result.command_tuples or 0),)])
        if result.status != ExecStatus.TUPLES_OK:
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY)
            assert message is not None, f"lost PostgreSQL: {result.error_message.decode()}"
            return Refusal(message.decode())
        columns = range(result.nfields)
        rows = [
            tuple([None if (value := result.get_value(row, column)) is None else value.decode() for column in columns])
            for row in range(result.ntuples)
        ]
        return Answer([self._type_names.get(result.ftype(column), "text") for column in columns], rows)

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
