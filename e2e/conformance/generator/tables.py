"""Generates the tables for a seed, and lists the values that their rows and the statements' literals use."""

from dataclasses import dataclass
from random import Random

from conformance.embedded import Layout

TABLES = ("a", "b", "c")
ROW_COUNTS = (0, 1, 2, 3, *range(4, 11), *range(5, 13))


@dataclass(frozen=True)
class Stored:
    """A column that every table has. `usual` and `extreme` list values in PostgreSQL's text form, separated by `|`."""

    name: str
    kind: str
    type: str
    usual: str
    extreme: str = ""


COLUMNS = (
    Stored("k", "small", "int", "0|1|1|2|2|3|4|-1"),
    Stored("g", "small", "smallint", "1|2|3"),
    Stored("h", "int", "smallint", "0|1|2|-3|7|100", "32767|-32768"),
    Stored("n", "int", "int", "0|1|2|3|-7|10|1000", "2147483647|-2147483648|2000000000|16777217"),
    Stored("m", "big", "bigint", "0|1|2|3|-5|42", "9223372036854775807|-9223372036854775808|9007199254740993"),
    Stored("d", "num", "numeric(10,2)", "0|1|2|0.5|1.5|2.5|-2.5|0.1|19.99", "99999999.99|-99999999.99|0.01"),
    Stored(
        "e",
        "num",
        "numeric(38,18)",
        "0|1|2.5|-0.5|3.125|0.333333333333333333",
        "99999999999999999999.999999999999999999|-60000000000000000000.5|1.000000000000000001",
    ),
    Stored("w", "num", "numeric(38,0)", "0|1|2|-3|12", f"{'9' * 38}|-{'7' * 37}|18446744073709551616"),
    Stored("f", "float", "float8", "0|1|2|0.5|1.5|2.5|-2.5|0.1|-3.75", "NaN|Infinity|-Infinity|-0|1e100|1e18"),
    Stored("r", "real", "real", "0|1|2|0.5|-1.5|2.5|0.1", "NaN|Infinity|-Infinity|-0|16777216|1e15"),
    Stored("s", "text", "text", "|a|a|A|b|ab|abc|Abc|a b|12", "é|É|straße|東京|😀|a%c|a_c| a |a\\b|it's|a\nb|a.c"),
    Stored("ok", "bool", "boolean", "true|false"),
    Stored(
        "ts",
        "ts",
        "timestamptz",
        "2026-03-01 22:30:00|2026-03-02 00:00:00|2026-01-31 12:00:02.5|2024-02-29 23:59:59.999999|2026-03-08 06:59:59"
        "|2026-03-08 07:00:00|2026-03-08 02:30:00|2026-11-01 05:30:00|2026-11-01 06:30:00|2026-11-01 01:30:00"
        "|2026-03-29 01:00:00|2027-01-01 00:00:00",
        "0001-01-01 00:00:00|9999-12-31 23:59:59.999999|1969-12-31 23:59:59.5|1600-02-29 12:00:00|2300-07-01 12:00:00",
    ),
    Stored(
        "dt",
        "date",
        "date",
        "2026-03-01|2026-03-02|2026-03-08|2026-01-31|2024-02-29|2026-11-01|2027-01-01",
        "0001-01-01|9999-12-31|1969-12-31|1900-02-28",
    ),
    # No number is spelled in two ways, such as 1 and 1.0, so that equal documents have the same text.
    Stored(
        "doc",
        "json",
        "jsonb",
        '{}|{"a": 1}|{"a": 1, "b": "x"}|{"a": "x", "n": 2}|{"a": {"b": 2}, "n": 10}|{"a": null, "n": 2.5}'
        '|{"a": [1, 2, {"b": true}], "b": false}|{"tags": ["a", "b"], "n": -3}|[1, 2, 3]|["a", "b"]',
        '[]|1|"a"|true|[null]|[[1], {"a": 1}]|{"n": 18446744073709551000}|{"é": "東\\n\\"", "": 0, "A": 1}'
        '|{"0": "zero", "a.b": 1, "a": {}}|{"n": 0.1000000000000000000001, "b": "1"}',
    ),
)
CLUSTERINGS = ((), (), ("id",), ("k",), ("g", "ts"), ("s",))


@dataclass(frozen=True)
class Tables:
    script: str
    layout: Layout
    cluster_by: tuple[str, ...]

    def __str__(self) -> str:
        return f"-- Layout: {self.layout}. Clustered by: {', '.join(self.cluster_by) or 'nothing'}.\n{self.script}"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def tables(seed: int) -> Tables:
    random = Random(f"tables {seed}")
    null_share = random.choice((0.1, 0.2, 0.35))
    extreme_share = random.choice((0.0, 0.05, 0.15, 0.4))

    def value(column: Stored) -> str:
        if random.random() < null_share:
            return "NULL"
        is_extreme = column.extreme and random.random() < extreme_share
        return quoted(random.choice((column.extreme if is_extreme else column.usual).split("|")))

    definitions = ", ".join(f"{column.name} {column.type}" for column in COLUMNS)
    statements = []
    for name in TABLES:
        statements.append(f"CREATE TABLE {name} (id int NOT NULL, {definitions});")
        rows: list[str] = []
        for _ in range(random.choice(ROW_COUNTS)):
            is_repeat = rows and random.random() < 0.15
            rows.append(random.choice(rows) if is_repeat else ", ".join(map(value, COLUMNS)))
        ids = random.sample(range(1, len(rows) + 1), len(rows))
        if rows:
            values = ",\n".join(f"  ({row_id}, {row})" for row_id, row in zip(ids, rows, strict=True))
            statements.append(f"INSERT INTO {name} VALUES\n{values};")
    return Tables("\n".join(statements), list(Layout)[seed % len(Layout)], random.choice(CLUSTERINGS))
