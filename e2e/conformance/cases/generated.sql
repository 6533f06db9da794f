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
