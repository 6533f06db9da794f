"""FROM clauses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from conformance.generator.expressions import condition, expression
from conformance.generator.literals import literal
from conformance.generator.scope import Column, Scope
from conformance.generator.tables import COLUMNS, TABLES
from conformance.generator.tree import Part, Tree, optional, tree

# Writes a query whose columns have these names and kinds.
Query = Callable[[Scope, Sequence[tuple[str, str]]], Tree]
TABLE_COLUMNS = [("id", "small"), *[(column.name, column.kind) for column in COLUMNS]]
JOINS = ("JOIN", "INNER JOIN", "LEFT JOIN", "LEFT OUTER JOIN", "RIGHT JOIN", "FULL JOIN")


@dataclass(frozen=True)
class Source:
    sql: Part
    alias: str
    names_and_kinds: Sequence[tuple[str, str]]
    is_table: bool = False

    def columns(self, bare: bool = False) -> list[Column]:
        return [
            Column(kind, name if bare else f"{self.alias}.{name}", f"{self.alias}.{name}", self.is_table)
            for name, kind in self.names_and_kinds
        ]


def from_clause(scope: Scope, query: Query) -> tuple[Tree, Scope]:
    """Returns a FROM clause, and a copy of `scope` with the columns that the clause provides."""
    draft = scope.draft
    sources = [_source(scope, query)]
    parts: list[Part] = [" FROM ", sources[0].sql]
    columns = sources[0].columns()
    while draft.joins_left > 0 and len(sources) < 3 and draft.chance(0.5):
        draft.joins_left -= 1
        left = replace(scope, columns=columns)
        if len(sources) == 1 and sources[0].is_table and draft.chance(0.25):
            join, right, merged = _join_by_name(scope)
            parts.append(optional(join))
            sources.append(right)
            columns = [*columns, *right.columns(), *merged * 4]
            # Join no further table, because it would make the names of the `merged` columns ambiguous.
            break
        join, right = _lateral_join(left, query) if draft.queries_left > 0 and draft.chance(0.4) else _join(left, query)
        parts.append(optional(join))
        sources.append(right)
        columns = [*columns, *right.columns()]
        # Stop after a comma join, because a further join's ON could not refer to the tables before the comma.
        if join.parts[0] in (", ", ", LATERAL "):
            break
    if len(sources) == 1 and draft.chance(0.6):
        columns = sources[0].columns(bare=True)
    identity = [f"{source.alias}.id" for source in sources] if all(source.is_table for source in sources) else None
    return tree(*parts), replace(scope, columns=columns, identity=identity)


def link(scope: Scope, left: Sequence[Column], right: Sequence[Column], operator: str = "") -> Tree:
    """Returns a condition that compares a column of `left` with one of `right`.

    Sometimes a side combines two of its columns, as in `coalesce(a.x, b.y)`.
    """
    random = scope.draft.random
    kinds = sorted({column.kind for column in left} & {column.kind for column in right})
    if not kinds:
        return tree("true", kind="bool")
    kind = "small" if "small" in kinds and scope.draft.chance(0.75) else random.choice(kinds)

    def key(side: Sequence[Column]) -> str:
        one, other = random.choices([column.sql for column in side if column.kind == kind], k=2)
        if kind != "small" or scope.draft.chance(0.85):
            return one
        return random.choice((f"({one} - {other})", f"coalesce({one}, {other})", f"least({one}, {other})"))

    first, second = key(left), key(right)
    operator = operator or random.choice((*"======<>", "<>", ">=", "IS NOT DISTINCT FROM"))
    return tree(f"({first} {operator} {second})", kind="bool")


def outputs(scope: Scope) -> list[tuple[str, str]]:
    """Names and kinds for the columns of a query in FROM or WITH."""
    return [(scope.draft.name("c"), kind) for kind in ("small", *scope.draft.kinds(3))]


def table(scope: Scope) -> Source:
    alias = scope.draft.name("t")
    return Source(f"{scope.draft.random.choice(TABLES)} {alias}", alias, TABLE_COLUMNS, is_table=True)


def _source(scope: Scope, query: Query) -> Source:
    draft = scope.draft
    if scope.named_queries and draft.chance(0.7):
        name, alias = draft.random.choice(list(scope.named_queries)), draft.name("t")
        return Source(f"{name} {alias}", alias, scope.named_queries[name])
    if draft.queries_left > 0 and draft.chance(0.2):
        return _derived(scope, query)
    if draft.chance(0.04):
        alias, columns = draft.name("t"), outputs(scope)
        rows = [
            ", ".join(literal(draft.random, kind) for _, kind in columns) for _ in range(draft.random.randint(1, 4))
        ]
        names = ", ".join(name for name, _ in columns)
        return Source(f"(VALUES ({'), ('.join(rows)})) {alias}({names})", alias, columns)
    return table(scope)


def _derived(scope: Scope, query: Query) -> Source:
    scope.draft.queries_left -= 1
    alias, columns = scope.draft.name("t"), outputs(scope)
    return Source(tree("(", query(scope, columns), f") {alias}"), alias, columns)


def _join(left: Scope, query: Query) -> tuple[Tree, Source]:
    draft = left.draft
    right = _source(replace(left, columns=()), query)
    if draft.chance(0.12):
        return tree(draft.random.choice((", ", " CROSS JOIN ")), right.sql), right
    join = draft.random.choice(JOINS)
    both = replace(left, columns=[*left.columns, *right.columns()])
    # PostgreSQL needs an equality for a full join.
    on = link(left, left.columns, right.columns(), "=" if join == "FULL JOIN" else "")
    if draft.chance(0.4):
        connective = " AND " if join == "FULL JOIN" or draft.chance(0.75) else " OR "
        on = tree(on, optional(connective, condition(both)))
    return tree(f" {join} ", right.sql, " ON ", on), right


def _lateral_join(left: Scope, query: Query) -> tuple[Tree, Source]:
    draft = left.draft
    right = _derived(left.inner(), query)
    if draft.chance(0.4):
        return tree(draft.random.choice((", LATERAL ", " CROSS JOIN LATERAL ")), right.sql), right
    both = replace(left, columns=[*left.columns, *right.columns()])
    on: Part = "true" if draft.chance(0.6) else expression(both, "bool", 1)
    return tree(draft.random.choice((" JOIN", " LEFT JOIN", " LEFT JOIN")), " LATERAL ", right.sql, " ON ", on), right


def _join_by_name(scope: Scope) -> tuple[Tree, Source, list[Column]]:
    """Returns a USING or NATURAL join, its right side, and the columns that it merges."""
    draft = scope.draft
    join, right = draft.random.choice(JOINS), table(scope)
    shared = draft.random.sample(
        [*TABLE_COLUMNS[:3], draft.random.choice(TABLE_COLUMNS[3:])], draft.random.randint(1, 2)
    )
    names = ", ".join(name for name, _ in shared)
    merged = [Column(kind, name, None) for name, kind in shared]
    if draft.chance(0.7):
        return tree(f" {join} {right.sql} USING ({names})"), right, merged
    own, alias = draft.name("c"), draft.name("t")
    right = Source(f"(SELECT {names}, id AS {own} FROM {right.sql}) {alias}", alias, [*shared, (own, "small")])
    return tree(f" NATURAL {join} {right.sql}"), right, merged
