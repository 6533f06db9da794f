"""Runs a statement through PostgreSQL's protocol, on either system."""

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus

from conformance.replies import Answer, Failure, Refusal

INTERNAL_ERROR = b"XX000"


class Libpq:
    def __init__(self, url: str) -> None:
        self._connection = psycopg.connect(url, autocommit=True, client_encoding="UTF8")
        self._type_names: dict[int, str] = dict(self._connection.execute("SELECT oid, typname FROM pg_type").fetchall())

    def close(self) -> None:
        self._connection.close()

    def run(self, sql: str) -> Answer | Refusal | Failure:
        """If the statement returns no result set, the answer is the number of rows that it changed."""
        result = self._connection.pgconn.exec_(sql.encode())
        if result.status == ExecStatus.COMMAND_OK:
            return Answer(["int8"], [(str(result.command_tuples or 0),)], is_text=True)
        if result.status != ExecStatus.TUPLES_OK:
            message = result.error_field(DiagnosticField.MESSAGE_PRIMARY)
            if message is None:
                raise ConnectionError(result.error_message.decode())
            is_internal = result.error_field(DiagnosticField.SQLSTATE) == INTERNAL_ERROR
            return Failure(message.decode()) if is_internal else Refusal(message.decode())
        columns = range(result.nfields)
        rows = [
            tuple([None if (value := result.get_value(row, column)) is None else value.decode() for column in columns])
            for row in range(result.ntuples)
        ]
        return Answer([self._type_names.get(result.ftype(column), "text") for column in columns], rows, is_text=True)
