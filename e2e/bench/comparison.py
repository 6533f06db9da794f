"""Times one Top-N query on both engines, and checks every answer that Eddyline gives."""

from dataclasses import dataclass
from statistics import median

from bench.answers import Answer, BenchmarkError, disagreement
from bench.clickhouse import ClickHouse
from bench.eddyline import Client

SELECT = "SELECT helpful_votes, product_title, review_headline, review_body FROM reviews"
QUERY = f"{SELECT} ORDER BY helpful_votes DESC LIMIT {{limit}}"
EAGER = "SETTINGS query_plan_optimize_lazy_materialization = false"
WARM_UP_RUNS = 2


@dataclass(frozen=True)
class Comparison:
    limit: int
    runs: int
    seconds: float
    clickhouse_seconds: float
    eager_seconds: float
    # The most of any run, the first included, so that no cache flatters it.
    bytes_read: int
    eager_bytes_read: int

    @property
    def speed_up(self) -> float:
        return self.clickhouse_seconds / self.seconds


def compare(eddyline: Client, clickhouse: ClickHouse, limit: int, runs: int) -> Comparison:
    sql = QUERY.format(limit=limit)
    ours: list[Answer] = []
    theirs: list[Answer] = []
    # The engines take turns, so that a busy spell of the machine slows both.
    for _ in range(WARM_UP_RUNS + runs):
        ours.append(eddyline.query(sql))
        theirs.append(clickhouse.query(sql))
    eager = eddyline.query(f"{sql} {EAGER}")

    expected = theirs[0].rows
    candidates = clickhouse.query(f"{SELECT} WHERE helpful_votes >= {expected[-1][0]}").rows
    for mode, answers in (("lazy", ours), ("eager", [eager])):
        for answer in answers:
            if difference := disagreement(answer.rows, expected, candidates):
                raise BenchmarkError(f"Eddyline's {mode} top {limit} is not ClickHouse's: {difference}")

    return Comparison(
        limit=limit,
        runs=runs,
        seconds=median(answer.seconds for answer in ours[WARM_UP_RUNS:]),
        clickhouse_seconds=median(answer.seconds for answer in theirs[WARM_UP_RUNS:]),
        eager_seconds=eager.seconds,
        bytes_read=max(answer.bytes_read for answer in ours),
        eager_bytes_read=eager.bytes_read,
    )
