"""Whole statements."""

from random import Random

from conformance.generator.expressions import condition, expression, filled
from conformance.generator.queries import query, subquery
from conformance.generator.scope import KEY_KINDS, Draft, Scope
from conformance.generator.sources import TABLE_COLUMNS, Source
from conformance.generator.tables import TABLES
from conformance.generator.tree import Tree, optional, tree

CHANGE_SHARE = 0.04
RESULT_KINDS = (*KEY_KINDS, "big", "big", "num", "text", "bool", "bool", "ts", "interval", "inexact")
# Maps each column to the form of the value that an UPDATE assigns to it. Some values need converting to its type.
ASSIGNMENTS = {
    "k": "{small}",
    "h": "{int}",
    "n": "{N}",
    "m": "{big}",
    "d": "{num}",
    "f": "{N}",
    "s": "{text}",
    "ok": "{bool}",
    "ts": "{ad ts}",
    "dt": "{ad date}",
    "doc": "{json}",
}


def statement(seed: int, index: int) -> Tree:
    random = Random(f"statement {seed} {index}")
    draft = Draft(random, subquery, random.choice((0, 0, 1, 1, 1, 2, 2, 3)), random.choice((0, 0, 1, 1, 2)))
    if draft.chance(CHANGE_SHARE):
        return _change(draft)
    kinds = random.choices(RESULT_KINDS, k=random.randint(1, 3))
    if draft.chance(0.03):
        return tree("SELECT ", expression(Scope(draft), kinds[0], 2), kind="query")
    return query(Scope(draft), [(draft.name("c"), kind) for kind in kinds])


def _change(draft: Draft) -> Tree:
    name = draft.random.choice(TABLES)
    rows = Scope(draft, Source(name, name, TABLE_COLUMNS, is_table=True).columns(bare=draft.chance(0.7)))
    where = optional(" WHERE ", condition(rows))
    if draft.chance(0.5):
        return tree(f"DELETE FROM {name}", where)
    assignments = [
        optional(f", {column} = ", filled(rows, ASSIGNMENTS[column], "", 1))
        for column in draft.random.sample(list(ASSIGNMENTS), draft.random.randint(0, 2))
    ]
    return tree(f"UPDATE {name} SET id = -id", *assignments, where)
