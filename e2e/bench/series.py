"""Figures at two sizes, with bounds on how much they may grow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bench.report import table
from bench.section import Target


@dataclass(frozen=True)
class Growth:
    """One figure at two sizes. At the larger, it may be `factor` times as much, plus `extra`."""

    name: str
    values: Sequence[float]
    spell: Callable[[float], str]
    factor: float = 1
    extra: float = 0

    @property
    def bound(self) -> str:
        if not self.extra:
            return f"{self.factor:g}x"
        return (
            f"{self.spell(self.extra)} more" if self.factor == 1 else f"{self.factor:g}x plus {self.spell(self.extra)}"
        )

    @property
    def met(self) -> bool:
        small, large = self.values
        return large <= small * self.factor + self.extra


@dataclass(frozen=True)
class Series:
    unit: str
    sizes: Sequence[int]
    figures: list[Growth]
    note: str

    def markdown(self) -> str:
        header = ["Figure", *(f"{size:,} {self.unit.removesuffix('s' * (size == 1))}" for size in self.sizes)]
        rows = ([each.name, *map(each.spell, each.values), _ratio(*each.values), each.bound] for each in self.figures)
        return f"{table([*header, 'Growth', 'Bound'], rows, '--:')}\n\n{self.note}"

    def targets(self) -> list[Target]:
        span = f"From {self.sizes[0]:,} to {self.sizes[1]:,} {self.unit}"
        return [
            Target(
                f"{span}, {each.name.lower()}: at most {each.bound}",
                " to ".join(map(each.spell, each.values)),
                each.met,
            )
            for each in self.figures
        ]


def _ratio(small: float, large: float) -> str:
    return f"{large / small:.2f}x" if small else "-"
