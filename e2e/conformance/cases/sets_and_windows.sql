CREATE TABLE stock (id int, item int, shelf text, weight float8);
INSERT INTO stock VALUES (1, 1, 'a', 0), (2, 1, 'b', 50), (3, 1, 'a', 100), (4, NULL, 'b', 300), (5, NULL, NULL, NULL), (6, 5, 'a', 300);
CREATE TABLE sold (item int);
INSERT INTO sold VALUES (1), (1), (NULL), (8);

-- EXCEPT ALL and INTERSECT ALL count repeats, also of NULL.
SELECT item FROM stock EXCEPT ALL SELECT item FROM sold;
SELECT item FROM sold EXCEPT ALL SELECT item FROM stock;
SELECT item FROM stock INTERSECT ALL SELECT item FROM sold;
SELECT id FROM stock WHERE item IN (SELECT item FROM stock EXCEPT ALL SELECT item FROM sold);
SELECT id FROM stock WHERE id = (SELECT count(*) FROM (SELECT item FROM stock INTERSECT ALL SELECT item FROM sold) common);

-- Joining two lists keeps the unknown result for NULL.
SELECT id FROM stock WHERE item NOT IN (1, 2, 3, 4) OR item NOT IN (5, 6, 7, 8);
SELECT id FROM stock WHERE NOT (item IN (1, 2, 3, 4) AND item IN (5, 6, 7, 8));
SELECT id FROM stock WHERE item IN (1, 5, 6, 7) AND item NOT IN (1, 2, 3, NULL);
SELECT id, item IN (1, 2, 3, 4) AND item IN (5, 6, 7, 8) FROM stock;

-- ORDER BY in an aggregate adds no argument.
SELECT count(id + 0 ORDER BY item), count(id ORDER BY item), sum(id ORDER BY item) FROM stock;
SELECT shelf, count(id ORDER BY item) FROM stock GROUP BY shelf;
SELECT id FROM stock WHERE id = (SELECT count(id + 0 ORDER BY item) FROM stock);

-- A window has the clauses of the one that it extends.
SELECT id, count(*) OVER (by_shelf ORDER BY id) FROM stock WINDOW by_shelf AS (PARTITION BY shelf);
SELECT id, sum(id) OVER (in_order ROWS 1 PRECEDING), rank() OVER in_order FROM stock
WINDOW by_shelf AS (PARTITION BY shelf), in_order AS (by_shelf ORDER BY id);
SELECT id FROM stock WHERE id IN (
  SELECT id FROM (SELECT id, row_number() OVER (w ORDER BY id) AS n FROM stock WINDOW w AS (PARTITION BY shelf)) numbered WHERE n = 1);

-- EXCLUDE takes rows out of a frame.
SELECT id, sum(id) OVER (ORDER BY item RANGE UNBOUNDED PRECEDING EXCLUDE CURRENT ROW),
  sum(id) OVER (ORDER BY item GROUPS BETWEEN 1 PRECEDING AND 1 FOLLOWING EXCLUDE GROUP),
  sum(id) OVER (ORDER BY item RANGE CURRENT ROW EXCLUDE TIES)
FROM stock;

-- Percentiles interpolate at full precision.
SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY weight) = 95 FROM stock WHERE id <= 3;
SELECT percentile_cont(0.3333333) WITHIN GROUP (ORDER BY weight) FROM stock;
SELECT id FROM stock WHERE weight + 45 = (SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY weight) FROM stock WHERE id <= 3);

-- The column that a full join merges comes from whichever side has it.
SELECT item FROM stock FULL JOIN sold USING (item);

-- Windows that have the same keys, split otherwise between PARTITION BY and ORDER BY.
SELECT id, rank() OVER (PARTITION BY item), rank() OVER (ORDER BY item) FROM stock WHERE item IS NOT NULL;
SELECT id, row_number() OVER (PARTITION BY item ORDER BY id), row_number() OVER (PARTITION BY item, id) FROM stock;

-- A join key that is computed from two tables.
SELECT count(*) FROM stock a JOIN (stock b CROSS JOIN stock c) ON a.id = b.id + c.id;
SELECT count(*) FROM stock a CROSS JOIN stock b CROSS JOIN stock c JOIN stock d ON d.id = b.id + c.id AND d.id = a.id;
SELECT count(*) FROM stock a LEFT JOIN stock b
  ON CASE WHEN (SELECT true FROM sold GROUP BY ()) THEN NULL ELSE b.item END = (SELECT a.item FROM sold LIMIT 1);
