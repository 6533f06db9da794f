"""The queries of the Top-N suite."""

from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import permutations

from bench import hits, reviews
from bench.dialects import DUCKDB
from bench.query import DRAWS, Draw, Query

# By default, Eddyline and ClickHouse read lazily only up to this LIMIT. `OPEN_GATE` lifts that bound in both.
GATE = 10_000
OPEN_GATE = "query_plan_max_limit_for_lazy_materialization = 0"

REVIEW = "helpful_votes, product_title, review_headline, review_body"
REVIEWS = f"SELECT {REVIEW} FROM {{reviews}}"
CATEGORIZED_REVIEWS = f"SELECT product_category, {REVIEW} FROM {{reviews}}"
LATEST_REVIEWS = f"SELECT {REVIEW} FROM {{latest_reviews}}"
JOINED_REVIEWS = (
    f"SELECT {REVIEW}, product_name, brand, description "
    "FROM {reviews} AS r JOIN {products} AS p ON r.product_id = p.product_id"
)
HITS = "SELECT * FROM {hits}"
IN_PERIOD = "review_date >= $since AND review_date < $until"


@dataclass(frozen=True)
class TopN(Query):
    """Its answer may be any of the rows that tie."""

    title: str
    # All the rows to choose from, with the columns that they are sorted by.
    select: str
    limit: int
    order: str = "helpful_votes DESC"
    # With this, the limit holds for each value of the column.
    group: str | None = None
    # With this, the first run skips so many rows, and each further run asks for the next page.
    first_offset: int | None = None

    @property
    def varies(self) -> bool:
        return super().varies or self.first_offset is not None

    @property
    def sort_columns(self) -> list[str]:
        return [key.split()[0] for key in self._keys()]

    def sql(self, engine: str, draw: Draw) -> str:
        order = f"ORDER BY {', '.join(self._keys())}"
        if self.group and engine == DUCKDB:
            rank = f"row_number() OVER (PARTITION BY {self.group} ORDER BY {self.order})"
            return self._spelled(f"{self.select} QUALIFY {rank} <= {self.limit} {order}", engine, draw)
        text = f"{self.select} {order} LIMIT {self.limit}"
        if self.first_offset is not None:
            text += f" OFFSET {self.first_offset + draw.number * self.limit}"
        if self.group:
            text += f" BY {self.group}"
        if self.limit > GATE and engine != DUCKDB:
            text += f" SETTINGS {OPEN_GATE}"
        return self._spelled(text, engine, draw)

    def candidates_sql(self, draw: Draw) -> str:
        """For DuckDB: the rows within bounds. The parameters are the least and greatest value of each sort column."""
        bounds = " AND ".join(f"{column} BETWEEN ? AND ?" for column in self.sort_columns)
        return self._spelled(f"SELECT * FROM ({self.select}) WHERE {bounds}", DUCKDB, draw)

    def _keys(self) -> list[str]:
        return [*([self.group] if self.group else []), *self.order.split(", ")]


def top_reviews(limit: int) -> TopN:
    return TopN(f"reviews_{limit}", f"reviews, top {limit:,}", REVIEWS, limit)


def _first_hits(limit: int) -> TopN:
    return TopN(f"hits_{limit}", f"hits, SELECT *, top {limit:,}", HITS, limit, "event_time")


def _period(draw: Draw) -> dict[str, date]:
    """Half a year that no other draw has."""
    length = timedelta(days=reviews.DAYS // DRAWS)
    since = date(1970, 1, 1) + timedelta(days=reviews.FIRST_DAY) + draw.number * length
    return {"since": since, "until": since + length}


def _fiftieth_of_products(draw: Draw) -> dict[str, int]:
    count = reviews.PRODUCTS // 50
    return {"first": draw.number * count + 1, "last": (draw.number + 1) * count}


def _small_category(draw: Draw) -> dict[str, str]:
    """Each has 1% to 2% of the rows."""
    return {"category": f"category_{reviews.CATEGORIES - DRAWS + draw.number:02}"}


def _three_letters(draw: Draw) -> dict[str, str]:
    return {"pattern": f"%{''.join(draw.pick(list(permutations('etoai', 3))))}%"}


def _moment(draw: Draw) -> dict[str, datetime]:
    return {"moment": datetime.fromtimestamp(hits.FIRST_SECOND + draw.number * hits.SECONDS // DRAWS, UTC)}


PRIMARY_KEY = TopN("primary_key", "primary key, top 10", LATEST_REVIEWS, 10)

# These return the same rows in every run.
FIXED = [
    *(top_reviews(limit) for limit in (3, 100, 10_000, 100_000)),
    TopN(
        "filtered",
        "reviews, filtered, top 3",
        f"{REVIEWS} WHERE review_date >= DATE '2010-01-01' "
        "AND product_category = 'category_00' AND verified_purchase AND star_rating > 4",
        3,
    ),
    TopN("per_category", "reviews, top 3 per category", CATEGORIZED_REVIEWS, 3, group="product_category"),
    *(_first_hits(limit) for limit in (10, 1_000, 100_000)),
    TopN(
        "union_all",
        "UNION ALL, top 10",
        f"SELECT * FROM ({REVIEWS} WHERE review_date < DATE '2003-01-01' "
        f"UNION ALL {REVIEWS} WHERE review_date >= DATE '2008-01-01') AS periods",
        10,
    ),
    PRIMARY_KEY,
    TopN("join", "JOIN, top 10", JOINED_REVIEWS, 10),
]

# These return other rows in each run, so a cache of the last run's rows does not help them.
VARIED = [
    TopN("pages", "reviews, pages of 20", REVIEWS, 20, first_offset=0),
    TopN("deep_pages", "reviews, 100 past 5,000", REVIEWS, 100, first_offset=5_000),
    TopN(
        "uniform_key",
        "reviews, 10 by customer",
        f"SELECT customer_id, {REVIEW} FROM {{reviews}}",
        10,
        "customer_id",
        first_offset=0,
    ),
    TopN("text_key", "reviews, 10 by title", REVIEWS, 10, "product_title DESC", first_offset=0),
    TopN(
        "two_keys",
        "reviews, 10 by two keys",
        f"SELECT star_rating, {REVIEW} FROM {{reviews}}",
        10,
        "star_rating, helpful_votes DESC",
        first_offset=0,
    ),
    TopN(
        "newest",
        "reviews, newest 50 by a date",
        f"SELECT review_date, {REVIEW} FROM {{reviews}} WHERE review_date < $until",
        50,
        "review_date DESC, helpful_votes DESC",
        constants=_period,
    ),
    TopN("period", "reviews, 100 of a period", f"{REVIEWS} WHERE {IN_PERIOD}", 100, constants=_period),
    TopN(
        "two_percent",
        "reviews, 10 of 2% of rows",
        f"{REVIEWS} WHERE product_id BETWEEN $first AND $last",
        10,
        constants=_fiftieth_of_products,
    ),
    TopN(
        "category",
        "reviews, 10 of a category",
        f"{REVIEWS} WHERE product_category = $category",
        10,
        constants=_small_category,
    ),
    TopN(
        "title_search",
        "reviews, 10 with a substring",
        f"{REVIEWS} WHERE product_title LIKE $pattern",
        10,
        constants=_three_letters,
    ),
    TopN(
        "per_category_period",
        "3 per category of a period",
        f"{CATEGORIZED_REVIEWS} WHERE {IN_PERIOD}",
        3,
        group="product_category",
        constants=_period,
    ),
    TopN(
        "hits_after",
        "hits, 10 after a moment",
        f"{HITS} WHERE event_time >= $moment",
        10,
        "event_time",
        constants=_moment,
    ),
    TopN(
        "hits_of_counter",
        "hits, latest 50 of a counter",
        f"{HITS} WHERE counter_id = $counter",
        50,
        "event_time DESC",
        constants=lambda draw: {"counter": 10 + draw.number},
    ),
    TopN("hits_by_number", "hits, 25 by a number", HITS, 25, "n6 DESC", first_offset=0),
    TopN("hits_by_text", "hits, 10 by label and time", HITS, 10, "s4 DESC, event_time", first_offset=0),
    TopN("primary_key_pages", "primary key, pages of 10", LATEST_REVIEWS, 10, first_offset=0),
    TopN("join_pages", "JOIN, pages of 10", JOINED_REVIEWS, 10, first_offset=0),
]

QUERIES = [*FIXED, *VARIED]
