"""Generates queries that want far more memory than a node has, and runs them."""

import json
import random
import re
from contextlib import closing
from http.client import HTTPConnection, IncompleteRead
from urllib.parse import urlsplit

from harness.waiting import TIMEOUT_SECONDS

# The client hangs up after this much of a result.
MOST_RESULT_BYTES = 16 << 20

# Each source query returns an integer `k` and a text `v`. `<a|b>` is replaced by `a` or `b` at random.
SOURCES = (
    "SELECT user_id AS k, message AS v FROM logs",
    "SELECT bytes AS k, trace_id || message || attributes::text AS v FROM logs",
    "SELECT user_id AS k, repeat(message, <10|100|2000>) AS v FROM logs",
    "SELECT id AS k, body AS v FROM texts",
    "SELECT id AS k, body || body || body AS v FROM texts",
    "SELECT value AS k, repeat('x', <40|1000|20000>) || value AS v FROM range(<20000|3000000|1000000000>)",
    "SELECT value AS k, repeat('y', <100000|3000000|40000000>) AS v FROM range(<5000|1000000>)",
    "SELECT value AS k, v FROM range(1000000),"
    " (SELECT string_agg(message, ',') AS v FROM (SELECT * FROM logs LIMIT <1000|200000>) x) y",
    "SELECT unnest(range(<100000|5000000>)) AS k, body AS v FROM texts",
    "SELECT a.user_id AS k, b.body AS v FROM logs a JOIN texts b ON a.status % 7 = b.id % 7",
    "SELECT value AS k, body AS v FROM texts, range(100000)",
    "WITH RECURSIVE r AS (SELECT 1 AS k, 'z' AS v UNION ALL SELECT k + 1, v || v FROM r) SELECT * FROM r",
)
# Each of these queries reads one of `SOURCES` under the name `s`.
USES = (
    "SELECT * FROM s ORDER BY <v|k DESC|k % 1000, v>",
    "SELECT * FROM s ORDER BY <v DESC|k> LIMIT <10|9000|2000000>",
    "SELECT DISTINCT <v|k, v> FROM s",
    "SELECT <v|k, v>, count(*) FROM s GROUP BY ALL ORDER BY count(*) DESC LIMIT 10",
    "SELECT k % 3, k % 5, v, count(*) FROM s GROUP BY CUBE (1, 2, 3)",
    "SELECT count(DISTINCT v), <median(k)|count(DISTINCT k)|percentile_disc(0.5) WITHIN GROUP (ORDER BY v)> FROM s",
    "SELECT <array_agg(v)|string_agg(v, repeat('-', 5000))|array_agg(DISTINCT v)|array_agg(v ORDER BY k DESC)> FROM s",
    "SELECT k % <2|1000|100000>, <array_agg(v)|string_agg(v, ',')|max(v)> FROM s GROUP BY 1",
    "SELECT *, <sum(k)|max(v)|array_agg(v)|first_value(v)|avg(k)> OVER (<|PARTITION BY k % 10|ORDER BY k>)"
    " FROM s LIMIT 10",
    "SELECT string_agg(v, ',') OVER (ORDER BY k ROWS BETWEEN <500|UNBOUNDED> PRECEDING AND CURRENT ROW) FROM s",
    "SELECT <lag(v, 100000)|lead(v, 500000, repeat('d', 90000))|rank()> OVER (ORDER BY k) FROM s",
    "SELECT a.v, b.v FROM s a <JOIN|LEFT JOIN|FULL JOIN> s b ON <a.k = b.k|a.k % 2 = b.k % 2|a.v = b.v>",
    "SELECT a.v || b.v FROM s a, s b WHERE a.k <> b.k",
    "SELECT * FROM s <UNION|EXCEPT ALL|INTERSECT> SELECT k + 1, v FROM s",
    "SELECT count(*) FROM s WHERE v <IN|NOT IN> (SELECT v || '!' FROM s)",
    "SELECT k, (SELECT array_agg(b.v) FROM s b WHERE b.k % 50 = a.k % 50) FROM s a",
    "WITH m AS MATERIALIZED (SELECT * FROM s) SELECT count(*) FROM m a JOIN m b USING (k)",
    "SELECT <concat(v, v, v, v, v, v, v, v, v, v, v, v)|ARRAY[v, v, v, v, v, v]> FROM s",
    "SELECT <string_to_array(v, NULL)|to_jsonb(ARRAY[v, v])> FROM s",
    "SELECT v, unnest(string_to_array(v, ' ')) FROM s",
    "SELECT * FROM s ORDER BY k % 100 LIMIT 5000 BY k % 1000",
)


def query(seed: int) -> str:
    dice = random.Random(seed)
    source, use = dice.choice(SOURCES), dice.choice(USES)
    source, use = (
        re.sub(r"<([^<>]*\|[^<>]*)>", lambda found: dice.choice(found[1].split("|")), text) for text in (source, use)
    )
    return (
        f"WITH s AS ({source}), {use.removeprefix('WITH ')}"
        if use.startswith("WITH")
        else f"WITH s AS ({source}) {use}"
    )


def outcome(url: str, sql: str, seconds: int) -> str:
    """Runs `sql`, and returns "answered", "out of time" or "out of memory". Any other outcome raises."""
    request = json.dumps({"sql": sql, "settings": {"max_execution_time": seconds}})
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=seconds + 2 * TIMEOUT_SECONDS)) as connection:
        connection.request("POST", "/v1/query", request, {"accept": "application/x-ndjson"})
        reply, body = connection.getresponse(), b""
        try:
            while len(body) < MOST_RESULT_BYTES and (chunk := reply.read1(1 << 20)):
                body += chunk
            if reply.status == 200:
                return "answered"
        except IncompleteRead:
            pass
    error = json.loads(body.rstrip().rpartition(b"\n")[2])["error"]
    assert error["code"] == "query_limit_exceeded", f"{error} for {sql}"
    return "out of time" if "max_execution_time" in error["message"] else "out of memory"
