"""Generates random queries, with one function for each shape. No query's answer depends on how ties are broken."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from agreement import clauses, rows
from agreement.tables import KEYED_TABLES, TABLES


@dataclass(frozen=True)
class Query:
    sql: str
    # An equivalent query for DuckDB, if DuckDB lacks the syntax that `sql` uses.
    reference_sql: str | None = None
    # The check of row order compares only this many leading columns. `None` compares all, and 0 ignores the order.
    ordered_columns: int | None = None


def filtered(random: Random) -> Query:
    where = f"{clauses.narrow_condition(random)} AND {clauses.condition(random)}"
    return Query(f"{_select(random)} WHERE {where}", ordered_columns=0)


def aggregated(random: Random) -> Query:
    group, table = random.choice(clauses.GROUPS), random.choice(TABLES)
    figures = "count(*), count(added), sum(id), min(seen), max(price), max(title)"
    where = clauses.condition(random)
    return Query(f"SELECT {group}, {figures} FROM {table} WHERE {where} GROUP BY {group}", ordered_columns=0)


def prewhere(random: Random) -> Query:
    select, first, second = _select(random), clauses.condition(random), clauses.condition(random)
    rest = f"ORDER BY {clauses.total_order(random)} {clauses.limit(random)}"
    return Query(f"{select} PREWHERE {first} WHERE {second} {rest}", f"{select} WHERE {first} AND {second} {rest}")


def top_n(random: Random) -> Query:
    return Query(f"{_source(random)} ORDER BY {clauses.total_order(random)} {clauses.limit(random)}")


def deep_offset(random: Random) -> Query:
    page = f"LIMIT {random.randint(1, 30)} OFFSET {random.randint(300, 3_000)}"
    return Query(f"{_source(random)} ORDER BY {clauses.total_order(random)} {page}")


def union_all(random: Random, has_branch_column: bool) -> Query:
    """Returns a Top-N query over a UNION ALL.

    Ids repeat across tables, so ordering by `id` could leave ties. With `has_branch_column`, a `branch` column breaks
    them. Without it, each branch selects different ids.
    """
    keys = random.sample(clauses.NARROW, random.randint(0, 2))
    columns = ", ".join(dict.fromkeys([*clauses.columns(random), *keys]))
    # Half of the time, all branches read the same table, so that their rows tie on every key except `branch`.
    tables = random.choices(random.choice((TABLES, [random.choice(TABLES)])), k=random.randint(2, 3))
    branches = [
        f"SELECT {columns}, {number} AS branch FROM {table}{clauses.maybe_where(random)}"
        if has_branch_column
        else f"SELECT {columns} FROM {table} WHERE id % {len(tables)} = {number}"
        for number, table in enumerate(tables)
    ]
    order = clauses.order(random, [*keys, "id", "branch"] if has_branch_column else [*keys, "id"])
    union = " UNION ALL ".join(branches)
    source = random.choice((union, f"SELECT * FROM ({union}) AS branches"))
    return Query(f"{source} ORDER BY {order} {clauses.limit(random)}")


def join(random: Random, kind: str) -> Query:
    left, right = random.choices(TABLES, k=2)
    source = f"{left} a {kind} JOIN {right} b ON {_join_condition(random, 'a.', 'b.')}"
    return Query(_top_of_join(random, source, ["a.", "b."]))


def three_tables(random: Random) -> Query:
    first, second, third = random.choices(TABLES, k=3)
    kinds = random.choices(("INNER", "INNER", "LEFT", "RIGHT", "FULL"), k=2)
    source = (
        f"{first} a {kinds[0]} JOIN {second} b ON {_join_condition(random, 'a.', 'b.')} "
        f"{kinds[1]} JOIN {third} c ON {_join_condition(random, random.choice(('a.', 'b.')), 'c.')}"
    )
    aliases = ["a.", "b.", "c."]
    if random.random() < 0.7:
        return Query(_top_of_join(random, source, aliases))
    where = clauses.narrow_condition(random, random.choice(aliases))
    return Query(f"SELECT {_joined_columns(random, aliases)} FROM {source} WHERE {where}", ordered_columns=0)


def limit_by(random: Random) -> Query:
    source, order, groups = _source(random), clauses.total_order(random), _groups(random)
    count, skip = random.randint(1, 4), random.choice((0, 0, 2))
    offset = f" OFFSET {skip}" if skip else ""
    limit = random.choice(("", f" {clauses.limit(random)}"))
    ranks = f"row_number() OVER (PARTITION BY {groups} ORDER BY {order}) BETWEEN {skip + 1} AND {skip + count}"
    return Query(
        f"{source} ORDER BY {order} LIMIT {count}{offset} BY {groups}{limit}",
        f"{source} QUALIFY {ranks} ORDER BY {order}{limit}",
    )


def row_number(random: Random) -> Query:
    window = f"row_number() OVER (PARTITION BY {_groups(random)} ORDER BY {clauses.total_order(random)}) AS place"
    columns, table = ", ".join(clauses.columns(random)), random.choice(TABLES)
    ranked = f"SELECT {columns}, {window} FROM {table}{clauses.maybe_where(random)}"
    bound = random.choice(("<= 1", "<= 3", "< 5", "= 2"))
    return Query(f"SELECT * FROM ({ranked}) AS ranked WHERE place {bound}", ordered_columns=0)


def distinct_on(random: Random) -> Query:
    groups = random.sample(clauses.GROUPS, random.randint(1, 2))
    keys = [key for key in clauses.sort_keys(random) if key not in groups]
    select = f"SELECT DISTINCT ON ({', '.join(groups)}) {', '.join(clauses.columns(random))}"
    order = clauses.order(random, [*groups, *keys, "id"])
    return Query(f"{select} FROM {random.choice(TABLES)}{clauses.maybe_where(random)} ORDER BY {order}")


def with_ties(random: Random) -> Query:
    # The last sort key has many distinct values, so that only dozens of rows tie.
    keys = [*random.sample(clauses.GROUPS, random.randint(0, 1)), random.choice(("score", "price", "seen"))]
    columns = ", ".join(dict.fromkeys([*keys, *clauses.columns(random)]))
    source = f"SELECT {columns} FROM {random.choice(TABLES)}{clauses.maybe_where(random)}"
    order, count = clauses.order(random, keys), random.choice((1, 5, 40, 100))
    limit = random.choice((f"LIMIT {count} WITH TIES", f"FETCH FIRST {count} ROWS WITH TIES"))
    return Query(
        f"{source} ORDER BY {order} {limit}",
        f"{source} QUALIFY rank() OVER (ORDER BY {order}) <= {count} ORDER BY {order}",
        ordered_columns=len(keys),
    )


def lazy_final(random: Random) -> Query:
    where = random.choice((clauses.narrow_condition, clauses.condition))(random)
    select = f"SELECT {', '.join(clauses.columns(random))} FROM {random.choice(KEYED_TABLES)}"
    rest = f"WHERE {where} ORDER BY {clauses.total_order(random)} {clauses.limit(random)}"
    # A lazy FINAL applies only if it rules out this share of the rows. On such small tables it seldom reaches the
    # default of 0.5, so most queries use 0.
    ratio = random.choice((0, 0, 0, 0.5))
    settings = f"query_plan_optimize_lazy_final = 1, min_filtered_ratio_for_lazy_final = {ratio}"
    return Query(f"{select} FINAL {rest} SETTINGS {settings}", f"{select} {rest}")


def _select(random: Random) -> str:
    columns = "*" if random.random() < 0.2 else ", ".join(clauses.columns(random))
    return f"SELECT {columns} FROM {random.choice(TABLES)}"


def _source(random: Random) -> str:
    return _select(random) + clauses.maybe_where(random)


def _groups(random: Random) -> str:
    return ", ".join(random.sample(clauses.GROUPS, random.randint(1, 2)))


def _join_condition(random: Random, left: str, right: str) -> str:
    keys = random.choice((f"{left}link = {right}id", f"{left}id = {right}link", f"{left}link = {right}link"))
    return keys + random.choice(("", "", f" AND {left}grade <= {right}grade", f" AND {right}id < {rows.IDS // 2}"))


def _joined_columns(random: Random, aliases: list[str]) -> str:
    columns = (column for alias in aliases for column in clauses.columns(random, alias))
    return ", ".join(f"{column} AS {column.replace('.', '_')}" for column in columns)


def _top_of_join(random: Random, source: str, aliases: list[str]) -> str:
    keys = [key for alias in random.sample(aliases, random.randint(1, 2)) for key in clauses.sort_keys(random, alias)]
    order = clauses.order(random, [*keys, *(f"{alias}id" for alias in aliases)])
    select = f"SELECT {_joined_columns(random, aliases)} FROM {source}"
    return f"{select}{clauses.maybe_where(random, *aliases)} ORDER BY {order} {clauses.limit(random)}"


Shape = Callable[[Random], Query]

EAGER_SHAPES: dict[str, Shape] = {"filter": filtered, "aggregate": aggregated}
LAZY_SHAPES: dict[str, Shape] = {
    "prewhere": prewhere,
    "top n": top_n,
    "deep offset": deep_offset,
    "union all": partial(union_all, has_branch_column=False),
    "union all by branch": partial(union_all, has_branch_column=True),
    "inner join": partial(join, kind="INNER"),
    "left join": partial(join, kind="LEFT"),
    "full join": partial(join, kind="FULL"),
    "three tables": three_tables,
    "limit by": limit_by,
    "row number": row_number,
    "distinct on": distinct_on,
    "with ties": with_ties,
}
