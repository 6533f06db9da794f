CREATE TABLE orders (id int, buyer int, region int);
INSERT INTO orders VALUES (1, 10, 1), (2, 20, 2), (3, NULL, 3), (4, 40, 4), (5, 10, 5), (6, 60, 0);
CREATE TABLE blocked (buyer int, region int);
INSERT INTO blocked VALUES (10, 1), (10, 1), (NULL, 2), (70, 2), (40, 8);

-- NOT IN is unknown if the subquery has a NULL, wherever it stands.
SELECT id FROM orders WHERE buyer NOT IN (SELECT buyer FROM blocked);
SELECT id FROM orders WHERE buyer NOT IN (SELECT buyer FROM blocked) OR id = 6;
SELECT id FROM orders WHERE NOT (buyer IN (SELECT buyer FROM blocked) AND id > 1);
SELECT id FROM orders WHERE (buyer IN (SELECT buyer FROM blocked)) IS NULL;
SELECT id, buyer IN (SELECT buyer FROM blocked), buyer NOT IN (SELECT buyer FROM blocked) FROM orders;

-- Likewise with a constant on the left.
SELECT id FROM orders WHERE 99 NOT IN (SELECT buyer FROM blocked);
SELECT id FROM orders WHERE 99 NOT IN (SELECT buyer FROM blocked WHERE region <> 2);

-- Each outer row has its own NULLs, and even NULL is not in an empty subquery.
SELECT id FROM orders WHERE buyer NOT IN (SELECT buyer FROM blocked WHERE blocked.region > orders.region);
SELECT id FROM orders WHERE buyer NOT IN (SELECT buyer FROM blocked WHERE blocked.region = orders.region);
SELECT id FROM orders WHERE (buyer, region) NOT IN (SELECT buyer, region FROM blocked);

-- LIMIT and OFFSET apply for each outer row.
SELECT id FROM orders WHERE EXISTS (SELECT 1 FROM blocked WHERE blocked.buyer = orders.buyer OFFSET 1);
SELECT id FROM orders WHERE NOT EXISTS (SELECT 1 FROM blocked WHERE blocked.buyer = orders.buyer LIMIT 0);
SELECT id FROM orders WHERE buyer = (SELECT buyer FROM blocked WHERE blocked.region >= orders.region ORDER BY buyer LIMIT 1);
SELECT id, nearest.region FROM orders LEFT JOIN LATERAL
  (SELECT region FROM blocked WHERE blocked.region > orders.region ORDER BY region LIMIT 2) nearest ON true;

-- An aggregate without GROUP BY has a row even for no input.
SELECT id FROM orders WHERE EXISTS (SELECT count(*) FROM blocked WHERE blocked.buyer = orders.buyer);
SELECT id FROM orders WHERE NOT EXISTS (SELECT max(region) FROM blocked WHERE blocked.buyer = orders.buyer);
SELECT id FROM orders WHERE EXISTS (SELECT count(*) FROM blocked WHERE blocked.buyer = orders.buyer HAVING count(*) = 0);
SELECT id FROM orders WHERE 0 IN (SELECT count(*) FROM blocked WHERE blocked.buyer = orders.buyer);
SELECT id FROM orders WHERE (SELECT count(*) + 1 FROM blocked WHERE blocked.buyer = orders.buyer) = 1;

-- ANY and ALL, also over the outer table itself.
SELECT id FROM orders WHERE region >= ALL (SELECT region FROM orders);
SELECT id FROM orders WHERE region > ANY (SELECT region FROM orders);
SELECT id FROM orders WHERE buyer >= ALL (SELECT buyer FROM orders);
SELECT id FROM orders WHERE buyer < ALL (SELECT buyer FROM blocked WHERE false);

-- The ORDER BY of a subquery decides what its OFFSET skips.
SELECT max(region), count(*) FROM (SELECT * FROM orders ORDER BY id DESC OFFSET 4) rest;
SELECT id FROM orders WHERE region IN (SELECT region FROM orders ORDER BY id DESC OFFSET 4);

-- A subquery sees every query around it.
SELECT id FROM orders WHERE EXISTS (
  SELECT 1 FROM blocked WHERE EXISTS (SELECT 1 FROM orders other WHERE other.buyer = blocked.buyer AND other.id > orders.id));

-- A scalar subquery with several rows is an error.
SELECT id FROM orders WHERE region = (SELECT region FROM blocked WHERE blocked.buyer = orders.buyer);

-- 0 and -0 are equal, but a subquery can tell them apart.
CREATE TABLE gauges (id int, level float8);
INSERT INTO gauges VALUES (1, '0'), (2, '-0'), (3, '1.5'), (4, NULL), (5, 'NaN');
SELECT id FROM gauges g WHERE EXISTS (SELECT 1 FROM gauges WHERE level = g.level OFFSET 1);
SELECT id, (SELECT g.level::text FROM gauges WHERE id > g.id LIMIT 1) FROM gauges g;
SELECT id, (SELECT max(g.level::text || id) FROM gauges WHERE level = g.level) FROM gauges g;
SELECT id, (SELECT max(n) FROM (SELECT count(*) OVER () n FROM gauges WHERE level = g.level) w) FROM gauges g;
SELECT id, (SELECT min(g.levels::text || id) FROM gauges) FROM (SELECT id, ARRAY[level] levels FROM gauges) g;
SELECT g.id, x.sign FROM gauges g, LATERAL (SELECT max(g.level::text || id) sign FROM gauges) x;
SELECT id, (SELECT max(g.level)::text || id FROM gauges ORDER BY id LIMIT 1) FROM gauges g GROUP BY id;

-- Of two bounds on a column, neither may be dropped wrongly.
SELECT g.id FROM gauges g, orders WHERE g.id >= ALL (ARRAY[NULL::int, 1]);
SELECT g.id FROM gauges g, orders WHERE g.id >= NULL::int AND g.id >= 1;
SELECT g.id FROM gauges g, orders WHERE g.level > '-0'::float8 AND g.level >= 0;
SELECT g.id FROM gauges g, orders WHERE g.level = '-0'::float8 AND g.level = 0;
SELECT id FROM (SELECT g.id, NULL::int AS low FROM gauges g, orders) x WHERE id >= low AND id >= 1;
SELECT id FROM (SELECT g.id, 2 AS low FROM gauges g, orders) x WHERE id >= 2 AND low < id;
SELECT id FROM (SELECT g.id, 2 AS most FROM gauges g, orders) x WHERE id <= 2 AND most > id;
SELECT id FROM (SELECT g.id, 2 AS two FROM gauges g, orders) x WHERE id = 2 AND two = id;
SELECT g.id FROM gauges g JOIN orders o ON g.id = o.id AND g.id >= NULL::int AND g.id >= 1;
