"""Whether two answers are the same, apart from the deliberate differences in how values are sent."""

import base64
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from conformance.replies import Answer

Row = tuple[Any, ...]
TOLERANCES = {"float4": 1e-5, "float8": 1e-9, "numeric": 1e-9}
LAST_DECIMAL_PLACE = Decimal("1e-38")
NUMBERS = ("int2", "int4", "int8", "float4", "float8", "numeric")
FOUND_NUMBER = re.compile(r"u?int\d|float|decimal|numeric")
TIMES = ("date", "time", "timestamp", "timestamptz")
ARRAY_PIECE = re.compile(r'[{}]|"(?:[^"\\]|\\.)*"|[^{},]+', re.DOTALL)


@dataclass(frozen=True)
class Reading:
    """Converts a column's values to one hashable form: `expected` reads PostgreSQL's, and `found` reads Eddyline's."""

    expected: Callable[[Any], Any]
    found: Callable[[Any], Any]
    # The relative difference that is allowed between two floats.
    tolerance: float = 0.0


def is_representable(expected: Answer) -> bool:
    """Whether Eddyline's types can hold PostgreSQL's answer: no BC or infinite date, and no NaN or infinite numeric."""
    for position, name in enumerate(expected.types):
        if name in TIMES or name == "numeric":
            for row in expected.rows:
                if row[position] is not None and row[position].endswith(("BC", "nfinity", "NaN")):
                    return False
    return True


def are_same(expected: Answer, found: Answer, ordered: bool) -> bool:
    if len(expected.types) != len(found.types) or len(expected.rows) != len(found.rows):
        return False
    readings = list(map(_reading_of_text if found.is_text else _reading, expected.types, found.types))
    expected_rows = _read(expected.rows, [reading.expected for reading in readings])
    found_rows = _read(found.rows, [reading.found for reading in readings])
    if expected_rows == found_rows:
        return True

    def is_close(left: Row, right: Row) -> bool:
        return all(map(_is_close, left, right, [reading.tolerance for reading in readings]))

    if ordered:
        return all(map(is_close, expected_rows, found_rows))
    surplus = list((Counter(found_rows) - Counter(expected_rows)).elements())
    for missing in (Counter(expected_rows) - Counter(found_rows)).elements():
        partner = next((row for row in surplus if is_close(missing, row)), None)
        if partner is None:
            return False
        surplus.remove(partner)
    return True


def _read(rows: list[Row], readers: list[Callable[[Any], Any]]) -> list[Row]:
    return [
        tuple([None if value is None else read(value) for read, value in zip(readers, row, strict=True)])
        for row in rows
    ]


def _is_close(expected: Any, found: Any, tolerance: float) -> bool:
    if expected == found:
        return True
    if isinstance(expected, float) and isinstance(found, float):
        return math.isclose(expected, found, rel_tol=tolerance)
    if isinstance(expected, Decimal) and isinstance(found, Decimal):
        return abs(expected - found) < LAST_DECIMAL_PLACE
    return False


def _reading_of_text(expected_type: str, found_type: str) -> Reading:
    """Reads both sides as PostgreSQL's."""
    if expected_type.startswith("_") and found_type == "jsonb":
        # A list of lists.
        element = _reading(expected_type[1:], expected_type[1:])
        return Reading(
            lambda text: _each(_array(text), element.expected),
            lambda text: _each(json.loads(text, parse_float=Decimal), element.found),
        )
    reading = _reading(expected_type, f"list<{found_type[1:]}>" if found_type.startswith("_") else found_type)
    return Reading(reading.expected, reading.expected, reading.tolerance)


def _reading(expected_type: str, found_type: str) -> Reading:
    if expected_type.startswith("_") and found_type.startswith("list<"):
        element = _reading(expected_type[1:], found_type.removeprefix("list<").removesuffix(">"))
        return Reading(lambda text: _each(_array(text), element.expected), lambda items: _each(items, element.found))
    if expected_type in NUMBERS and FOUND_NUMBER.match(found_type):
        if expected_type.startswith("float") or (expected_type == "numeric" and found_type.startswith("float")):
            return Reading(_float, _float, TOLERANCES[expected_type])
        return Reading(Decimal, _exact)
    if expected_type in TIMES:
        return Reading(lambda text: _time(text.removesuffix("+00").replace(" ", "T")), _time)
    if expected_type in ("json", "jsonb"):
        return Reading(lambda text: _frozen(json.loads(text, parse_float=Decimal)), _frozen)
    if expected_type == "bool":
        return Reading(lambda text: _frozen(text == "t"), _frozen)
    if expected_type == "bytea":
        return Reading(lambda text: base64.b64encode(bytes.fromhex(text[2:])).decode(), _frozen)
    return Reading(str, _frozen)


def _float(value: Any) -> float | str:
    number = float(value)
    return "NaN" if math.isnan(number) else number


def _exact(value: Any) -> Decimal | str:
    return "NaN" if value == "NaN" else Decimal(value)


def _time(value: Any) -> str:
    text = str(value).removeprefix("+").removesuffix("Z")
    return text.rstrip("0").removesuffix(".") if "." in text else text


def _frozen(value: Any) -> Any:
    """Returns a JSON value in a hashable form. Booleans are tagged, because Python takes `True` to equal 1."""
    if isinstance(value, bool):
        return ("bool", value)
    if isinstance(value, list):
        return ("array", *map(_frozen, value))
    if isinstance(value, dict):
        return frozenset((key, _frozen(member)) for key, member in value.items())
    return value


def _array(text: str) -> Any:
    """Parses PostgreSQL's text form of an array."""
    open_lists: list[list[Any]] = [[]]
    for piece in ARRAY_PIECE.findall(text[text.index("{") :]):
        if piece == "{":
            open_lists.append([])
        elif piece == "}":
            closed = open_lists.pop()
            open_lists[-1].append(closed)
        elif piece.startswith('"'):
            open_lists[-1].append(re.sub(r"\\(.)", r"\1", piece[1:-1]))
        else:
            open_lists[-1].append(None if piece == "NULL" else piece)
    return open_lists[0][0]


def _each(items: Any, read: Callable[[Any], Any]) -> Any:
    if isinstance(items, list):
        return tuple(_each(item, read) for item in items)
    return None if items is None else read(items)
