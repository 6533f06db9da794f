"""What the comparison needs to know about a statement's text."""

import re

PIECE = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|[()]|[^'"()/-]+|.""", re.DOTALL)
ORDER_BY = re.compile(r"\border\s+by\b", re.IGNORECASE)
CHANGE = re.compile(r"\s*(?:delete\s+from|update)\s+\"?(\w+)", re.IGNORECASE)


def top_level(sql: str) -> str:
    """The statement without its comments and whatever is in quotes or brackets."""
    depth, kept = 0, []
    for piece in PIECE.findall(sql):
        if piece == "(":
            depth += 1
        elif piece == ")":
            depth -= 1
        elif depth == 0 and not piece.startswith(("'", '"', "--", "/*")):
            kept.append(piece)
    return " ".join(kept)


def is_ordered(sql: str) -> bool:
    return bool(ORDER_BY.search(sql) and ORDER_BY.search(top_level(sql)))


def changed_table(sql: str) -> str | None:
    """The target of a DELETE or an UPDATE."""
    match = CHANGE.match(sql)
    return match[1].lower() if match else None
