-- Plans that an optimizer can get wrong: filters, limits, joins, keys, sorts and statistics.

CREATE TABLE a (id bigint, k bigint, v bigint, s text, ok bool);
INSERT INTO a VALUES
  (1, 1, 30, 'x', true), (2, 1, 10, 'y', false), (3, 2, 20, 'x', NULL), (4, NULL, 50, NULL, true),
  (5, 3, NULL, 'z', false), (6, 2, -5, 'y', true), (7, NULL, 40, 'w', NULL);
CREATE TABLE b (id bigint, k bigint, v bigint);
INSERT INTO b VALUES (1, 1, 7), (2, 1, 3), (3, 2, NULL), (4, NULL, 9), (5, 9, 1);
CREATE TABLE c (id bigint, k bigint, w bigint);
INSERT INTO c VALUES (1, 9, 100), (2, NULL, 200), (3, 2, 300);
CREATE TABLE nothing (id bigint, k bigint);

-- A filter stays above DISTINCT ON.
SELECT * FROM (SELECT DISTINCT ON (k) k, v FROM a ORDER BY k, v) q WHERE v > 10;

-- A filter stays above a limit or an offset.
SELECT id FROM (SELECT id, v FROM a ORDER BY id LIMIT 3) q WHERE v > 15;
SELECT id FROM (SELECT id, v FROM a ORDER BY id OFFSET 3) q WHERE v > 15;

-- A filter on the padded side of an outer join sees the padding.
SELECT a.id, b.id FROM a LEFT JOIN b ON a.k = b.k WHERE b.k IS NULL;
SELECT a.id, b.id FROM a LEFT JOIN b ON a.k = b.k AND a.v > 15 AND b.v > 5;
SELECT a.id, b.id FROM a FULL JOIN b ON a.k = b.k WHERE coalesce(a.k, 9) = 9;
SELECT a.id, q.one FROM a LEFT JOIN (SELECT k, 1 AS one FROM c) q ON a.k = q.k WHERE q.one IS NULL;

-- A filter stays above grouping sets that leave its column out.
SELECT k, s, count(*) FROM a GROUP BY ROLLUP (k, s) HAVING s IS NULL;
SELECT * FROM (SELECT k, s, count(*) AS n FROM a GROUP BY GROUPING SETS ((k), (s))) q WHERE k = 1;

-- A filter without columns stays above an aggregate without groups.
SELECT count(*) FROM a HAVING false;
SELECT * FROM (SELECT count(*) AS n FROM a) q WHERE random() > 2;
SELECT * FROM (SELECT count(*) AS n FROM a) q WHERE (SELECT max(id) FROM b) > 100;
SELECT k, count(*) FROM a GROUP BY ROLLUP (k) HAVING (SELECT max(id) FROM b) > 100;

-- A filter passes a window only on the keys of all its partitions.
SELECT * FROM (SELECT id, k, count(*) OVER (PARTITION BY k) AS n, count(*) OVER (PARTITION BY s) AS m FROM a) q WHERE k = 1;
SELECT * FROM (SELECT id, k, count(*) OVER (PARTITION BY k % 2) AS n FROM a) q WHERE k = 1;

-- A filter on a volatile group key sees the value that was grouped.
SELECT count(*) FROM (SELECT random() < 0.5 AS heads FROM generate_series(1, 500) g (i) GROUP BY 1) q WHERE heads;

-- An outer join stays outer under a condition that can hold for the padding.
SELECT a.id FROM a LEFT JOIN b ON a.k = b.k WHERE ((b.v > 5) IS TRUE) = false;
SELECT a.id FROM a LEFT JOIN b ON a.k = b.k WHERE NOT (b.v > 5 AND a.id < 3);
SELECT a.id FROM a LEFT JOIN b ON a.k = b.k WHERE a.id IN (b.id, 4, 5, 7);
SELECT a.id FROM a LEFT JOIN b ON a.k = b.k WHERE a.id NOT BETWEEN b.id AND 4;
SELECT a.id, b.id FROM a FULL JOIN b ON a.k = b.k WHERE a.v > 25 OR b.v < 2;

-- A join keeps its condition when cross joins are reordered.
SELECT a.id, b.id, c.id FROM a JOIN b ON a.id < b.id CROSS JOIN c WHERE c.k = a.k;
SELECT count(*) FROM a, b, c WHERE c.k IS DISTINCT FROM a.k;

-- One join may match NULLs while its neighbour does not.
SELECT a.id, b.id, c.id FROM a JOIN b ON a.k IS NOT DISTINCT FROM b.k JOIN c ON b.k = c.k;
SELECT a.id, b.id, c.id FROM a JOIN b ON a.k = b.k JOIN c ON b.id IS NOT DISTINCT FROM c.id;
SELECT a.id, b.id, c.id FROM a JOIN b ON a.id = b.id JOIN c ON a.k IS NOT DISTINCT FROM c.k;
SELECT a.id, b.id FROM a JOIN b ON a.k IS NOT DISTINCT FROM b.k WHERE a.v * 0 = b.v * 0;
SELECT x.id, y.id FROM a x JOIN a y ON x.k IS NOT DISTINCT FROM y.k WHERE x.s = y.s;
SELECT a.id, b.id FROM a JOIN b ON a.k IS NOT DISTINCT FROM b.k WHERE a.k IS NULL;
SELECT a.id, b.id, c.id FROM a JOIN b ON a.k = b.k JOIN c ON a.id IS NOT DISTINCT FROM c.id + 2 WHERE a.id + b.id > c.id;

-- A join against nothing pads, or is empty.
SELECT a.id, q.id FROM a FULL JOIN (SELECT * FROM b WHERE false) q ON a.k = q.k;
SELECT count(*), count(nothing.id) FROM nothing RIGHT JOIN a ON a.k = nothing.k;

-- An outer join without equal keys pads each unmatched row once.
SELECT a.id, q.v FROM a LEFT JOIN (SELECT v FROM b UNION ALL SELECT w FROM c) q ON a.v < q.v AND q.v < 8;

-- The column of USING comes from whichever side has it.
SELECT k FROM a FULL JOIN b USING (k);
SELECT k, count(*) FROM a RIGHT JOIN b USING (k) GROUP BY k;
SELECT k FROM a FULL JOIN b USING (k) FULL JOIN c USING (k);
SELECT * FROM b NATURAL FULL JOIN c;

-- The columns of USING come first in a star.
SELECT * FROM b JOIN c USING (k);

-- A key of groups is no longer unique after a join.
SELECT DISTINCT q.k FROM (SELECT k FROM a GROUP BY k) q JOIN b ON q.k = b.k;
SELECT DISTINCT q.k FROM a LEFT JOIN (SELECT k FROM c GROUP BY k) q ON a.k = q.k;

-- A NULL key of groups and the padding of an outer join are different rows.
SELECT q.k, q.n, count(*) FROM a LEFT JOIN (SELECT k, count(*) AS n FROM b GROUP BY k) q ON a.id = q.n GROUP BY q.k, q.n;
SELECT count(*) FROM a LEFT JOIN (SELECT k, count(*) AS n FROM b GROUP BY k) q ON a.id = q.n GROUP BY q.k, q.n;
SELECT q.k, q.n FROM a LEFT JOIN (SELECT k, count(*) AS n FROM b GROUP BY k) q ON a.id + 0 = 8 - q.n ORDER BY q.k, q.n NULLS FIRST;
SELECT q.k, q.n FROM a LEFT JOIN (SELECT k, count(*) AS n FROM b GROUP BY k) q ON a.id + 0 = 8 - q.n ORDER BY q.k, q.n NULLS LAST;

-- A key of groups is no longer unique after unnest.
SELECT q.k, q.e FROM (SELECT k, unnest(l) AS e FROM (SELECT k, array_agg(id) AS l FROM a GROUP BY k) g) q
  JOIN (SELECT DISTINCT k FROM b) r ON q.k = r.k;
SELECT DISTINCT k FROM (SELECT k, unnest(l) AS e FROM (SELECT k, array_agg(id) AS l FROM a GROUP BY k) g) q;
SELECT b.id FROM b JOIN (SELECT k, unnest(l) AS e FROM (SELECT k, array_agg(id) AS l FROM a GROUP BY k) g) q ON q.k = b.k;

-- The keys of grouping sets are not unique.
SELECT DISTINCT k FROM (SELECT k FROM a GROUP BY ROLLUP (k)) q;
SELECT b.id FROM b JOIN (SELECT k FROM a GROUP BY GROUPING SETS ((k), (k))) q ON q.k = b.k;
SELECT k, count(*) AS n FROM a GROUP BY ROLLUP (k) ORDER BY k, n DESC;
SELECT k, count(*) AS n FROM a GROUP BY ROLLUP (k) ORDER BY k, n;

-- An expression of a unique key is not unique.
SELECT DISTINCT k % 2 FROM (SELECT k FROM a GROUP BY k) q;
SELECT DISTINCT CAST(k AS bool) FROM (SELECT CAST(k AS int) AS k FROM a GROUP BY 1) q;
SELECT DISTINCT k FROM (SELECT k, s FROM a GROUP BY k, s) q;
SELECT DISTINCT k FROM (SELECT k FROM a GROUP BY k UNION ALL SELECT k FROM b GROUP BY k) q;

-- A join whose one side is unused still multiplies rows.
SELECT DISTINCT count(*) OVER () FROM a JOIN b ON a.k = b.k;
SELECT DISTINCT id FROM (SELECT a.id FROM a JOIN b ON a.k = b.k ORDER BY a.id LIMIT 2) q;
SELECT a.id FROM a LEFT JOIN (SELECT k, v FROM b GROUP BY k, v) q ON a.k = q.k;

-- Limits and offsets nest.
SELECT k, sum(v) FROM a GROUP BY k ORDER BY k NULLS FIRST OFFSET 1 LIMIT 2;
SELECT id FROM (SELECT id FROM a ORDER BY id LIMIT 5 OFFSET 1) q ORDER BY id DESC LIMIT 3 OFFSET 1;
SELECT k, count(*) FROM (SELECT k FROM a ORDER BY id LIMIT 5) q GROUP BY k ORDER BY k LIMIT 9 OFFSET 1;
SELECT count(*) FROM ((SELECT id FROM a LIMIT 2) UNION ALL (SELECT id FROM b OFFSET 4) OFFSET 1) q;

-- A sort above a limit neither loses rows nor chooses other ones.
SELECT count(*), count(n) FROM (SELECT row_number() OVER (ORDER BY id) AS n FROM (SELECT id FROM a LIMIT 3 OFFSET 2) p) q;
SELECT id * 0 FROM (SELECT id FROM a LIMIT 3 OFFSET 2) q ORDER BY id;
SELECT k, v FROM (SELECT k, v FROM a ORDER BY k, id LIMIT 2 OFFSET 2) q ORDER BY k, v;
SELECT id FROM (SELECT id, k FROM a ORDER BY k LIMIT 2 OFFSET 2) q ORDER BY k, id DESC;
SELECT x * 0 FROM (SELECT x FROM (VALUES (5), (3), (8), (1), (4)) p (x) LIMIT 3 OFFSET 2) q ORDER BY x;
SELECT id FROM (SELECT id FROM (SELECT * FROM a ORDER BY v, id LIMIT 7) p LIMIT 9 OFFSET 7) q ORDER BY id;

-- An offset without a limit keeps the order under it.
SELECT sum(id) FROM (SELECT id FROM a ORDER BY id DESC OFFSET 5) q;

-- The greatest limit and offset do not overflow.
SELECT id FROM (SELECT id FROM a ORDER BY id LIMIT 9223372036854775807 OFFSET 2) q ORDER BY id LIMIT 9223372036854775807 OFFSET 2;

-- A limit over DISTINCT counts distinct rows.
SELECT DISTINCT k, s FROM (SELECT k, s FROM a UNION ALL SELECT k, s FROM a UNION ALL SELECT k, s FROM a) q ORDER BY k, s LIMIT 3;
SELECT DISTINCT k, s, count(*) OVER (PARTITION BY k, ok) FROM a LIMIT 50;
SELECT count(*) FROM (SELECT DISTINCT k FROM (SELECT DISTINCT k, s FROM a) p LIMIT 4) q;
SELECT DISTINCT k, s FROM (SELECT k, s FROM a WHERE k = 1 UNION ALL SELECT k, s FROM a WHERE k = 1) q ORDER BY s LIMIT 2;

-- The best groups include those whose extreme or key is NULL.
SELECT k, max(v) AS m FROM a GROUP BY k ORDER BY m DESC NULLS LAST LIMIT 4;
SELECT k, min(v) AS m FROM a GROUP BY k ORDER BY m NULLS FIRST LIMIT 2;
SELECT DISTINCT s FROM a ORDER BY s NULLS FIRST LIMIT 2;

-- A window over groups sees all groups under a limit.
SELECT k, count(*) OVER () FROM a GROUP BY k ORDER BY k LIMIT 1;
SELECT max(v) AS m, count(*) OVER () FROM a GROUP BY s ORDER BY m DESC NULLS LAST LIMIT 1;

-- The best groups are chosen by the sorted column, whatever its name.
SELECT -k AS k FROM (SELECT k FROM a GROUP BY k) q ORDER BY 1 LIMIT 1;
SELECT x.k, y.k FROM (SELECT k FROM a GROUP BY k) x CROSS JOIN (SELECT k FROM c WHERE k = 9 GROUP BY k) y ORDER BY x.k LIMIT 2;
SELECT k FROM (SELECT k FROM a GROUP BY ROLLUP (k)) q ORDER BY k NULLS FIRST LIMIT 3;

-- A limit does not cut the rows that a window looks ahead to.
SELECT id, lead(v, 2) OVER (ORDER BY id), ntile(3) OVER (ORDER BY id) FROM a ORDER BY id LIMIT 2;
SELECT id FROM (SELECT id, rank() OVER (PARTITION BY k ORDER BY id) AS r FROM a) q WHERE r < 1;

-- A filter that a join derives keeps the NULLs that it must match.
SELECT k FROM c INTERSECT SELECT k FROM a;
SELECT c.id, a.id FROM c JOIN a ON c.k IS NOT DISTINCT FROM a.k;

-- A derived filter finds its column among several of one name.
SELECT a.v, b.v FROM a JOIN b ON a.id = b.id JOIN c ON b.id = c.id ORDER BY b.v LIMIT 1;
SELECT c.id, q.x FROM c JOIN (SELECT a.id AS x, b.id AS y FROM a LEFT JOIN b ON a.k = b.id GROUP BY a.id, b.id) q ON c.id = q.y;

-- The least and the greatest value are both found.
SELECT min(v), max(v), max(v + id) FROM (SELECT id, v FROM a WHERE v IS NULL UNION ALL SELECT id, v FROM a) q;

-- An estimate of no rows is not a count.
SELECT count(*) FROM (SELECT id FROM a WHERE v > (SELECT min(v) FROM b) AND NOT EXISTS (SELECT 1 FROM c WHERE c.k = a.k) ORDER BY id LIMIT 9) q;

-- Statistics of an input are not those of a filter, a join or a cast of it.
SELECT min(k), max(k), count(k), count(DISTINCT k) FROM a WHERE k = 1 AND s = 'none';
SELECT count(b.id), min(b.id), max(b.id) FROM a LEFT JOIN b ON a.id = b.id + 3;
SELECT min(one), max(one), count(one) FROM (SELECT 1 AS one FROM a WHERE s = 'none') q;
SELECT min(x), max(x) FROM (SELECT CAST(v AS text) AS x FROM b UNION ALL SELECT CAST(v AS text) FROM a) q;
SELECT min(a.id), count(a.id) FROM a CROSS JOIN nothing;

-- Arithmetic in a filter does not make a column constant.
SELECT id FROM a WHERE id / 2 = 1 ORDER BY id DESC;
SELECT x FROM (VALUES (2), (3), (4)) q (x) WHERE x / 2 = 1 ORDER BY x DESC;
SELECT x FROM (SELECT CAST(id AS int) AS x FROM a ORDER BY 1 LIMIT 7) q WHERE x / CAST(2 AS int) = CAST(1 AS int) ORDER BY x DESC;

-- Estimating the range of a filter never fails a query.
SELECT id FROM (SELECT id FROM a WHERE id > 100 LIMIT 5) q WHERE id * 2 < 7;
SELECT id FROM a WHERE CAST(v AS numeric(20, 4)) / id > 6;

-- Negation reverses an order, but not the place of its NULLs.
SELECT -v AS n FROM (SELECT v FROM a ORDER BY v DESC NULLS FIRST LIMIT 7) q ORDER BY n NULLS LAST;
SELECT v > 15 AS n FROM (SELECT v FROM a ORDER BY v NULLS FIRST LIMIT 7) q ORDER BY n NULLS LAST;
SELECT -x AS n FROM (SELECT x FROM (VALUES (1), (NULL), (2)) p (x) ORDER BY x DESC NULLS FIRST LIMIT 3) q ORDER BY n NULLS LAST;

-- A function of a sorted column need not be sorted.
SELECT CAST(v AS text) AS t FROM (SELECT v FROM (SELECT v FROM a UNION ALL SELECT v FROM b) p ORDER BY v LIMIT 20) q ORDER BY t;
SELECT abs(v) AS n FROM (SELECT v FROM a ORDER BY v LIMIT 7) q ORDER BY n;
SELECT floor(v / 100.0) AS n, id FROM (SELECT v, id FROM a ORDER BY v, id LIMIT 7) q ORDER BY n, id;
SELECT log(0.5, x) AS n FROM (SELECT x FROM (VALUES (1.0), (2.0), (4.0)) p (x) ORDER BY x LIMIT 3) q ORDER BY n;
SELECT concat(s, t) AS n FROM (SELECT * FROM (VALUES ('a', 'z'), ('ab', 'a')) p (s, t) ORDER BY s, t LIMIT 2) q ORDER BY n;
SELECT CAST(x AS text) AS t FROM (SELECT x FROM (VALUES (9), (10), (-1)) p (x) ORDER BY x LIMIT 3) q ORDER BY t;
SELECT CAST(x AS bool) AS t FROM (SELECT CAST(x AS int) AS x FROM (VALUES (1), (0), (-1)) p (x) ORDER BY 1 LIMIT 3) q ORDER BY t;

-- A join does not append the order of one side to that of the other.
SELECT x.k, y.v FROM (SELECT k, v FROM b ORDER BY v LIMIT 5) y JOIN (SELECT k FROM a ORDER BY k LIMIT 7) x ON x.k = y.k ORDER BY x.k, y.v;
SELECT x.k, y.v FROM (SELECT k, v FROM b ORDER BY v LIMIT 5) y RIGHT JOIN (SELECT k FROM a ORDER BY k LIMIT 7) x ON x.k = y.k ORDER BY x.k, y.v;
SELECT x.k, y.v, y.k
  FROM (SELECT * FROM (VALUES (1, 7), (1, 3)) p (k, v) ORDER BY v LIMIT 2) y
  JOIN (SELECT * FROM (VALUES (1), (1), (2), (3), (4), (5), (6), (7)) p (k) ORDER BY k LIMIT 8) x
  ON x.k = y.k ORDER BY x.k, y.v;
SELECT x.k, y.v
  FROM (SELECT * FROM (VALUES (1, 7), (1, 3)) p (k, v) ORDER BY v LIMIT 2) y
  JOIN (SELECT n / 2 AS k FROM generate_series(2, 40) g (n) ORDER BY 1 LIMIT 30) x ON x.k = y.k ORDER BY x.k, y.v;

-- A constant of one side of an outer join is not constant once padded.
SELECT q.k FROM a LEFT JOIN (SELECT id, k FROM b WHERE k = 1) q ON a.id = q.id ORDER BY q.k NULLS FIRST, a.id;
SELECT q.one, a.id FROM a LEFT JOIN (SELECT id, 1 AS one FROM c) q ON a.id = q.id ORDER BY q.one NULLS FIRST, a.id;

-- The branches of a union may have different constants.
SELECT 2 AS part, id FROM b UNION ALL SELECT 1, id FROM c ORDER BY part, id;
SELECT part, id, row_number() OVER (ORDER BY part, id) FROM (SELECT 2 AS part, id FROM b UNION ALL SELECT 1, id FROM c) q;
SELECT part, count(*) FROM (SELECT 1 AS part FROM b UNION ALL SELECT 2 FROM c UNION ALL SELECT 1 FROM a) q GROUP BY part;

-- A running extreme or count is not always in order.
SELECT min(v) OVER (ORDER BY id DESC) AS m FROM a WHERE id < 6 ORDER BY m DESC NULLS LAST;
SELECT max(v) OVER (ORDER BY id DESC) AS m FROM a WHERE id < 6 ORDER BY m NULLS LAST;
SELECT count(*) OVER (PARTITION BY k ORDER BY id) AS n FROM a ORDER BY n;
SELECT count(*) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING) AS n FROM a ORDER BY n;

-- Equal projections on top of each other are each applied.
SELECT v + 1 AS v FROM (SELECT v + 1 AS v FROM (SELECT v + 1 AS v FROM (SELECT v + 1 AS v FROM (SELECT v + 1 AS v FROM b))));
SELECT id AS k, k AS id FROM (SELECT id AS k, k AS id FROM (SELECT id AS k, k AS id FROM c));

-- Set operations count duplicates.
SELECT k FROM a INTERSECT ALL SELECT k FROM b;
SELECT k FROM a EXCEPT ALL SELECT k FROM b;

-- Set operations compare in the wider type, and INTERSECT binds tighter.
SELECT k FROM a EXCEPT SELECT CAST(k AS float8) + 0.5 FROM b;
SELECT k FROM c UNION SELECT k FROM a INTERSECT SELECT k FROM b WHERE k = 1;

-- A recursive term may use columns that the result does not.
WITH RECURSIVE r (n, label) AS (SELECT 1, 10 UNION ALL SELECT n + 1, label * 2 FROM r WHERE n < 4) SELECT label FROM r;

-- A recursive term may bring NULLs and duplicates that the first did not.
WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT nullif(n + 1, 3) FROM r WHERE n IS NOT NULL) SELECT n, n IS NULL FROM r;
WITH RECURSIVE r (k, n) AS (SELECT k, min(id) FROM c GROUP BY k UNION ALL SELECT k, n + 2 FROM r WHERE n < 3) SELECT DISTINCT k FROM r;
WITH RECURSIVE r (n) AS (SELECT k FROM a UNION SELECT (n + 1) % 5 FROM r) SELECT n FROM r;

-- Each round of a recursion starts afresh.
WITH RECURSIVE r (n) AS (SELECT CAST(1 AS bigint) UNION ALL (SELECT a.id FROM a JOIN r ON a.id = r.n + 1)) SELECT n FROM r;
WITH RECURSIVE r (n) AS (SELECT CAST(1 AS bigint) UNION ALL (SELECT a.id FROM r JOIN a ON a.id > r.n ORDER BY a.id LIMIT 1)) SELECT n FROM r;
WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < (SELECT count(*) FROM c)) SELECT x.n, y.n FROM r x JOIN r y ON x.n < y.n;

-- A filter or an order on a recursion applies to its result only.
WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 5) SELECT n FROM r WHERE n > 2 ORDER BY n DESC;

-- Unnest drops empty lists, pads short ones, and is filtered afterwards.
SELECT e FROM (SELECT unnest(ARRAY[id, v]) AS e FROM b) q WHERE e > 3;
SELECT id FROM (SELECT id, unnest(CASE WHEN id > 3 THEN ARRAY[id, v] END) AS e FROM b) q GROUP BY id;
SELECT unnest(ARRAY[1, 2, 3]), unnest(ARRAY['p', 'q']);
SELECT unnest(ARRAY[id, v]) AS e FROM (SELECT * FROM b ORDER BY id LIMIT 5) q ORDER BY e LIMIT 4;

-- An aggregate in a correlated subquery has a value over no rows.
SELECT id, (SELECT CASE WHEN max(b.v) > 5 THEN 'high' ELSE 'low' END FROM b WHERE b.k = a.k) FROM a;
SELECT id, (SELECT regr_count(b.v, b.id) FROM b WHERE b.k = a.k) FROM a;
SELECT id, (SELECT count(*) FROM b WHERE b.k = a.k HAVING count(*) < 2) FROM a;

-- A correlated aggregate without groups, or with a total, always has a row.
SELECT id FROM a WHERE 0 IN (SELECT count(*) FROM b WHERE b.k = a.k);
SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.k = a.k GROUP BY ROLLUP (b.k));

-- A correlation that resembles the comparison of IN still counts.
SELECT id FROM a WHERE k IN (SELECT b.k FROM b WHERE b.k > a.k);

-- A subquery may read the table of its outer query under the same name.
SELECT id FROM a WHERE v > ANY (SELECT v FROM a WHERE id < 3);
SELECT id FROM a WHERE v = ANY (SELECT v FROM a WHERE id < 3);
SELECT id FROM a WHERE id <> ALL (SELECT id FROM a WHERE id > 2);

-- A scalar subquery has at most one row, and is run once.
SELECT id, (SELECT v FROM b) FROM a;
SELECT id, (SELECT v FROM b WHERE b.k = a.k) FROM a;
SELECT count(DISTINCT x) FROM (SELECT (SELECT random()) AS x FROM a) q;

-- A subquery under OR gives one row for each outer row.
SELECT id FROM a WHERE EXISTS (SELECT 1 FROM b WHERE b.k = a.k) OR v > 45;

-- A WITH query hides a table only in its own scope.
(WITH c AS (SELECT 70 AS id) SELECT id FROM c) UNION ALL SELECT id FROM c;
WITH c AS (SELECT id + 10 AS id FROM c) SELECT id FROM c;
WITH q AS (SELECT 1 AS n) SELECT n FROM (WITH q AS (SELECT n + 1 AS n FROM q) SELECT n FROM q) p UNION ALL SELECT n FROM q;

-- NOT IN is unknown beside a NULL, also for a constant or under a correlation.
SELECT id FROM a WHERE 4 NOT IN (SELECT k FROM b);
SELECT id FROM a WHERE CAST(NULL AS bigint) NOT IN (SELECT id FROM b);
SELECT id FROM a WHERE v NOT IN (SELECT b.v FROM b WHERE b.k = a.k);
SELECT id FROM a WHERE k NOT IN (SELECT b.k FROM b WHERE b.id < a.id);

-- A bare name in ORDER BY is an output, and in GROUP BY an input.
SELECT -v AS v FROM a ORDER BY v;
SELECT -v AS v FROM a ORDER BY v + 0;
SELECT k % 2 AS k, count(*) FROM a GROUP BY k;
SELECT k, sum(v) AS v FROM a GROUP BY k HAVING max(v) > 25;

-- Expressions that print alike are still different.
SELECT CAST(v AS text) AS t FROM b ORDER BY v;
SELECT sum((id + k) * v), sum(id + k * v) FROM a;
SELECT max(CAST(v AS text)), max(v) FROM (SELECT v FROM a UNION ALL SELECT v FROM b) q;
SELECT v - (id - k) AS x FROM a ORDER BY v - id - k, id;
SELECT DISTINCT k FROM a ORDER BY v;

-- A sample or an ordinality is not passed over.
-- refused: sampling is not supported
SELECT count(*) FROM a TABLESAMPLE BERNOULLI (0);
SELECT * FROM generate_series(5, 6) WITH ORDINALITY;
SELECT * FROM unnest(ARRAY[7, 8]) WITH ORDINALITY;
