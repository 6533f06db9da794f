"""Constants of each kind."""

from random import Random

from conformance.generator.tables import COLUMNS, quoted

TYPES = {
    "small": "int",
    "int": "int",
    "big": "bigint",
    "num": "numeric",
    "float": "float8",
    "real": "real",
    "text": "text",
    "bool": "boolean",
    "ts": "timestamptz",
    "local": "timestamp",
    "date": "date",
    "json": "jsonb",
    "interval": "interval",
    "inexact": "float8",
}
INTERVALS = (
    "1 day|1 hour|24 hours|90 minutes|1 month|30 days|1 year 2 months|-1 day|1 day 02:00:00|0.5 seconds|1 week"
    "|1 month -1 day|-36 hours|1.5 days|0 seconds|1 microsecond"
)


def _spelled(kind: str, value: str) -> str:
    if kind == "text":
        return quoted(value)
    if kind == "bool":
        return value
    if kind in ("ts", "local", "date", "interval"):
        return f"{TYPES[kind]} {quoted(value)}"
    if kind in ("small", "int", "num"):
        number = f"{value}.0" if kind == "num" and "." not in value and len(value) < 20 else value
        return f"({number})" if value.startswith("-") else number
    return f"{quoted(value)}::{TYPES[kind]}"


def _constants(kind: str, extreme: bool) -> list[str]:
    stored_kind = {"local": "ts", "inexact": "float"}.get(kind, kind)
    pools = [(extreme and column.extreme) or column.usual for column in COLUMNS if column.kind == stored_kind] or [
        INTERVALS
    ]
    return [_spelled(kind, value) for pool in pools for value in pool.split("|")]


USUAL = {kind: _constants(kind, extreme=False) for kind in TYPES}
EXTREME = {kind: _constants(kind, extreme=True) for kind in TYPES}


def literal(random: Random, kind: str) -> str:
    dice = random.random()
    if dice < 0.05:
        return f"NULL::{TYPES[kind]}"
    return random.choice((EXTREME if dice < 0.12 else USUAL)[kind])
