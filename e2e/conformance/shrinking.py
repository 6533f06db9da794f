"""Shortens a failing statement for as long as it still fails in the same way.

After every step, the statement still has exactly one right answer. A step that makes the statement invalid is
discarded, because PostgreSQL rejects the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from conformance.generator.literals import USUAL
from conformance.generator.tree import Tree, tree

MOST_ATTEMPTS = 250


def shrunk(statement: Tree, has_fault: Callable[[str], bool]) -> Tree:
    tried: set[str] = set()
    while True:
        length = len(str(statement))
        candidates = {str(candidate): candidate for candidate in _candidates(statement)}
        for sql in sorted(candidates, key=len):
            if len(sql) >= length or len(tried) >= MOST_ATTEMPTS:
                return statement
            if sql not in tried:
                tried.add(sql)
                if has_fault(sql):
                    statement = candidates[sql]
                    break
        else:
            return statement


def _candidates(statement: Tree) -> Iterator[Tree]:
    everything = list(statement.descendants())
    for old in everything:
        if old.kind == "query":
            yield old
        if old.is_optional:
            left_out = [other for other in everything if other is old or (old.alias and other.alias == old.alias)]
            yield _replaced(statement, left_out, tree())
        if old.kind in USUAL:
            yield tree("SELECT ", old, kind="query")
            for constant in USUAL[old.kind][:2]:
                yield _replaced(statement, [old], tree(constant, kind=old.kind))
        for inner in old.descendants():
            if old.kind and inner.kind == old.kind:
                yield _replaced(statement, [old], inner)


def _replaced(root: Tree, old: list[Tree], new: Tree) -> Tree:
    # Each subtree is copied only once.
    # A subtree that occurs in two places thus stays shared, and later steps change both.
    copies = dict.fromkeys(old, new)

    def copy(node: Tree) -> Tree:
        if node not in copies:
            parts = tuple([part if isinstance(part, str) else copy(part) for part in node.parts])
            copies[node] = node if parts == node.parts else replace(node, parts=parts)
        return copies[node]

    return copy(root)
