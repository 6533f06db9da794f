"""Calls of aggregates."""

from conformance.generator.expressions import expression, filled
from conformance.generator.scope import Scope
from conformance.generator.tree import Part, Tree, optional, tree

_EXTREMES = [("min", "{K}"), ("max", "{K}")]
# Maps a result's kind to aggregates, each as a name and the form of its argument. None depends on the order of rows.
AGGREGATES = {
    **dict.fromkeys(("small", "real", "text", "ts", "local", "date"), _EXTREMES),
    "int": [*_EXTREMES * 3, ("bit_and", "{int}"), ("bit_or", "{int}")],
    "big": [*_EXTREMES, *[("count", "*"), ("count", "{T}"), ("sum", "{small}"), ("sum", "{int}")] * 2],
    "num": [
        *_EXTREMES,
        ("sum", "{num}"),
        ("sum", "{num}"),
        ("sum", "{big}"),
        ("avg", "{stored num}"),
        ("avg", "{int}"),
    ],
    "float": _EXTREMES,
    "bool": [("bool_and", "{bool}"), ("bool_or", "{bool}"), ("every", "{bool}")],
    "interval": [(name, "{ts} - {ts}") for name in ("min", "max", "sum")],
    "inexact": [
        # The arguments are shifted or made absolute so that no finite term is negative. Terms that cancel out could
        # leave only a rounding error.
        *[(name, "{stored float} + 4") for name in ("sum", "avg")] * 2,
        *[(name, "abs({stored real})") for name in ("sum", "avg")],
        *[(name, "{small}") for name in ("stddev", "stddev_pop", "variance", "var_pop")],
    ],
}
ORDERED_SETS = {
    "int": "mode() WITHIN GROUP (ORDER BY {int})",
    "small": "percentile_disc({0;0.5;0.9;1}) WITHIN GROUP (ORDER BY {small}{; DESC NULLS LAST})",
    "inexact": "percentile_cont({0;0.25;0.5;1}) WITHIN GROUP (ORDER BY {small}{; DESC NULLS LAST})",
}


def aggregate(rows: Scope, kind: str) -> Tree | None:
    """Returns an aggregate call over `rows` with a result of this kind, or `None` if the kind has no aggregate.

    The argument never uses an outer query's columns alone. SQL would treat such a call as the outer query's aggregate.
    """
    draft, own = rows.draft, rows.without_outer()
    if kind == "text" and draft.chance(0.6):
        return _concatenation(own)
    if kind in ORDERED_SETS and draft.chance(0.08):
        return filled(own, ORDERED_SETS[kind], kind, 0)
    if kind not in AGGREGATES:
        return None
    name, form = draft.random.choice(AGGREGATES[kind])
    if form == "{K}" and rows.outer and draft.chance(0.4) and (column := own.column(kind)):
        both = tree(f"{name}(coalesce({column.sql}, ", expression(rows, kind, 1), "))")
        return tree(both, row_filter(rows), kind=kind)
    distinct: Part = optional("DISTINCT ") if form != "*" and draft.chance(0.2) else ""
    order: Part = ""
    if form != "*" and not distinct and draft.chance(0.08):
        order = optional(f" ORDER BY {draft.random.choice(own.columns).sql}{draft.direction()}")
    return tree(f"{name}(", distinct, argument(own, form, kind), order, ")", row_filter(own), kind=kind)


def argument(rows: Scope, form: str, kind: str) -> Tree:
    return Tree(filled(rows, form, kind, rows.draft.random.choice((0, 0, 1))).parts)


def row_filter(rows: Scope) -> Part:
    return optional(" FILTER (WHERE ", expression(rows, "bool", 1), ")") if rows.draft.chance(0.2) else ""


def _concatenation(rows: Scope) -> Tree:
    """Returns an aggregate that joins values into text. Its ORDER BY ends with the value, so ties change nothing."""
    draft = rows.draft
    kind = draft.random.choice(("text", "text", "small"))
    value = tree("CAST(", expression(rows, kind, draft.random.choice((0, 1))), " AS text)")
    if draft.chance(0.3):
        start = tree("DISTINCT ", value)
        order = tree(" ORDER BY ", value, draft.direction())
    else:
        start = value
        first_key = optional(draft.random.choice(rows.columns).sql, draft.direction(), ", ")
        order = tree(" ORDER BY ", first_key, value, draft.direction())
    if draft.chance(0.6):
        return tree("string_agg(", start, ", ','", order, ")", row_filter(rows), kind="text")
    return tree("array_to_string(array_agg(", start, order, ")", row_filter(rows), ", ',', '?')", kind="text")
