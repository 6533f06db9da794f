"""GROUP BY and HAVING."""

from dataclasses import replace
from functools import partial

from conformance.generator.aggregates import aggregate
from conformance.generator.expressions import condition
from conformance.generator.scope import Column, Scope
from conformance.generator.tree import Tree, optional, tree

# Maps a column's kind to a grouping expression on such a column, and the kind of that expression.
COMPUTED_KEYS = {
    "small": ("({} % 2)", "small"),
    "int": ("({} > 1)", "bool"),
    "num": ("round({})", "num"),
    "text": ("lower({})", "text"),
    "ts": ("CAST({} AS date)", "date"),
    "json": ("({} ->> 'a')", "text"),
}
GROUPING_SETS = (
    "ROLLUP ({0})",
    "ROLLUP ({0}, {1})",
    "CUBE ({0}, {1})",
    "{0}, ROLLUP ({1})",
    "GROUPING SETS (({0}), ({1}))",
    "GROUPING SETS (({0}, {1}), ({0}), ())",
    "GROUPING SETS (({0}), ({0}), ())",
)


def all_rows(rows: Scope) -> Scope:
    """The scope of a SELECT that aggregates without GROUP BY."""
    return replace(rows, columns=(), identity=None, aggregate=partial(aggregate, rows))


def group_by(rows: Scope) -> tuple[Tree, Scope]:
    """Returns a GROUP BY clause, sometimes with HAVING, and the scope for expressions on the groups."""
    draft = rows.draft
    keys = [_key(rows), _key(rows)]
    if draft.chance(0.25):
        form = draft.random.choice(GROUPING_SETS)
        keys = keys if "{1}" in form else keys[:1]
        names = [key.sql for key in keys]
        clause = form.format(*names)
        groups = replace(all_rows(rows), columns=[*keys, Column("small", f"grouping({', '.join(names)})", None)])
    else:
        keys = keys[: draft.random.randint(1, 2)]
        names = [key.sql for key in keys]
        clause = ", ".join(names)
        groups = replace(all_rows(rows), columns=keys, identity=names)
    having = optional(" HAVING ", condition(groups)) if draft.chance(0.3) else ""
    return tree(f" GROUP BY {clause}", having), groups


def _key(rows: Scope) -> Column:
    own = rows.without_outer()
    column = own.column(own.kind()) or rows.draft.random.choice(rows.columns)
    if column.kind in COMPUTED_KEYS and rows.draft.chance(0.2):
        form, kind = COMPUTED_KEYS[column.kind]
        return Column(kind, form.format(column.sql), None)
    # `is_stored` promises that the sign of a zero is known. A key loses that, because 0 and -0 fall into one group,
    # which may show either sign.
    return replace(column, is_stored=False)
