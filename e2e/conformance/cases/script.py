"""The format of a file of cases.

A statement ends with `;` at the end of a line. `CREATE TABLE`, `INSERT INTO` and `DROP TABLE` run on PostgreSQL, whose
tables are then copied to Eddyline. Any other statement must get PostgreSQL's answer, in its order if the statement has
an ORDER BY, or an error where PostgreSQL gives one. After the line `-- refused: WORDS`, it must instead be refused with
those words.

A DELETE or an UPDATE must leave the same table in both systems, and is then undone. The condition of each
`SELECT id FROM table WHERE condition` that has no further clause is also tried in a DELETE and an UPDATE.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from conformance.statements import top_level

REFUSED = "-- refused:"
LAST_LINE = re.compile(r"(.*);\s*(?:--[^']*)?")
SETUP = re.compile(r"(create\s+table|insert\s+into|drop\s+table)\b", re.IGNORECASE)
FILTER = re.compile(r"select\s+id\s+from\s+(\w+)\s+where\s+(.*)", re.IGNORECASE | re.DOTALL)
FURTHER_CLAUSE = re.compile(
    r"\b(group|having|window|order|limit|offset|fetch|union|intersect|except|for|qualify|settings)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Statement:
    line: int
    sql: str
    refused_with: str | None

    @property
    def is_setup(self) -> bool:
        return SETUP.match(self.sql) is not None


def statements(path: Path) -> Iterator[Statement]:
    lines: list[str] = []
    refused_with = None
    for number, line in enumerate(path.read_text().splitlines(), start=1):
        if line.startswith(REFUSED):
            refused_with = line.removeprefix(REFUSED).strip()
        elif not lines and (not line.strip() or line.lstrip().startswith("--")):
            continue
        elif last := LAST_LINE.fullmatch(line):
            statement = Statement(number - len(lines), "\n".join([*lines, last[1]]).strip(), refused_with)
            yield statement
            yield from _as_changes(statement)
            lines, refused_with = [], None
        else:
            lines.append(line)
    assert not lines, f"the last statement of {path} lacks its semicolon"


def _as_changes(statement: Statement) -> Iterator[Statement]:
    match = FILTER.fullmatch(statement.sql)
    if match and not FURTHER_CLAUSE.search(top_level(match[2])):
        table, condition = match.groups()
        yield replace(statement, sql=f"DELETE FROM {table} WHERE {condition}")
        yield replace(statement, sql=f"UPDATE {table} SET id = -id WHERE {condition}")
