-- Each call of random() is drawn once for each row, at the place where it is written.
-- Where an answer rests on chance, the other outcome is rarer than one in a billion.

CREATE TABLE e (id int8, k int8);
INSERT INTO e SELECT g, g % 40 FROM generate_series(1, 2000) g;
CREATE TABLE one (id int8);
INSERT INTO one VALUES (1);

-- A filter stays above an aggregate, a window, a join and an unnest.
SELECT DISTINCT count(*) FROM e GROUP BY k HAVING random() < 0.5;
SELECT DISTINCT c FROM (SELECT count(*) OVER (PARTITION BY k) c FROM e) x WHERE random() < 0.5;
SELECT count(*) < 40 FROM (SELECT DISTINCT k FROM e) x WHERE random() < 0.5;
SELECT count(*) BETWEEN 1 AND 1999 FROM one, e WHERE random() < 0.5;
SELECT count(*) BETWEEN 1 AND 1999 FROM one JOIN e ON random() < 0.5 AND e.id >= one.id;
SELECT count(*) BETWEEN 1 AND 1999 FROM (SELECT unnest(ARRAY(SELECT id FROM e))) x WHERE random() < 0.5;
-- refused: volatile
SELECT count(*) FROM one LEFT JOIN e ON random() < 0.5;

-- A correlated subquery runs for each row, also for rows that give it the same values.
SELECT count(DISTINCT p) > 1 FROM (SELECT (SELECT x.id FROM e x WHERE x.k = e.k ORDER BY random() LIMIT 1) p FROM e WHERE k = 1) z;
SELECT count(DISTINCT r) FROM e, LATERAL (SELECT random() r FROM one WHERE one.id = e.k) x;

-- A key is the select item that it names.
SELECT count(DISTINCT r), sum(n) FROM (SELECT floor(random() * 20) r, count(*) n FROM e GROUP BY r) x;
SELECT count(DISTINCT r) FROM (SELECT floor(random() * 20) r FROM e GROUP BY floor(random() * 20)) x;
SELECT max(q) < 0.2, max(p) > 0.2 FROM (SELECT 1 - random() p, random() q FROM e ORDER BY q LIMIT 50) x;
SELECT max(p) < 0.2 FROM (SELECT random() p FROM e ORDER BY random() LIMIT 50) x;

-- An operand is not drawn twice, nor a WITH query.
SELECT count(*) FROM generate_series(1, 1000) g WHERE floor(random() * 2) IN (0, 1);
SELECT count(*) FROM generate_series(1, 1000) g WHERE (random() * 10)::int <= 10 AND round(random()::numeric, 2) >= 0
    AND coalesce(random(), 0) < 1 AND abs(random() - 0.5) < 1 AND random() BETWEEN 0 AND 1 AND md5(random()::text) <> ''
    AND greatest(random(), 0.5) >= 0.5 AND now() - random() * interval '1 day' <= now()
    AND (ARRAY['a', 'b'])[1 + floor(random() * 2)::int] IS NOT NULL;
-- refused: volatile
SELECT count(*) FROM generate_series(1, 1000) g WHERE floor(random() * 2) = ANY (ARRAY[0, 1]);
WITH w AS (SELECT random() r) SELECT count(DISTINCT r) FROM (TABLE w UNION ALL TABLE w) u;
WITH RECURSIVE w AS (SELECT random() r),
    t(n, r) AS (SELECT 0, null::float8 UNION ALL SELECT n + 1, w.r FROM t, w WHERE n < 5) SELECT count(DISTINCT r) FROM t;
