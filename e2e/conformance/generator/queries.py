"""Generates queries. Each ORDER BY ends with all result columns, so tied rows are equal and a LIMIT has one answer."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.generator.aggregates import aggregate
from conformance.generator.expressions import NOT_IN_SUBQUERIES, condition, expression
from conformance.generator.groups import all_rows, group_by
from conformance.generator.recursion import recursive_query
from conformance.generator.scope import Draft, Scope
from conformance.generator.sources import from_clause, link, outputs, table
from conformance.generator.tree import Part, Tree, optional, tree
from conformance.generator.windows import Windows

# The names and kinds of a query's columns.
Outputs = Sequence[tuple[str, str]]
SET_OPERATORS = ("UNION", "UNION ALL", "INTERSECT", "INTERSECT ALL", "EXCEPT", "EXCEPT ALL")
LIMITS = (
    " LIMIT {0}",
    " LIMIT {0}",
    " LIMIT {0} OFFSET {1}",
    " OFFSET {1}",
    " LIMIT ALL OFFSET {1}",
    " FETCH FIRST {0} ROWS ONLY",
    " OFFSET {1} ROWS FETCH NEXT {0} ROWS ONLY",
    " FETCH FIRST {0} ROWS WITH TIES",
)
ONE_ROW_LIMITS = (" LIMIT 1", " LIMIT 1", " LIMIT 1 OFFSET 1", " FETCH FIRST ROW ONLY")


def query(scope: Scope, columns: Outputs, limit: str = "") -> Tree:
    """Returns a query with these result columns. If `limit` is given, the query is sorted and ends with that clause."""
    draft = scope.draft
    named: Part = ""
    if draft.queries_left > 0 and draft.chance(0.12):
        named, scope = _with(scope)
    is_sortable = all(kind not in NOT_IN_SUBQUERIES for _, kind in columns)
    is_sorted = bool(limit) or (is_sortable and draft.chance(0.3))
    ending: Part = limit or (optional(_limit(draft)) if is_sorted and draft.chance(0.75) else "")
    if is_sortable and draft.queries_left > 0 and draft.chance(0.15):
        body = _set_operation(scope, columns)
        order = optional(" ORDER BY ", _sort_keys(draft, columns), ending) if is_sorted else ""
        return tree(named, body, order, kind="query")
    return tree(named, _select(scope, columns, is_sortable, ending if is_sorted else None), kind="query")


def subquery(around: Scope, use: str, kinds: Sequence[str]) -> Tree:
    draft, scope = around.draft, around.inner()
    draft.queries_left -= 1
    if draft.chance(0.2):
        scope = scope.without_outer()
    columns = [(draft.name("c"), kind) for kind in kinds or draft.kinds(1)]
    if use == "exists" and draft.chance(0.5):
        source, rows = from_clause(scope, query)
        # Only the number of rows matters, so this limit needs no order.
        limit = optional(draft.random.choice((" LIMIT 1", " LIMIT 0", " OFFSET 1"))) if draft.chance(0.3) else ""
        return tree(f"SELECT {draft.random.choice(('1', '*', 'NULL'))}", source, _where(rows), limit)
    if use != "row":
        return query(scope, columns)
    if draft.chance(0.45):
        return query(scope, columns, draft.random.choice(ONE_ROW_LIMITS))
    if draft.chance(0.2):
        return _lookup(scope, columns)
    return _totals(scope, columns)


def _select(scope: Scope, columns: Outputs, is_sortable: bool, ending: Part | None) -> Tree:
    """Returns one SELECT, which may be DISTINCT only if `is_sortable`.

    `ending` is the text after the ORDER BY, such as a LIMIT. If it is `None`, the SELECT need not be sorted.
    """
    draft = scope.draft
    source, rows = from_clause(scope, query)
    where = _where(rows)
    grouping: Part = ""
    if draft.chance(0.2):
        grouping, rows = group_by(rows)
    elif draft.chance(0.1):
        rows = all_rows(rows)
    windows = Windows(rows)
    items = _items(replace(rows, window=windows.call) if draft.chance(0.2) else rows, columns)
    body = tree(items, source, where, grouping, windows.clause())
    if is_sortable and draft.chance(0.06):
        first = columns[0][0]
        return tree(f"SELECT DISTINCT ON ({first}) ", body, " ORDER BY ", _sort_keys(draft, columns), ending or "")
    is_distinct = is_sortable and draft.chance(0.1)
    order: Part = ""
    if ending is not None:
        unselected: Part = ""
        if rows.columns and not is_distinct and draft.chance(0.4):
            unselected = optional(draft.random.choice(rows.columns).sql, draft.direction(), ", ")
        order = optional(" ORDER BY ", unselected, _sort_keys(draft, columns), ending)
    return tree("SELECT ", optional("DISTINCT ") if is_distinct else "", body, order)


def _items(scope: Scope, columns: Outputs) -> Tree:
    draft = scope.draft
    items: list[Tree] = []
    for name, kind in columns:
        depth = draft.random.choice((0, 0, 1) if scope.outer or scope.aggregate or scope.window else (0, 1, 1, 2, 3))
        value = expression(scope, kind, max(depth, kind in NOT_IN_SUBQUERIES and not scope.aggregate))
        items.append(optional(", ", value, f" AS {name}", alias=name) if items else tree(value, f" AS {name}"))
    return tree(*items)


def _sort_keys(draft: Draft, columns: Outputs) -> Tree:
    first, *others = [name for name, _ in columns]
    keys = [optional(f", {name}{draft.direction()}", alias=name) for name in others]
    return tree("1" if draft.chance(0.2) else first, draft.direction(), *keys)


def _limit(draft: Draft) -> str:
    return draft.random.choice(LIMITS).format(
        draft.random.choice((0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 5, 8)), draft.random.randint(0, 2)
    )


def _where(rows: Scope) -> Part:
    draft = rows.draft
    if rows.outer and draft.chance(0.75):
        further = (
            optional(draft.random.choice((" AND ", " AND ", " OR ")), condition(rows)) if draft.chance(0.35) else ""
        )
        return optional(" WHERE ", link(rows, rows.columns, rows.outer), further)
    return optional(" WHERE ", condition(rows)) if draft.chance(0.45) else ""


def _totals(scope: Scope, columns: Outputs) -> Tree:
    """Returns a SELECT that aggregates all its input into at most one row."""
    source, rows = from_clause(scope, query)
    calls: list[Tree | None] = []

    def noted_aggregate(kind: str) -> Tree | None:
        calls.append(aggregate(rows, kind))
        return calls[-1]

    total = replace(all_rows(rows), aggregate=noted_aggregate)
    items = _items(total, columns)
    having: Part = ""
    if not any(calls):
        having = scope.draft.random.choice((" HAVING count(*) > 0", " HAVING count(*) < 2", " GROUP BY ()"))
    elif scope.draft.chance(0.15):
        having = optional(" HAVING ", condition(total))
    return tree("SELECT ", items, source, _where(rows), having)


def _lookup(scope: Scope, columns: Outputs) -> Tree:
    """Returns a SELECT that filters on `id`, and so has at most one row without needing a LIMIT."""
    source = table(scope)
    items = _items(replace(scope, columns=source.columns()), columns)
    return tree("SELECT ", items, f" FROM {source.sql} WHERE {source.alias}.id = ", expression(scope, "small", 0))


def _set_operation(scope: Scope, columns: Outputs) -> Tree:
    draft = scope.draft
    draft.queries_left -= 1

    def operand() -> Tree:
        if draft.chance(0.3):
            return tree("(", query(scope, columns), ")", kind="operand")
        return tree(_select(scope, columns, is_sortable=False, ending=None), kind="operand")

    first = operand()
    others = [optional(f" {draft.random.choice(SET_OPERATORS)} ", operand()) for _ in range(1 + draft.chance(0.25))]
    return tree(first, *others, kind="operand")


def _with(scope: Scope) -> tuple[Tree, Scope]:
    draft = scope.draft
    is_recursive = draft.chance(0.3)
    definitions = []
    for position in range(1 + draft.chance(0.25)):
        draft.queries_left -= 1
        name = draft.name("q")
        if is_recursive and position == 0:
            columns, body = recursive_query(scope, name)
        else:
            columns = outputs(scope)
            body = query(scope, columns)
        hint = draft.random.choice(("", "", "MATERIALIZED ", "NOT MATERIALIZED "))
        definition = tree(f"{name} AS ", optional(hint), "(", body, ")")
        definitions.append(optional(", ", definition) if position else definition)
        scope = replace(scope, named_queries={**scope.named_queries, name: columns})
    return optional("WITH RECURSIVE " if is_recursive else "WITH ", *definitions, " "), scope
