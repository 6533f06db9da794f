"""Synthetic reviews and their products. A review has eight narrow columns, and three of text with most of the bytes."""

from collections.abc import Iterator
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The seed is part of the names of generated files and folders.
# Change it whenever the generated data changes, or stale files will be reused.
SEED = 1
ROWS_PER_GROUP = 250_000

FIRST_DAY = (date(1997, 5, 19) - date(1970, 1, 1)).days
DAYS = 6_000
CUSTOMERS = 30_000_000
PRODUCTS = 200_000
CATEGORIES = 43
STAR_SHARES = (0.08, 0.05, 0.08, 0.18, 0.61)
VERIFIED_SHARE = 0.8
# A heavy tail: half of the reviews have no votes, and the few with the most lie anywhere in the table.
VOTES_PARETO_SHAPE = 1.1
MAX_VOTES = 2_000_000_000

WORDS = 30_000
LETTERS_BY_WEIGHT = {7: "e", 5: "to", 4: "ains", 3: "hr", 2: "dl", 1: "bcfgkmpuvwy"}
WORD_COUNT_SIGMA = 0.8

COLUMN_TYPES = {
    "review_id": "int64",
    "review_date": "date",
    "customer_id": "int64",
    "product_id": "int64",
    "product_category": "string",
    "star_rating": "int32",
    "helpful_votes": "int32",
    "verified_purchase": "bool",
    "product_title": "string",
    "review_headline": "string",
    "review_body": "string",
}
PRODUCT_COLUMN_TYPES = {"product_id": "int64", "product_name": "string", "brand": "string", "description": "string"}


class Prose:
    """Made-up text that compresses about as English does: a few short words are common, and most words are rare."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random
        alphabet = list("".join(letters * weight for weight, letters in LETTERS_BY_WEIGHT.items()))
        typical_lengths = 2 + 0.55 * np.log(np.arange(1, WORDS + 1))
        lengths = random.normal(typical_lengths).clip(1, 12).astype(np.int64)
        letters = pa.array(random.choice(alphabet, lengths.sum()))
        self._words = _join_runs(letters, lengths, "")

    def words(self, ranks: np.typing.NDArray[np.int32]) -> pa.Array:
        return self._words.take(ranks)

    def column(self, rows: int, mean_words: int, separator: str = " ") -> pa.Array:
        log_median = np.log(mean_words) - WORD_COUNT_SIGMA**2 / 2
        counts = self._random.lognormal(log_median, WORD_COUNT_SIGMA, rows).astype(np.int64).clip(min=1)
        # A log-uniform rank gives Zipf's law.
        ranks = np.expm1(self._random.uniform(0, np.log(WORDS), counts.sum())).astype(np.int32)
        return _join_runs(self.words(ranks), counts, separator)


def row_groups(rows: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(SEED)
    prose = Prose(random)
    for first_id in range(0, rows, ROWS_PER_GROUP):
        ids = np.arange(first_id, min(first_id + ROWS_PER_GROUP, rows), dtype=np.int64)
        yield _row_group(random, prose, ids, rows)


def revoted(batches: Iterator[pa.Table], share: float) -> Iterator[pa.Table]:
    """A random share of these reviews, with their votes drawn anew."""
    # This generator is seeded differently from the one in `row_groups`, so that the new votes differ from the old.
    random = np.random.default_rng([SEED, 1])
    for batch in batches:
        chosen = batch.filter(random.random(batch.num_rows) < share)
        votes = pa.array(_votes(random, chosen.num_rows))
        yield chosen.set_column(chosen.schema.get_field_index("helpful_votes"), "helpful_votes", votes)


def rewritten(count: int, table_rows: int) -> Iterator[pa.Table]:
    """New reviews that take the ids of different random rows of a table."""
    # Not the stream that drew the table.
    random = np.random.default_rng([SEED, 2])
    yield _row_group(random, Prose(random), random.choice(table_rows, count, replace=False), table_rows)


def products() -> pa.Table:
    """Returns the `products` table, which has a row for every `product_id` that a review can have."""
    prose = Prose(np.random.default_rng(SEED))
    texts = [prose.column(PRODUCTS, mean_words) for mean_words in (6, 2, 40)]
    return pa.table([np.arange(1, PRODUCTS + 1, dtype=np.int64), *texts], names=list(PRODUCT_COLUMN_TYPES))


def _votes(random: np.random.Generator, rows: int) -> np.typing.NDArray[np.int32]:
    return random.pareto(VOTES_PARETO_SHAPE, rows).clip(max=MAX_VOTES).astype(np.int32)


def _row_group(
    random: np.random.Generator, prose: Prose, ids: np.typing.NDArray[np.int64], table_rows: int
) -> pa.Table:
    rows = len(ids)
    days = FIRST_DAY + ids * DAYS // table_rows
    category_names = pa.array(f"category_{number:02}" for number in range(CATEGORIES))
    # Squaring makes the first categories the largest.
    category_numbers = (CATEGORIES * np.square(random.random(rows))).astype(np.int32)
    return pa.table(
        {
            "review_id": ids,
            "review_date": days.astype("datetime64[D]"),
            "customer_id": random.integers(1, CUSTOMERS, rows),
            "product_id": random.integers(1, PRODUCTS, rows),
            "product_category": category_names.take(category_numbers),
            "star_rating": (1 + random.choice(len(STAR_SHARES), rows, p=STAR_SHARES)).astype(np.int32),
            "helpful_votes": _votes(random, rows),
            "verified_purchase": random.binomial(1, VERIFIED_SHARE, rows).astype(np.bool_),
            "product_title": prose.column(rows, mean_words=10),
            "review_headline": prose.column(rows, mean_words=5),
            "review_body": prose.column(rows, mean_words=70),
        }
    )


def _join_runs(pieces: pa.Array, run_lengths: np.typing.NDArray[np.int64], separator: str) -> pa.Array:
    """Splits `pieces` into consecutive runs of the given lengths, and joins each run into one string."""
    bounds = pa.array(np.cumulative_sum(run_lengths, include_initial=True), pa.int32())
    return pc.binary_join(pa.ListArray.from_arrays(bounds, pieces), separator)
