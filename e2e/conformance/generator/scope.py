"""What an expression may use at the place where it stands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from conformance.generator.tree import Tree

# The kinds that rows can be sorted and told apart by, the more common ones repeated.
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
    # How a subquery names it, if it can.
    qualified: str | None
    is_stored: bool = False


@dataclass
class Draft:
    """One statement while it is written. The budgets keep it small."""

    random: Random
    # Writes a `rows`, `row` or `exists` subquery. Queries hold expressions and the reverse, so it is passed in.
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
        """Where NULLs go is always written with DESC, because the defaults differ."""
        return self.random.choice(("", "", " ASC", " NULLS FIRST", " DESC NULLS FIRST", " DESC NULLS LAST"))


@dataclass(frozen=True, slots=True)
class Scope:
    draft: Draft
    columns: Sequence[Column] = ()
    outer: Sequence[Column] = ()
    # Expressions that no two rows agree on; None if there are none.
    identity: Sequence[str] | None = None
    # The columns of each visible WITH query, as names and kinds.
    named_queries: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    # These write a call of the kind, where one may stand.
    aggregate: Callable[[str], Tree | None] | None = None
    window: Callable[[str], Tree | None] | None = None

    def inner(self) -> "Scope":
        """The scope of a subquery, before its FROM."""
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
        """A key kind, mostly one that some column has."""
        if self.columns and self.draft.chance(0.5):
            return self.draft.random.choice(self.columns).kind
        return self.draft.random.choice(KEY_KINDS)
