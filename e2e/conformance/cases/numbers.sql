CREATE TABLE meters (id int, hits int, total bigint, amount numeric(38,18), ratio float8, price numeric(6,2));
INSERT INTO meters VALUES
  (1, 2000000000, 9223372036854775807, 70000000000000000000.25, 3.6, 2.50),
  (2, 5, 1, 70000000000000000000.25, -3.6, -2.50),
  (3, -2147483648, -9223372036854775808, 70000000000000000000.25, 2.5, 0.49),
  (4, NULL, 9223372036854775807, NULL, 3.5, NULL);

-- An integer that overflows is an error.
SELECT hits + hits FROM meters WHERE id = 1;
SELECT total + 1 FROM meters;
SELECT total * 2 FROM meters WHERE id = 3;
SELECT -total FROM meters;
SELECT abs(total) FROM meters;
SELECT total / -1 FROM meters;
SELECT CAST(total AS int) FROM meters;
SELECT CAST(ratio * 1e30 AS bigint) FROM meters;
SELECT id FROM meters WHERE total + total < 0;

-- An UPDATE that overflows changes nothing.
UPDATE meters SET hits = hits + hits;
UPDATE meters SET hits = hits + hits WHERE id = 1;
UPDATE meters SET total = total - 1;
UPDATE meters SET price = price * 10000;
UPDATE meters SET amount = amount + amount;
UPDATE meters SET hits = hits + hits WHERE id = 2;

-- Sums are wider than their terms.
SELECT sum(hits), sum(total) FROM meters WHERE id <> 2;
SELECT sum(total) > 9223372036854775807 FROM meters WHERE total > 0;
SELECT sum(amount), avg(amount) FROM meters;
SELECT id, sum(amount) OVER (ORDER BY id) FROM meters;
SELECT id FROM meters WHERE amount * 3 = (SELECT sum(amount) FROM meters);

-- So is arithmetic on decimals.
SELECT amount + amount, amount * 4, -amount - amount FROM meters;
SELECT CAST(max(amount + amount) AS text) LIKE '140000000000000000000.5%' FROM meters;
SELECT id FROM meters WHERE amount + amount > 140000000000000000000;

-- A cast to an integer rounds: halves of floats to even, and of decimals away from zero.
SELECT id, CAST(ratio AS int), ratio::bigint, ratio::real::smallint, price::int FROM meters;
SELECT 1.5::int, 2.5::int, (-0.5)::int, 2.5::float8::int;
SELECT id FROM meters WHERE CAST(ratio AS int) = 4;
SELECT id FROM meters WHERE price::int = -3;
UPDATE meters SET hits = ratio, total = price;

-- Several constants of a list take the type of a real. One alone does not.
SELECT 0.1::real IN (0.1, 0.2), 0.1::real NOT IN (0.1, 0.2, 3, 4, 5), 0.1::real IN (0.1);
-- refused: cannot be cast
SELECT 258::smallint::bytea;

-- The sum of what PostgreSQL types as `integer` is a `bigint`, which divides without a fraction.
SELECT 100 * sum(CASE WHEN hits > 9 THEN 1 ELSE 0 END) / 3, sum(1) / 3, sum(-1) / 3, sum(id + 1) / 3 FROM meters;
SELECT sum(coalesce(id, 0)) / 3, sum(greatest(id, 2)) / 3, sum(abs(id - 2)) / 3, sum(mod(id, 3)) / 3 FROM meters;
SELECT sum(n) / 4, sum(n::bigint) / 4, sum(n + 3000000000) / 4 FROM (VALUES (1), (2), (NULL)) v(n);

-- A sum of 32-bit integers is a bigint, so dividing it drops the fraction. A sum of bigints keeps the fraction.
SELECT sum(array_length(ARRAY[id], 1)) / 1000 FROM meters;
SELECT sum(cardinality(ARRAY[id])) / 1000 FROM meters;
SELECT sum(array_position(ARRAY[id], id)) / 1000 FROM meters;
SELECT sum(array_ndims(ARRAY[id])) / 1000 FROM meters;
SELECT sum((array_positions(ARRAY[id], id))[1]) / 1000 FROM meters;
SELECT sum(regexp_count(id::text, '.')) / 1000 FROM meters;
SELECT sum(regexp_instr(id::text, '.')) / 1000 FROM meters;
SELECT sum((ARRAY[1, 2])[1]) / 1000 FROM meters;
SELECT sum(((ARRAY[1, 2])[2:2])[1]) / 1000 FROM meters;
SELECT sum((array_append(ARRAY[1], 2))[2]) / 1000 FROM meters;
SELECT sum((ARRAY[1] || 2)[2]) / 1000 FROM meters;
SELECT sum((ARRAY[1] || ARRAY[2])[2]) / 1000 FROM meters;
SELECT sum((array_remove(ARRAY[1, 2], 1))[1]) / 1000 FROM meters;
SELECT sum((ARRAY[1, 2]::bigint[])[1]) / 1000 FROM meters;
SELECT sum(gcd(id, 4)) / 1000 FROM meters;
SELECT sum(lcm(id, 4)) / 1000 FROM meters;
SELECT sum(gcd(id::bigint, 4)) / 1000 FROM meters;
SELECT sum(DATE '2020-01-05' - DATE '2020-01-01') / 1000 FROM meters;
SELECT sum(n) / 1000 FROM (SELECT ntile(3) OVER (ORDER BY id) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT row_number() OVER () AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT generate_series(1, 3) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT generate_series(1, 3::bigint) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT unnest(ARRAY[1, 2]) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT max(id + 1) OVER () AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT bit_or(id + 1) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT min(id::bigint) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT mode() WITHIN GROUP (ORDER BY id + 1) AS n FROM meters) x;
SELECT sum(n) / 1000 FROM (SELECT (array_agg(id + 1 ORDER BY id))[1] AS n FROM meters) x;
SELECT sum(n) / 1000 FROM generate_series(1, 3) n;
SELECT sum(n) / 1000 FROM unnest(ARRAY[1, 2]) n;
SELECT sum(n) / 1000 FROM (SELECT grouping(id) AS n FROM meters GROUP BY ROLLUP (id)) x;
