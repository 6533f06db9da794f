"""A query that several engines run, with constants that may change from run to run.

In its text, a table is written as `{name}` and a constant as `$name`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from string import Formatter, Template
from typing import TypeVar

from bench import dialects

T = TypeVar("T")

# How many sets of constants a query needs: one for the warm-up, and one for each timed run.
DRAWS = 32


@dataclass(frozen=True)
class Draw:
    """Chooses the constants of one run. Every engine gets the same draws."""

    # From 0 to below `DRAWS`.
    number: int
    scale: float

    def pick(self, values: Sequence[T]) -> T:
        return values[self.number % len(values)]


@dataclass(frozen=True)
class Query(ABC):
    name: str
    constants: Callable[[Draw], Mapping[str, object]] | None = field(default=None, kw_only=True)

    @property
    def varies(self) -> bool:
        return self.constants is not None

    @property
    def tables(self) -> list[str]:
        text = self.sql(dialects.EDDYLINE, Draw(0, 1))
        return [name for _, name, _, _ in Formatter().parse(text) if name]

    @abstractmethod
    def sql(self, engine: str, draw: Draw) -> str: ...

    def _spelled(self, text: str, engine: str, draw: Draw) -> str:
        constants = self.constants(draw) if self.constants else {}
        literals = {name: _literal(value) for name, value in constants.items()}
        # The safe form leaves the `$` of a regular expression alone.
        return dialects.translate(Template(text).safe_substitute(literals), engine)


@dataclass(frozen=True)
class Statement(Query):
    """Has one right answer, in one order."""

    text: str

    def sql(self, engine: str, draw: Draw) -> str:
        return self._spelled(self.text, engine, draw)


def tables_of(queries: Iterable[Query]) -> list[str]:
    return list(dict.fromkeys(table for query in queries for table in query.tables))


def _literal(value: object) -> str:
    match value:
        case datetime():
            return f"TIMESTAMPTZ '{value:%Y-%m-%d %H:%M:%S}+00'"
        case date():
            return f"DATE '{value}'"
        case str():
            return f"'{value}'"
        case _:
            return str(value)
