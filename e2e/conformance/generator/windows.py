"""Generates calls of window functions. A function that depends on the order of tied rows gets an order without ties."""

from conformance.generator.aggregates import AGGREGATES, argument, row_filter
from conformance.generator.expressions import expression
from conformance.generator.scope import Scope
from conformance.generator.tree import Part, Tree, optional, tree

# Maps a result's kind to window functions, each as a name and the form of its arguments.
RANKS = {"big": [("rank", ""), ("dense_rank", "")], "inexact": [("percent_rank", ""), ("cume_dist", "")]}
NUMBERINGS = {"big": [("row_number", "")], "small": [("ntile", "{1;2;3;5}")]}
NEIGHBOURS = [
    ("lag", "{K}"),
    ("lead", "{K}"),
    ("lag", "{K}, {0;2;-1}"),
    ("lead", "{K}, {1;2}, {K}"),
    ("first_value", "{K}"),
    ("last_value", "{K}"),
    ("nth_value", "{K}, {1;2;3}"),
]
ROW_OFFSETS = ("0", "1", "1", "2", "5")
TIME_OFFSETS = ("interval '1 day'", "interval '1 hour'", "interval '1 month'")
RANGE_OFFSETS = {
    **dict.fromkeys(("small", "int", "big"), ROW_OFFSETS),
    **dict.fromkeys(("num", "float"), ("0.5", "1", "2.5")),
    **dict.fromkeys(("ts", "local", "date"), TIME_OFFSETS),
}
FRAMES = (
    "UNBOUNDED PRECEDING",
    "CURRENT ROW",
    "{} PRECEDING",
    "BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING",
    "BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING",
    "BETWEEN {} PRECEDING AND {} FOLLOWING",
    "BETWEEN {} PRECEDING AND CURRENT ROW",
    "BETWEEN CURRENT ROW AND {} FOLLOWING",
    "BETWEEN {} PRECEDING AND {} PRECEDING",
    "BETWEEN {} FOLLOWING AND {} FOLLOWING",
    "BETWEEN UNBOUNDED PRECEDING AND {} PRECEDING",
    "BETWEEN {} FOLLOWING AND UNBOUNDED FOLLOWING",
)
EXCLUSIONS = ("CURRENT ROW", "GROUP", "TIES", "NO OTHERS")


class Windows:
    """The windows of one SELECT over `rows`."""

    def __init__(self, rows: Scope) -> None:
        self._rows = rows
        self._draft = rows.draft
        self._definitions: list[Tree] = []

    def call(self, kind: str) -> Tree | None:
        random = self._draft.random
        is_total = self._rows.identity is not None and self._draft.chance(0.55)
        aggregates = AGGREGATES.get(kind, [])
        candidates = aggregates + RANKS.get(kind, []) * 2
        if is_total and kind != "inexact":
            candidates += NEIGHBOURS + NUMBERINGS.get(kind, []) * 3
        if not candidates:
            return None
        name, form = random.choice(candidates)
        # Grouped rows get no FILTER, because its condition could contain an aggregate, which SQL forbids there.
        only_some = row_filter(self._rows) if (name, form) in aggregates and not self._rows.aggregate else ""
        return tree(f"{name}(", argument(self._rows, form, kind), ")", only_some, self._over(is_total), kind=kind)

    def clause(self) -> Part:
        """The WINDOW clause for the calls so far."""
        if not self._definitions:
            return ""
        first, *others = self._definitions
        return optional(" WINDOW ", first, *[optional(", ", other) for other in others])

    def _over(self, is_total: bool) -> Tree:
        draft = self._draft
        window: Part = ""
        if draft.chance(0.6):
            key = expression(self._rows, draft.random.choice(("small", "bool", self._rows.kind())), 0)
            window = optional("PARTITION BY ", key)
        order, frame = self._order_and_frame(is_total)
        if draft.chance(0.2):
            window = self._named(window)
        window = tree(window, order)
        if draft.chance(0.15):
            window = self._named(window)
        if draft.chance(0.1):
            return tree(" OVER ", self._named(tree(window, frame)))
        return tree(" OVER (", window, frame, ")")

    def _named(self, window: Part) -> str:
        name = self._draft.name("w")
        self._definitions.append(tree(f"{name} AS (", window, ")"))
        return name

    def _order_and_frame(self, is_total: bool) -> tuple[Part, Part]:
        draft = self._draft
        if not is_total and draft.chance(0.2):
            return "", ""
        kind = self._rows.kind()
        last_keys = [f", {key}{draft.direction()}" for key in self._rows.identity or ()] if is_total else []
        order = tree(" ORDER BY ", expression(self._rows, kind, 0), draft.direction(), *last_keys)
        if draft.chance(0.35):
            return order, ""
        if is_total:
            mode = draft.random.choice(("ROWS", "ROWS", "GROUPS"))
        else:
            mode = "RANGE" if kind in RANGE_OFFSETS and draft.chance(0.65) else "GROUPS"
        offsets = draft.random.choices(RANGE_OFFSETS[kind] if mode == "RANGE" else ROW_OFFSETS, k=2)
        exclusion = optional(f" EXCLUDE {draft.random.choice(EXCLUSIONS)}") if draft.chance(0.3) else ""
        return order, optional(f" {mode} {draft.random.choice(FRAMES).format(*offsets)}", exclusion)
