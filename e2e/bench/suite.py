"""The queries of the Top-N suite. A table is written as `{name}`, which each engine replaces with its own source."""

from dataclasses import dataclass

# By default, Eddyline and ClickHouse read lazily only up to this LIMIT. `OPEN_GATE` lifts that bound in both.
GATE = 10_000
OPEN_GATE = "query_plan_max_limit_for_lazy_materialization = 0"

REVIEW = "helpful_votes, product_title, review_headline, review_body"


@dataclass(frozen=True)
class TopN:
    name: str
    title: str
    # The query without its ORDER BY and LIMIT.
    select: str
    limit: int
    key: str = "helpful_votes"
    descending: bool = True
    # If set, `limit` applies separately to each value of this column.
    group: str | None = None

    @property
    def sort_columns(self) -> list[str]:
        return [self.group, self.key] if self.group else [self.key]

    def sql(self) -> str:
        """Returns the query in the syntax of Eddyline and ClickHouse."""
        by_group = f" BY {self.group}" if self.group else ""
        settings = f" SETTINGS {OPEN_GATE}" if self.limit > GATE else ""
        return f"{self.select} {self._order()} LIMIT {self.limit}{by_group}{settings}"

    def duckdb_sql(self) -> str:
        if self.group is None:
            return f"{self.select} {self._order()} LIMIT {self.limit}"
        rank = f"row_number() OVER (PARTITION BY {self.group} ORDER BY {self.key} {self._direction()})"
        return f"{self.select} QUALIFY {rank} <= {self.limit} {self._order()}"

    def candidates_sql(self) -> str:
        """Returns a DuckDB query for the rows whose key sorts no later than the query's `?` parameter."""
        return f"SELECT * FROM ({self.select}) WHERE {self.key} {'>=' if self.descending else '<='} ?"

    def _order(self) -> str:
        return f"ORDER BY {', '.join(self.sort_columns)} {self._direction()}"

    def _direction(self) -> str:
        return "DESC" if self.descending else "ASC"


def top_reviews(limit: int) -> TopN:
    return TopN(f"reviews_{limit}", f"reviews, top {limit:,}", f"SELECT {REVIEW} FROM {{reviews}}", limit)


def _first_hits(limit: int) -> TopN:
    return TopN(f"hits_{limit}", f"hits, SELECT *, top {limit:,}", "SELECT * FROM {hits}", limit, "event_time", False)


QUERIES = [
    *(top_reviews(limit) for limit in (3, 100, 10_000, 100_000)),
    TopN(
        "filtered",
        "reviews, filtered, top 3",
        f"SELECT {REVIEW} FROM {{reviews}} WHERE review_date >= DATE '2010-01-01' "
        "AND product_category = 'category_00' AND verified_purchase AND star_rating > 4",
        limit=3,
    ),
    TopN(
        "per_category",
        "reviews, top 3 per category",
        f"SELECT product_category, {REVIEW} FROM {{reviews}}",
        limit=3,
        group="product_category",
    ),
    *(_first_hits(limit) for limit in (10, 1_000, 100_000)),
    TopN(
        "union_all",
        "UNION ALL, top 10",
        f"SELECT * FROM (SELECT {REVIEW} FROM {{reviews}} WHERE review_date < DATE '2003-01-01' "
        f"UNION ALL SELECT {REVIEW} FROM {{reviews}} WHERE review_date >= DATE '2008-01-01') AS periods",
        limit=10,
    ),
    TopN("primary_key", "primary key, top 10", f"SELECT {REVIEW} FROM {{latest_reviews}}", limit=10),
    TopN(
        "join",
        "JOIN, top 10",
        f"SELECT {REVIEW}, product_name, brand, description "
        "FROM {reviews} AS r JOIN {products} AS p ON r.product_id = p.product_id",
        limit=10,
    ),
]
