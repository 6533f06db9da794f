"""A statement as a tree of text, which tells the shrinker what it may change."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class Tree:
    parts: tuple["Part", ...]
    # Any tree of the same kind may take this one's place. Without a kind, none may.
    kind: str = ""
    is_optional: bool = False
    # Optional trees that name the same result column are left out together.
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
