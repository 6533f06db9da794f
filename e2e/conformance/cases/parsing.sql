CREATE TABLE runs (id int, passed boolean, expected boolean, final int, penalty int, name text);
INSERT INTO runs VALUES
  (1, true, true, 90, 5, 'aaa'),
  (2, false, true, 60, 20, '^a'),
  (3, NULL, true, 40, 0, 'a.c'),
  (4, false, NULL, 80, 10, 'abc'),
  (5, NULL, NULL, NULL, 1, '50%'),
  (6, true, false, 55, NULL, NULL);

-- IS DISTINCT FROM binds tighter than AND, OR and NOT, and looser than comparisons and arithmetic.
SELECT id FROM runs WHERE passed IS DISTINCT FROM true AND id = 3;
SELECT id FROM runs WHERE passed IS NOT DISTINCT FROM false OR id = 1;
SELECT id FROM runs WHERE id > 2 AND passed IS DISTINCT FROM expected AND id < 6;
SELECT id FROM runs WHERE NOT passed IS DISTINCT FROM expected AND id > 1;
SELECT id FROM runs WHERE passed IS DISTINCT FROM penalty > 4;
SELECT id FROM runs WHERE final IS NOT DISTINCT FROM penalty + 40 OR id = 5;

-- A column may be called final.
SELECT id FROM runs WHERE passed IS DISTINCT FROM expected AND final - penalty < 50;
SELECT id, final, final - penalty FROM runs ORDER BY final, id;
UPDATE runs SET final = final - penalty WHERE passed IS DISTINCT FROM expected AND final - penalty < 50;

-- A WITH query hides a table of its name, in any case.
WITH RUNS(n) AS (VALUES (7)) SELECT * FROM runs;
WITH runs AS (SELECT id + 10 AS id FROM runs) SELECT * FROM RUNS;
SELECT id FROM runs WHERE id IN (WITH Runs(id) AS (VALUES (2)) SELECT id FROM runs);
WITH kept AS MATERIALIZED (SELECT id FROM runs WHERE passed), lost AS NOT MATERIALIZED (SELECT id FROM runs WHERE NOT passed)
SELECT kept.id, lost.id FROM kept, lost;

-- ^ is a power, from left to right, and # is the exclusive or.
SELECT 3 ^ 2, 2 ^ 3 ^ 2, -2 ^ 2, 2 * 3 ^ 2, 6 # 3;
SELECT id FROM runs WHERE id ^ 2 = 16;

-- SIMILAR TO matches the whole text, and takes ^ and . literally.
SELECT id FROM runs WHERE name SIMILAR TO '^a';
SELECT id FROM runs WHERE name SIMILAR TO 'a.c';
SELECT id FROM runs WHERE name SIMILAR TO 'a|a_c';
SELECT id FROM runs WHERE name NOT SIMILAR TO '(a|b)+%';
SELECT id FROM runs WHERE name SIMILAR TO '[0-9]{2}#%' ESCAPE '#';

-- LIKE takes any escape character, or none.
SELECT id FROM runs WHERE name LIKE '%!%' ESCAPE '!';
SELECT id FROM runs WHERE name ILIKE 'A_C' ESCAPE '';

-- Result columns may have the same name, or none.
SELECT (SELECT min(id) FROM runs), (SELECT max(id) FROM runs);
SELECT id, id, id + 1, id + 1 FROM runs;

-- FETCH FIRST is a LIMIT.
SELECT id FROM runs ORDER BY id OFFSET 1 ROW FETCH FIRST 2 ROWS ONLY;
SELECT id FROM runs ORDER BY id DESC FETCH NEXT ROW ONLY;

-- Rows compare field by field, and a NULL decides only if no other field does.
SELECT id FROM runs WHERE (final, penalty) > (55, 0);
SELECT id FROM runs WHERE (final, penalty) <> (55, 1);
SELECT id FROM runs WHERE (final, penalty) NOT IN ((90, 5), (55, 3));

-- Words that only other dialects reserve.
CREATE TABLE words (id int8, "interval" int8, "cluster" int8, "view" int8, "sort" int8, "trim" int8, "struct" int8);
INSERT INTO words VALUES (1, 5, 2, 3, 4, 6, 7);
SELECT interval-1, interval + 1, interval FROM words WHERE interval > 1 ORDER BY interval;
SELECT id, cluster, view, sort, trim, struct FROM words;
