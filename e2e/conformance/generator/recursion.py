"""Generates the queries of WITH RECURSIVE. Each terminates, at a step limit or when UNION finds no new row."""

from dataclasses import replace

from conformance.generator.expressions import condition
from conformance.generator.scope import Scope
from conformance.generator.sources import table
from conformance.generator.tree import Tree, optional, tree


def recursive_query(scope: Scope, name: str) -> tuple[list[tuple[str, str]], Tree]:
    """Returns the names and kinds of the columns of a recursive query called `name`, and the query itself."""
    draft = scope.draft
    node, steps = draft.name("c"), draft.name("c")
    columns = [(node, "small"), (steps, "small")]
    union = draft.random.choice(("UNION", "UNION ALL"))
    if draft.chance(0.3):
        step = f"SELECT {node} {draft.random.choice('+-*')} 2, {steps} + 1 FROM {name} WHERE {steps} < 4"
        return columns, tree(f"SELECT 1 AS {node}, 0 AS {steps} {union} {step}")
    roots, edges = table(scope), table(scope)
    chosen = optional(" WHERE ", condition(replace(scope, columns=roots.columns()))) if draft.chance(0.7) else ""
    count, bound = f"{steps} + 1", f" WHERE {steps} < 2"
    if union == "UNION" and draft.chance(0.5):
        count, bound = steps, ""
    start, end = draft.random.sample((f"{edges.alias}.id", f"{edges.alias}.k"), 2)
    step = f"SELECT {end}, {count} FROM {name} JOIN {edges.sql} ON {start} = {node}{bound}"
    return columns, tree(f"SELECT id AS {node}, 0 AS {steps} FROM {roots.sql}", chosen, f" {union} {step}")
