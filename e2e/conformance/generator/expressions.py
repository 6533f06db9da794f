"""Generates expressions by filling in the templates ("forms") of forms.py."""

import re
from functools import cache

from conformance.generator.forms import CHOICES, FORMS, SUBQUERY_CONDITIONS
from conformance.generator.literals import TYPES, literal
from conformance.generator.scope import NUMBER_KINDS, Scope
from conformance.generator.tree import Part, Tree, tree
from conformance.generator.words import WORDS

NOT_IN_SUBQUERIES = ("interval", "inexact")


def expression(scope: Scope, kind: str, depth: int) -> Tree:
    draft = scope.draft
    if scope.window and draft.chance(0.3 if depth else 0.6) and (call := scope.window(kind)):
        return call
    if scope.aggregate and draft.chance(0.3 if depth else 0.7) and (call := scope.aggregate(kind)):
        return call
    if draft.queries_left > 0 and kind not in NOT_IN_SUBQUERIES:
        if kind == "bool" and draft.chance(0.4 if depth else 0.2):
            return filled(scope, draft.random.choice(SUBQUERY_CONDITIONS), kind, max(depth - 1, 0))
        if draft.chance(0.06):
            return filled(scope, "({row K})", kind, 0)
    if depth <= 0 or (kind != "bool" and draft.chance(0.2)):
        return _leaf(scope, kind)
    forms = CHOICES if kind != "inexact" and draft.chance(0.05 if kind == "bool" else 0.18) else FORMS[kind]
    return filled(scope, draft.random.choice(forms), kind, depth - 1)


def condition(scope: Scope) -> Tree:
    return expression(scope, "bool", scope.draft.random.choice((1, 1, 1, 2, 2, 3)))


def filled(scope: Scope, form: str, kind: str, depth: int) -> Tree:
    random = scope.draft.random
    variables = {"K": kind}

    def resolved(name: str) -> str:
        if name.isupper() and name not in variables:
            variables[name] = random.choice(NUMBER_KINDS) if name in "NM" else scope.kind()
        return variables.get(name, name)

    parts: list[Part] = []
    for action, arguments in _parsed(form):
        match action:
            case "choice":
                parts.append(random.choice(arguments))
            case "word":
                parts.append(random.choice(WORDS[arguments[0]]))
            case "literal":
                parts.append(literal(random, resolved(arguments[0])))
            case "stored":
                column = scope.column(arguments[0], only_stored=True)
                parts.append(column.sql if column else literal(random, arguments[0]))
            case "ad":
                parts.append(_not_before_year_one(scope, arguments[0], depth))
            case "rows" | "row" | "exists":
                parts.append(scope.draft.subquery(scope, action, [resolved(name) for name in arguments]))
            case _:
                parts.append(expression(scope, resolved(action), depth))
    return Tree(tuple(parts), kind)


@cache
def _parsed(form: str) -> list[tuple[str, list[str]]]:
    steps = []
    for position, piece in enumerate(re.split(r"[{}]", form)):
        if position % 2 == 0 or ";" in piece:
            steps.append(("choice", piece.split(";")))
        else:
            action, *arguments = piece.split()
            steps.append((action, arguments))
    return steps


def _leaf(scope: Scope, kind: str) -> Tree:
    if scope.draft.chance(0.85):
        if column := scope.column(kind) or (scope.column("small") if kind == "int" else None):
            return tree(column.sql, kind=kind)
        if kind == "local" and (column := scope.column("ts")):
            return tree(f"{column.sql}::timestamp", kind=kind)
    return tree(literal(scope.draft.random, kind), kind=kind)


def _not_before_year_one(scope: Scope, kind: str, depth: int) -> Part:
    if scope.draft.chance(0.6) and (column := scope.column(kind, only_stored=True)):
        return column.sql
    return tree("greatest(", expression(scope, kind, depth), f", {TYPES[kind]} '0001-01-01')")
