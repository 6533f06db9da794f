"""A statement as a tree of text, which tells the shrinker what it may change."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class Tree:
    parts: tuple["Part", ...]
    # The shrinker may replace this tree with another of the same kind. It never does so if `kind` is empty.
    kind: str = ""
    is_optional: bool = False
    # The result column that this tree refers to. The shrinker removes all optional trees with the same alias together.
    alias: str = ""

    def __str__(self) -> str:
        return "".join([part if isinstance(part, str) else str(part) for part in self.parts])

    def descendants(self) -> Iterator["Tree"]:
        for part in self.parts:
            if isinstance(part, Tree):
                yield part
                yield from part.descendants()


Part = Tree | str


def tree(*parts: Part, kind: str = "") -> Tree:
    return Tree(parts, kind)


def optional(*parts: Part, alias: str = "") -> Tree:
    return Tree(parts, is_optional=True, alias=alias)
