"""What a system can reply to a statement."""

from dataclasses import dataclass
from typing import Any

ROWS_SHOWN = 15


@dataclass(frozen=True)
class Answer:
    # Each system's own names for the types of the columns.
    types: list[str]
    rows: list[tuple[Any, ...]]
    # Whether it came through PostgreSQL's protocol, and so has that system's types and text forms.
    is_text: bool = False

    def __str__(self) -> str:
        shown = [", ".join(map(_spelled, row)) for row in self.rows[:ROWS_SHOWN]]
        if len(self.rows) > ROWS_SHOWN:
            shown.append(f"… of {len(self.rows)} rows")
        return f"({', '.join(self.types)}) {'; '.join(shown) or 'no rows'}"


@dataclass(frozen=True)
class Refusal:
    message: str

    def __str__(self) -> str:
        return f"error: {self.message}"


@dataclass(frozen=True)
class Failure:
    """A reply that is always a bug, such as a crash, a 5xx status or an error message that shows internals."""

    message: str

    def __str__(self) -> str:
        return f"failure: {self.message}"


def _spelled(value: Any) -> str:
    if value is None:
        return "NULL"
    text = str(value)
    return text if text and text == text.strip() and text.isprintable() else repr(text)
