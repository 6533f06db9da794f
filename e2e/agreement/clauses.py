"""Generates random parts of queries. The parameter `of` is a prefix for column names: empty, or an alias like `a.`."""

from random import Random

from agreement import rows

NARROW = ("link", "revision", "kind", "grade", "score", "price", "seen", "flag", "tag", "added")
# Columns with few values.
GROUPS = ("kind", "grade", "flag", "added")
OPERATORS = ("=", "<>", "<", "<=", ">", ">=")
DIRECTIONS = ("", "", " DESC", " DESC", " NULLS FIRST", " DESC NULLS FIRST")


def columns(random: Random, of: str = "") -> list[str]:
    """Returns a shuffled select list: `id`, some narrow columns, and enough wide ones to be worth a lazy read."""
    names = ["id", *random.sample(NARROW, random.randint(0, 3)), *rows.WIDE]
    random.shuffle(names)
    return [of + name for name in names]


def condition(random: Random, of: str = "", depth: int = 2) -> str:
    if depth == 0 or random.random() < 0.5:
        return _comparison(random, of)
    left, right = (condition(random, of, depth - 1) for _ in range(2))
    return random.choice((f"({left} AND {right})", f"({left} OR {right})", f"NOT ({left} AND {right})"))


def narrow_condition(random: Random, of: str = "") -> str:
    """Returns a condition that few rows match, so that zones and indexes can skip rows."""
    first_id, first_seen = random.randrange(rows.IDS), rows.seen(random)
    return random.choice(
        (
            f"{of}tag = '{rows.tag(random)}'",
            f"{of}tag IN ('{rows.tag(random)}', '{rows.tag(random)}', 'absent')",
            f"{of}id BETWEEN {first_id} AND {first_id + 100}",
            f"{of}seen BETWEEN TIMESTAMP '{first_seen}' AND TIMESTAMP '{first_seen:%Y-%m-%d} 23:59:59'",
            f"({of}grade = {random.choice(rows.GRADES)} AND {of}score > {rows.score(random)})",
            f"{of}score > 99",
            f"{of}score IS NULL",
            f"{of}added = {random.choice(rows.ADDED_VALUES)}",
        )
    )


def maybe_where(random: Random, *of: str) -> str:
    return f" WHERE {condition(random, random.choice(of or ('',)))}" if random.random() < 0.5 else ""


def sort_keys(random: Random, of: str = "") -> list[str]:
    """Returns one or two sort keys. They are not unique, so rows can tie on them."""
    expressions = (f"abs({of}score)", f"{of}grade + {of}added", f"coalesce({of}kind, {of}tag)", f"{of}link % 7")
    return random.sample([*(of + name for name in NARROW), *expressions], random.randint(1, 2))


def order(random: Random, keys: list[str]) -> str:
    return ", ".join(key + random.choice(DIRECTIONS) for key in keys)


def total_order(random: Random) -> str:
    """Returns an ORDER BY list that ends with `id`, so that no two rows of one table tie."""
    return order(random, [*sort_keys(random), "id"])


def limit(random: Random) -> str:
    offset = f" OFFSET {random.randint(1, 40)}" if random.random() < 0.25 else ""
    return f"LIMIT {random.choice((1, 1, 3, 10, 50, 200))}{offset}"


def _comparison(random: Random, of: str) -> str:
    operator, maybe_not = random.choice(OPERATORS), random.choice(("", "NOT "))
    return random.choice(
        (
            f"{of}id % 5 {operator} {random.randint(1, 3)}",
            f"{of}link {operator} {random.randrange(rows.IDS)}",
            f"{of}kind {operator} '{random.choice(rows.KINDS)}'",
            f"{of}kind {maybe_not}LIKE '%p%'",
            f"{of}grade {maybe_not}IN ({', '.join(map(str, random.sample(rows.GRADES, 4)))})",
            f"{of}grade {operator} {of}added",
            f"{of}score {operator} {rows.score(random)}",
            f"{of}score {maybe_not}BETWEEN -20 AND {abs(rows.score(random))}",
            f"{of}score {operator} CAST('NaN' AS DOUBLE)",
            f"{of}price {operator} {rows.price(random)}",
            f"{of}seen {operator} TIMESTAMP '{rows.seen(random)}'",
            f"{maybe_not}{of}flag",
            f"{of}tag <> '{rows.tag(random)}'",
            f"{of}added {operator} {random.choice(rows.ADDED_VALUES)}",
            f"{of}{random.choice(('kind', 'score', 'added', 'note'))} IS {maybe_not}NULL",
            f"{of}body {maybe_not}LIKE '%{random.randrange(100):02}%'",
        )
    )
