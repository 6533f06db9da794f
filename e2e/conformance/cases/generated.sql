-- Faults that the generator found, made small.

CREATE TABLE a (id int8, k int8, g int8, ok bool);
INSERT INTO a VALUES (1, 1, 1, true), (2, 2, 1, false), (3, NULL, 2, NULL), (4, 2, 3, true);

-- A sort key that repeats a correlated column.
SELECT id, (SELECT a.g FROM a b WHERE b.k = a.k ORDER BY 1 LIMIT 1) FROM a;
-- A condition on one reader of shared rows does not reach the others.
WITH q AS MATERIALIZED (SELECT id FROM a) SELECT p.id, q.id FROM q p LEFT JOIN q ON p.id = q.id AND false;
SELECT stddev_pop(DISTINCT k), stddev(DISTINCT g) FROM a;
SELECT id FROM a WHERE k NOT BETWEEN SYMMETRIC 3 AND g;
SELECT ((SELECT k FROM a WHERE id = 1) EXCEPT SELECT 7), 2 = ANY ((SELECT 1) UNION (SELECT 2));
SELECT id, g = 1 OR id / (g - 1) > 1, g <> 1 AND id / (g - 1) > 1, k = 1 OR id / (k - 1) > 1 FROM a;

-- Equal columns of a subquery are separate keys.
SELECT x, y, grouping(x, y), count(*) FROM (SELECT k AS x, k AS y FROM a) t GROUP BY CUBE (x, y);
SELECT x, y, count(*) FROM (SELECT 1 AS x, 1 AS y FROM a) t GROUP BY ROLLUP (x, y);
-- A grouped side of a join does not make its key the key of the join.
SELECT a.id FROM a JOIN LATERAL (SELECT DISTINCT max(id) FROM a b WHERE b.g <= a.id GROUP BY g, k) t ON true;
SELECT count(*) FROM (SELECT DISTINCT p.g, top FROM (
    SELECT d.g, a.k, max(a.id) AS top FROM (SELECT DISTINCT g FROM a) d, a GROUP BY d.g, a.k) p) t;
-- A function of the join key, in a filter above an outer join.
SELECT p.id FROM a p LEFT JOIN a q USING (id, k) WHERE -q.k = -2;
SELECT p.id FROM a p LEFT JOIN a q ON p.k = q.k WHERE CASE WHEN q.k > 1 THEN q.k END + 1 = 3;
-- Two window calls that differ only in constant sort keys.
SELECT max(g) OVER (ORDER BY 0.0), max(g) OVER (ORDER BY '{}'::jsonb) FROM a;

-- The hour that comes twice.
SELECT date_trunc(unit, t, 'America/New_York') FROM (VALUES ('minute'), ('hour'), ('day')) u(unit),
    (VALUES (timestamptz '2026-11-01 05:30:30'), (timestamptz '2026-11-01 06:30:30')) v(t);

CREATE TABLE wide (id int8, w numeric(38,0), e numeric(38,18), m int2);
INSERT INTO wide VALUES (1, -7777777777777777777777777777777777777, 1, 1), (2, 3, 3.125, -1),
    (3, 123456789012345679, 0.25, 16384);
SELECT w / 2, w / 1024.0, e / 2, id / 8.0 FROM wide;
SELECT avg(e), avg(w) FROM wide;
SELECT m << 1, m << 15, m << 17, m >> 17, m << 33 FROM wide;

SELECT interval '1:02.5', interval '-1:02.5', interval '1 1:02.5', interval '1:02', interval '1:02:03.5';
SELECT t, t SIMILAR TO '[a:]%', t SIMILAR TO '[a^]%', t SIMILAR TO '[]a]_', t SIMILAR TO '[[:alpha:]%]%',
    t ~ '[a&&b]', t ~ '[a~~b]', t ~ '[[]', t ~ '[^[:alpha:]&]', t ~ '[+--]'
    FROM (VALUES ('ab'), ('&'), ('~'), ('['), (']x'), ('%'), (',')) v(t);
-- refused: collating elements
SELECT 'a' ~ '[[.a.]]';
-- refused: comparing the elements
SELECT ARRAY[interval '1 day'] = ARRAY[interval '24 hours'];
-- refused: comparing the elements
SELECT ARRAY['1.0'::jsonb] @> ARRAY['1'::jsonb];
-- refused: aggregate of an outer query
SELECT (SELECT max((SELECT a.k)) FROM (VALUES (1)) b(y)) FROM a;

SELECT 'José' ~ '^[[:alpha:]]+$', 'É' ~ '[[:upper:]]', 'é1-' ~ '^[[:alnum:]-]+$', '{"a":1}' ~ '^{', 'aa' ~ '^a{2}$',
    regexp_replace(E'a\nb-', '[^-x]', 'y', 'gn'), 'foobar' SIMILAR TO '%#"o_b#"%' ESCAPE '#';
SELECT to_date('2024-01-02 23:00:00-05', 'YYYY-MM-DD HH24:MI:SSOF'), to_char(date '2024-01-10', 'DDSP'),
    to_timestamp('2024-01-02 03:04:05.123', 'YYYY-MM-DD HH24:MI:SS.US'), sign('NaN'::float8),
    make_date(-44, 3, 15) - make_date(1, 1, 1);
-- refused: DISTINCT ON
SELECT DISTINCT ON (id) id, unnest(ARRAY[1, 2]) FROM a ORDER BY id;
