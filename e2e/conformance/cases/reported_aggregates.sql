-- Aggregates, grouping sets and windows at their edges.

CREATE TABLE t (id bigint, g bigint, v bigint, s text, ok bool, f float8, d numeric(10,2), day date);
INSERT INTO t VALUES
  (1, 1, 6, 'b', true, 1.5, 1.10, '2024-01-31'), (2, 1, 6, 'a', NULL, 2.5, 2.25, '2024-02-29'),
  (3, 1, NULL, NULL, false, NULL, NULL, NULL), (4, 2, NULL, 'c', NULL, NULL, NULL, '2024-03-01'),
  (5, 2, 3, '', true, -4, -0.05, '2024-03-31'), (9, NULL, 12, 'a', false, 8, 7.00, '2024-03-31');
CREATE TABLE odd (id bigint, g bigint, f float8);
INSERT INTO odd VALUES
  (1, 1, 'NaN'), (2, 1, 1), (3, 2, 'Infinity'), (4, 3, '-Infinity'), (5, 4, 0), (6, 4, '-0'), (7, 5, 2), (8, 5, 'NaN');
CREATE TABLE edge (id bigint, n bigint);
INSERT INTO edge VALUES (1, -9223372036854775808), (2, -1), (3, 9223372036854775806), (4, 9223372036854775807), (5, NULL);

-- A constant group does not exist over no rows.
SELECT count(*) FROM t WHERE id > 99 GROUP BY 1 + 1;
SELECT one, count(*) FROM (SELECT 1 AS one FROM t WHERE id > 99) q GROUP BY one;

-- The total of grouping sets exists over no rows.
SELECT g, count(*) FROM t WHERE id > 99 GROUP BY ROLLUP (g);
SELECT g, sum(v) FROM t WHERE false GROUP BY GROUPING SETS ((g), (), ());

-- Grouping sets tell NULL from absent, and may repeat.
SELECT g, ok, grouping(g, ok), grouping(ok, g), count(*) FROM t GROUP BY CUBE (g, ok);
SELECT g, grouping(g), count(*) FROM t GROUP BY GROUPING SETS ((g), (g), ());
SELECT g, count(*) FROM t GROUP BY g, ROLLUP (g);
SELECT g, s, count(DISTINCT v) FROM t GROUP BY ROLLUP ((g, s));

-- Grouping sets over sorted or constant input give each group once.
SELECT g, count(*) FROM (SELECT g FROM t ORDER BY g LIMIT 6) q GROUP BY ROLLUP (g);
SELECT x FROM (SELECT 'p' AS x UNION ALL SELECT 'p') q GROUP BY ROLLUP (x);
SELECT g, count(*) FROM t WHERE g = 1 GROUP BY ROLLUP (g) ORDER BY g NULLS FIRST;

-- DISTINCT holds in every aggregate, alone or beside others.
SELECT g, count(DISTINCT v), count(DISTINCT s), sum(DISTINCT v), avg(DISTINCT d) FROM t GROUP BY g;
-- refused: takes no DISTINCT
SELECT g, bit_xor(DISTINCT v), count(*) FROM t GROUP BY g;
SELECT var_pop(DISTINCT v), count(*) FROM t;
-- refused: takes no DISTINCT
SELECT corr(DISTINCT v, f * 0 + v * v), regr_count(DISTINCT v, g), covar_pop(DISTINCT v, g), count(*) FROM t;

-- FILTER holds beside a single distinct aggregate.
SELECT g, count(DISTINCT v), sum(id) FILTER (WHERE ok) FROM t GROUP BY g;
SELECT count(DISTINCT v) FILTER (WHERE ok), max(id) FROM t;

-- FILTER drops the rows for which it is unknown.
SELECT g, count(*) FILTER (WHERE v < 5), max(s) FILTER (WHERE v < 5), array_agg(id ORDER BY id) FILTER (WHERE v < 5) FROM t GROUP BY g;

-- ORDER BY in an aggregate that needs none changes nothing.
SELECT count(v ORDER BY day), avg(v ORDER BY id), bool_and(ok ORDER BY id), bit_or(v ORDER BY id) FROM t;
SELECT g, count(id ORDER BY v), min(s ORDER BY v), sum(v ORDER BY id) FROM t GROUP BY g;
SELECT count(v ORDER BY day) FROM t;
SELECT g, avg(v ORDER BY id), bool_and(ok ORDER BY id), bit_or(v ORDER BY id), stddev(v ORDER BY id) FROM t GROUP BY g;

-- Each ordered aggregate has its own order.
SELECT array_agg(id ORDER BY id), array_agg(id ORDER BY id DESC), string_agg(s, '|' ORDER BY id DESC) FROM t;
SELECT g, string_agg(s, ',' ORDER BY id), string_agg(s, ',' ORDER BY id DESC) FROM t GROUP BY g;
SELECT array_agg(DISTINCT v ORDER BY v DESC NULLS FIRST), string_agg(DISTINCT s, ',' ORDER BY s) FROM t;
SELECT string_agg(s, ',' ORDER BY id DESC) FROM (SELECT * FROM t ORDER BY id LIMIT 6) q;

-- The separator of string_agg may be NULL or vary.
SELECT string_agg(s, NULL ORDER BY id) FROM t;
SELECT string_agg(s, CAST(id AS text) ORDER BY id) FROM t;

-- Sums of a column plus constants keep their filters and NULLs.
SELECT g, sum(v + 1), sum(v + 2), sum(v + 3) FILTER (WHERE ok), sum(DISTINCT v + 4) FROM t GROUP BY g;
SELECT sum(d + 1.5), sum(d + 2.5) FROM t;

-- The extremes of a group may be NaN or infinite.
SELECT g, min(f), max(f) FROM odd WHERE g <> 4 GROUP BY g;
SELECT max(f) AS m FROM odd GROUP BY g ORDER BY m DESC LIMIT 3;

-- The two zeros are one value, and so are all NaNs.
SELECT count(DISTINCT f), count(DISTINCT -f), count(*) FROM odd;
SELECT count(*) FROM odd GROUP BY f, g > 0;
SELECT x.id, y.id FROM odd x JOIN odd y ON x.f = -y.f;
SELECT id FROM odd WHERE f IN (0, 7, 8, 9, 10);
SELECT id, CASE f WHEN 0 THEN 'zero' WHEN 1 THEN 'one' ELSE 'other' END, nullif(f, 0) IS NULL FROM odd;
SELECT id, count(*) OVER (PARTITION BY f), rank() OVER (ORDER BY f) FROM odd;
SELECT id, ARRAY[f] = ARRAY[CAST(0 AS float8)], array_position(ARRAY[f], CAST(0 AS float8)) FROM odd;

-- Statistics of one row, of a constant, or of NaN.
SELECT g, stddev(v), var_pop(v), corr(v, f), covar_samp(v, f), regr_slope(f, v) FROM t GROUP BY g;
SELECT regr_r2(v, f), regr_intercept(v, f), regr_sxx(v, f) FROM t WHERE g = 1;
SELECT g, corr(f, id), var_pop(f), stddev(f) FROM odd GROUP BY g;
SELECT g, round(CAST(corr(id + 1e9, id * id + 1e9) AS numeric(10, 4)), 2) FROM t GROUP BY g;

-- A percentile interpolates exactly, and in either direction.
SELECT percentile_cont(0.3) WITHIN GROUP (ORDER BY v), percentile_cont(0.3) WITHIN GROUP (ORDER BY v DESC) FROM t;
SELECT percentile_cont(1.0 / 3) WITHIN GROUP (ORDER BY id * 1000000) FROM t;
SELECT percentile_cont(0) WITHIN GROUP (ORDER BY d), percentile_cont(0.5) WITHIN GROUP (ORDER BY d) FROM t;

-- An average neither overflows nor drops digits.
SELECT avg(CAST(n AS numeric(38, 0)) * 1000000000000000000) FROM edge WHERE n > 0;
SELECT round(avg(d), 10) FROM t WHERE id > 1;

-- A sum does not wrap.
-- refused: out of range
SELECT sum(n) FROM edge WHERE n > 0;

-- The extremes of arrays compare element by element.
SELECT min(ARRAY[g, v]), max(ARRAY[g, v]) FROM t;

-- An expression that repeats under an aggregate is planned.
SELECT sum(CASE WHEN (CASE WHEN id > 1 AND g < 2 THEN id ELSE 0 END) BETWEEN 2 AND 3 THEN 1 ELSE 0 END) FROM t;
SELECT sum(CASE WHEN ok IS TRUE THEN 1 ELSE 0 END), max(CASE WHEN ok IS TRUE THEN id END) FROM t;
SELECT x, count(*) FROM (SELECT coalesce(CAST(v AS int), 0) AS x FROM t UNION ALL SELECT length(concat('p', 'q'))) q GROUP BY x;

-- DISTINCT ON works over aggregates and windows, and keeps NULLs.
SELECT DISTINCT ON (g) g, s, sum(id) FROM t GROUP BY g, s ORDER BY g, sum(id) DESC;
SELECT DISTINCT ON (g) g, v, row_number() OVER (ORDER BY id) FROM t ORDER BY g, id DESC;
SELECT DISTINCT ON (1) g, id FROM t ORDER BY 1, 2 DESC;

-- A frame that holds only NULLs forgets what it held before.
SELECT id, min(v) OVER w, max(s) OVER w, sum(v) OVER w, avg(f) OVER w, avg(d) OVER w
  FROM t WINDOW w AS (ORDER BY id ROWS 1 PRECEDING);
SELECT id, bit_xor(v) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t;
SELECT id, var_pop(f) OVER w, covar_pop(f, v) OVER w, regr_avgx(f, v) OVER w FROM t WINDOW w AS (ORDER BY id ROWS 1 PRECEDING);

-- A frame that was empty forgets what it held before.
SELECT id, sum(id) OVER w, count(*) OVER w, max(id) OVER w
  FROM (VALUES (0), (2), (9), (11)) q (id) WINDOW w AS (ORDER BY id RANGE BETWEEN 2 PRECEDING AND 1 PRECEDING);

-- A sliding sum recovers from a NaN, an infinity or a large value.
SELECT id, sum(f) OVER w, avg(f) OVER w FROM odd WINDOW w AS (ORDER BY id ROWS 1 PRECEDING);
SELECT i, sum(CAST(x AS float8)) OVER (ORDER BY i ROWS 1 PRECEDING) FROM (VALUES (1, 1e20), (2, 1), (3, 1), (4, 1)) q (i, x);

-- Every aggregate can run and slide.
SELECT id, string_agg(s, ',') OVER (ORDER BY id), array_agg(v) OVER (ORDER BY id) FROM t;
SELECT id, array_agg(v) OVER (ORDER BY id ROWS 1 PRECEDING) FROM t;
SELECT id, bool_and(ok) OVER w, bool_or(ok) OVER w FROM t WINDOW w AS (ORDER BY id ROWS 1 PRECEDING);
SELECT id, string_agg(s, ',') OVER w, bit_and(v) OVER w FROM t WINDOW w AS (ORDER BY id ROWS 1 PRECEDING);
SELECT id, corr(id, v) OVER (ORDER BY id) FROM t;

-- The bounds of a range may lie outside the type.
SELECT id, count(*) OVER (ORDER BY n RANGE BETWEEN 5 PRECEDING AND 5 FOLLOWING) FROM edge;
SELECT id, count(*) OVER (ORDER BY n RANGE BETWEEN 1 FOLLOWING AND 5 FOLLOWING) FROM edge;
SELECT id, count(*) OVER (ORDER BY n DESC NULLS FIRST RANGE BETWEEN 5 PRECEDING AND 1 PRECEDING) FROM edge;
SELECT id, count(*) OVER (ORDER BY id ROWS BETWEEN 1 FOLLOWING AND 9223372036854775800 FOLLOWING) FROM edge;

-- A range needs an offset that is not negative, and a key that can be added to.
SELECT count(*) OVER (ORDER BY day RANGE BETWEEN INTERVAL '-1 day' PRECEDING AND CURRENT ROW) FROM t;
SELECT count(*) OVER (ORDER BY s RANGE BETWEEN 1 PRECEDING AND CURRENT ROW) FROM t;

-- Ranges and groups work over each kind of key.
SELECT id, rank() OVER (ORDER BY CAST(day AS timestamptz) - TIMESTAMPTZ '2024-01-01 00:00:00Z') FROM t;
SELECT id, count(*) OVER (ORDER BY day RANGE INTERVAL '1 month' PRECEDING) FROM t;
SELECT id, count(*) OVER (ORDER BY day RANGE BETWEEN CURRENT ROW AND INTERVAL '12 hours' FOLLOWING) FROM t;
SELECT id, count(*) OVER (ORDER BY d RANGE BETWEEN 1.149 PRECEDING AND CURRENT ROW) FROM t;
SELECT id, sum(id) OVER (ORDER BY g GROUPS BETWEEN 2 PRECEDING AND 1 PRECEDING), count(*) OVER (RANGE CURRENT ROW) FROM t;

-- Windows in opposite orders each keep their own.
SELECT id, array_agg(id) OVER (ORDER BY id), array_agg(id) OVER (ORDER BY id DESC) FROM t;
SELECT id, nth_value(id, 2) OVER (ORDER BY id), nth_value(id, 2) OVER (ORDER BY id DESC), lag(id) OVER (ORDER BY id DESC) FROM t;
SELECT id, sum(id) FILTER (WHERE ok) OVER (ORDER BY id), sum(id) FILTER (WHERE ok) OVER (ORDER BY id DESC) FROM t;

-- The offset and the default of lag and lead may be extreme, NULL or a column.
SELECT id, lag(v, -1) OVER w, lead(v, 0) OVER w, lead(v, 2147483647, -1) OVER w FROM t WINDOW w AS (ORDER BY id);
SELECT id, lag(v, NULL) OVER (ORDER BY id) FROM t;
SELECT id, lag(v, 1, id) OVER (ORDER BY id) FROM t;
SELECT id, lag(v, CAST(g AS int)) OVER (ORDER BY id) FROM t;
SELECT id, lag(v, 1, 0.5) OVER (ORDER BY id) FROM t;

-- Tiles fill from the front, and positions count from one.
SELECT id, ntile(4) OVER w, ntile(50) OVER w, percent_rank() OVER w, cume_dist() OVER w FROM t WINDOW w AS (ORDER BY id);
SELECT nth_value(v, 0) OVER (ORDER BY id) FROM t;
SELECT nth_value(v, -1) OVER (ORDER BY id) FROM t;
