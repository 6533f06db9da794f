"""What an expression may use at the place where it stands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from conformance.generator.tree import Tree

# The kinds that can be sort keys or grouping keys. Some are repeated so that they are picked more often.
KEY_KINDS = (
    *["small"] * 7,
    *["text", "num"] * 2,
    *["int", "big", "float", "real", "bool", "ts", "local", "date", "json"],
)
NUMBER_KINDS = ("small", "int", "big", "num", "num", "float", "real")


@dataclass(frozen=True, slots=True)
class Column:
    kind: str
    sql: str
    # The qualified name by which a subquery refers to this column, or `None` if a subquery cannot.
    qualified: str | None
    is_stored: bool = False


@dataclass
class Draft:
    """The state of one statement while it is generated. `queries_left` and `joins_left` bound its size."""

    random: Random
    # Generates a `rows`, `row` or `exists` subquery. It is passed in to avoid a circular import between the modules for
    # queries and for expressions.
    subquery: Callable[["Scope", str, Sequence[str]], Tree]
    queries_left: int
    joins_left: int
    names_given: int = 0

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def name(self, prefix: str) -> str:
        self.names_given += 1
        return f"{prefix}{self.names_given}"

    def kinds(self, most: int) -> list[str]:
        return self.random.choices(KEY_KINDS, k=self.random.randint(1, most))

    def direction(self) -> str:
        """Returns a random sort direction. DESC always says where NULLs go, since the two systems' defaults differ."""
        return self.random.choice(("", "", " ASC", " NULLS FIRST", " DESC NULLS FIRST", " DESC NULLS LAST"))


@dataclass(frozen=True, slots=True)
class Scope:
    draft: Draft
    columns: Sequence[Column] = ()
    outer: Sequence[Column] = ()
    # Expressions that together identify a row uniquely, or `None` if nothing does.
    identity: Sequence[str] | None = None
    # The columns of each visible WITH query, as names and kinds.
    named_queries: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    # `aggregate` and `window` generate a call with a result of the given kind.
    # Each is `None` where SQL forbids its call.
    aggregate: Callable[[str], Tree | None] | None = None
    window: Callable[[str], Tree | None] | None = None

    def inner(self) -> "Scope":
        """Returns the scope that a subquery starts with, before its own FROM adds columns."""
        visible = [
            Column(column.kind, column.qualified, column.qualified, column.is_stored)
            for column in self.columns
            if column.qualified
        ]
        return Scope(self.draft, outer=[*self.outer, *visible], named_queries=self.named_queries)

    def without_outer(self) -> "Scope":
        return replace(self, outer=())

    def column(self, kind: str, only_stored: bool = False) -> Column | None:
        groups = (self.outer, self.columns) if self.outer and self.draft.chance(0.25) else (self.columns, self.outer)
        for group in groups:
            if found := [column for column in group if column.kind == kind and (column.is_stored or not only_stored)]:
                return self.draft.random.choice(found)
        return None

    def kind(self) -> str:
        """Returns a random kind that can be a key, favouring the kinds of the columns in scope."""
        if self.columns and self.draft.chance(0.5):
            return self.draft.random.choice(self.columns).kind
        return self.draft.random.choice(KEY_KINDS)
