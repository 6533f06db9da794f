-- Expressions that a parser or a simplifier can get wrong, and casts and comparisons between types.

CREATE TABLE t (id bigint, i int, j int, s text, ok bool, f float8, r real, d numeric(10,2), at timestamptz);
INSERT INTO t VALUES
  (1, 5, 0, 'a', true, 0.1, 0.1, 1.25, '2023-12-31 23:59:59.9999Z'),
  (2, 6, 3, 'a\b', false, 2.5, 16777216, 1.34, '2024-01-01 00:00:00Z'),
  (3, NULL, 2, NULL, NULL, NULL, NULL, NULL, NULL),
  (4, -7, NULL, 'A_c', true, -1.5, -1.5, -2.50, '1969-12-31 23:59:59.9995Z'),
  (5, 12, 12, '012', false, 1e300, 3, 0.00, '2024-06-01 12:00:00.0004Z');

-- IS DISTINCT FROM ends before AND and OR.
SELECT id FROM t WHERE ok IS NOT DISTINCT FROM false AND id = 2;
SELECT id FROM t WHERE i IS DISTINCT FROM 5 OR id = 1;

-- Other operators bind tighter than comparisons and looser than sums.
SELECT 1 << 2 + 1, 6 | 1 & 3, 8 >> 1 | 1;
SELECT 'n' || 1 + 2;
SELECT ~1 + 2;
SELECT 'ab' LIKE 'a' || '%', 'ab' ~ 'a' || 'b';
SELECT id, i > 5 IS NULL, NOT i IS NULL, i BETWEEN 1 AND 5 = true FROM t;
SELECT 5 # 3 + 1;

-- The caret raises to a power.
SELECT 2 ^ 3, 2 * 3 ^ 2, -2 ^ 2, 2 ^ 3 ^ 2;

-- A sign binds to the next operand only.
SELECT - 17 % 5 * 3, 2 - -3 * 4;
SELECT TIMESTAMPTZ '2024-01-10 00:00:00Z' + (INTERVAL '3 days' - INTERVAL '2 days' + INTERVAL '1 day');
SELECT TIMESTAMPTZ '2024-01-10 00:00:00Z' + - INTERVAL '1 day 2 hours';
SELECT TIMESTAMPTZ '2024-01-10 00:00:00Z' + INTERVAL '1 day' * 2;

-- Strings have escapes, and continue over lines.
SELECT E'a\tb\x41\101\u00e9\q', 'a\b', $x$it$s$x$;
SELECT U&'\0041\+01F600';
-- refused: string literal
SELECT E'\xC3\xA9';
-- refused: syntax error
SELECT U&'!0041' UESCAPE '!';
-- refused: syntax error
SELECT 'one'
  'two';

-- Numbers have exponents, bases and separators.
SELECT 1e3, 1.5E-2, .5, 5.;
SELECT 1_000;
SELECT 0x1F;
SELECT 0b101, 0o17;

-- Minus is not a bitwise complement.
SELECT id, -(i & j), -(i | j) FROM t;
SELECT x, x & -x, x | -x FROM (VALUES (12), (7)) q (x);

-- An identity does not hold for NULL.
SELECT id, i * 0, i % 1, i = i, power(f, 0), ok OR NOT ok, ok AND NOT ok FROM t;
SELECT id, i # i FROM t;

-- An identity does not hold for every value.
SELECT x % 1 FROM (VALUES (CAST(2.75 AS numeric(5, 2)))) q (x);
SELECT id, coalesce(d, 0) % 1 FROM t;
SELECT log(x, x) FROM (VALUES (-3.0), (2.0)) q (x);

-- Lists that are joined or intersected keep NULLs and columns.
SELECT id, i IN (1, 2, 3, 4) AND i IN (5, 6, 7, 8) FROM t;
SELECT id, i NOT IN (1, 2, 3, 4) OR i NOT IN (5, 6, 7, 8) FROM t;
SELECT id FROM t WHERE i IN (5, 6, 7, 8) AND i NOT IN (1, 2, 6, NULL);
SELECT id FROM t WHERE i IN (j, 1, 2, 3) AND i IN (12, 13, 14, 15);
SELECT id, i IN (5, NULL), i NOT IN (5, 1, 2, 3, NULL) FROM t;

-- Of several bounds on a column, the tightest holds.
SELECT id FROM t WHERE s = 'a' AND 'a' = s;
SELECT id FROM (SELECT * FROM t WHERE i > 5) q WHERE i >= 5;
SELECT id FROM t WHERE d >= 1.25 AND 1.25 < d;
SELECT id FROM t WHERE at >= '2024-01-01 00:00:00Z' AND '2024-01-01 00:00:00Z' < at;
SELECT id FROM t WHERE f * 0 = CAST(0 AS float8) AND f * 0 <> CAST('-0' AS float8);

-- A comparison sees the result of a cast that loses something.
SELECT id FROM t WHERE CAST(d AS numeric(10, 1)) = CAST(1.3 AS numeric(10, 1));
SELECT id FROM t WHERE CAST(d AS bigint) = 1;
SELECT id FROM t WHERE CAST(i AS text) = '012';
SELECT id FROM t WHERE CAST(at AS date) = DATE '2024-06-01';
SELECT id FROM t WHERE CAST(at AS timestamptz(3)) = TIMESTAMPTZ '2024-01-01 00:00:00Z';
SELECT id FROM t WHERE CAST(id * 100000 AS smallint) > CAST(0 AS smallint);

-- A comparison of a floor or of a year is one of a range.
SELECT id, floor(f) = 2, floor(f) <> -2, floor(f) > 0.5, floor(d) IS DISTINCT FROM 1, floor(d) IN (1, -3) FROM t;
SELECT id, extract(year FROM at) = 2023, extract(year FROM at) IS NOT DISTINCT FROM 2024, date_part('year', at) <= 1969 FROM t;

-- A pattern that matches anything is unknown for NULL.
SELECT id, s LIKE '%', s NOT LIKE '%%', s ILIKE '%' FROM t;
SELECT id, s ~ '.*', s !~ '.*', s ~ '' FROM t;

-- A simple regular expression or prefix has no wildcards of LIKE.
SELECT id, s ~ 'a\\b', s ~ '^a\\', s ~* '^A\\B$' FROM t;
SELECT id, s ~* '^a$', s ~ '^(a|012)$', s !~ '^a|c$', s ~ '^A_' FROM t;
SELECT id, starts_with(s, 'a_'), starts_with(s, 'a\'), starts_with(s, '%') FROM t;

-- SIMILAR TO and ESCAPE have their own wildcards.
SELECT id, s SIMILAR TO 'a%', s SIMILAR TO '_', s SIMILAR TO '0.2' FROM t;
SELECT id, s LIKE 'A!_c' ESCAPE '!' FROM t;
SELECT id, s LIKE 'a\b' ESCAPE '' FROM t;

-- A branch that is not taken is not evaluated.
SELECT id, CASE WHEN j <> 0 THEN i / j END, CASE WHEN j > 0 THEN i / j + 1 ELSE 0 END FROM t;
SELECT id, coalesce(i, 1 / j), coalesce(i, 1 / j) + 1 FROM t;
SELECT id, CASE WHEN j <> 0 THEN i / j > 1 ELSE false END FROM t;
SELECT id FROM t WHERE CASE WHEN s ~ '^[0-9]+$' THEN CAST(s AS int) > 5 ELSE false END;

-- A guard before AND or OR keeps rows from the condition after it.
SELECT id FROM t WHERE j <> 0 AND i / j > 0;
SELECT id, j = 0 OR i / j > 1 FROM t;

-- The first branch that matches wins, and NULL matches none.
SELECT id, CASE i WHEN NULL THEN 0 WHEN 5 THEN 1 WHEN 5 THEN 2 WHEN j THEN 3 ELSE 4 END FROM t;
SELECT id, CASE s WHEN 'a' THEN 1 WHEN 'a' THEN 2 WHEN NULL THEN 3 END, CASE WHEN ok THEN 'y' WHEN i > 5 THEN 'n' END = 'y' FROM t;

-- A volatile value is drawn once for each place where it is written.
SELECT count(*) FROM (SELECT x AS p, x AS q FROM (SELECT random() AS x FROM t) u) w WHERE p <> q;
SELECT count(*) FROM (SELECT random() AS p, random() AS q FROM t) u WHERE p = q;

-- The operand of coalesce is not drawn twice.
SELECT count(*) FROM generate_series(1, 300) g (n) WHERE coalesce(nullif(random() < 0.5, false), true) IS NULL;
SELECT count(coalesce(nullif(floor(random() * 2), 0), n)) FROM generate_series(1, 300) g (n);

-- A volatile WITH query is run once.
WITH q AS (SELECT random() AS x) SELECT count(*) FROM q p JOIN q r ON p.x = r.x;

-- Rows compare field by field, in three-valued logic.
SELECT id, (i, j) = (5, 0), (i, j) <> (3, 2), (i, j) < (6, 4) FROM t;
SELECT id, (i, j) IN ((5, 0), (3, 2)), (i, j) NOT IN ((6, NULL)) FROM t;
SELECT id, (i, j) IS NULL, (i, j) IS NOT NULL FROM t;

-- A quoted number beside a number is a number.
SELECT id, i < '10', f = '2.50', i IN ('05', '6'), d BETWEEN '1.3' AND '10' FROM t;

-- A float beside a decimal or an integer makes a double.
SELECT id, f > d FROM t;
SELECT id, r = 16777217, r = f, r + id FROM t WHERE id < 3;
SELECT coalesce(f, d) FROM t;

-- Decimals divide with enough digits, and round.
SELECT id, round(d / 3, 12), round(1 / nullif(d, 0), 12) FROM t;
SELECT CAST(2 AS numeric(38, 20)) / CAST(8 AS numeric(38, 0));
SELECT CAST('0.123456789012345678901234567890123' AS numeric(33, 33)) + 1000000;

-- Casts to decimals round, and fail if the value does not fit.
SELECT CAST('-1.2351' AS numeric(4, 3)), CAST(CAST(5.25 AS numeric(4, 2)) AS numeric(3, 1)), CAST(' 12 ' AS numeric(4, 1));
SELECT CAST('1.5e2' AS numeric(6, 1));
SELECT CAST(CAST(1.005 AS float8) AS numeric(5, 2));
SELECT CAST(999.96 AS numeric(4, 1));
SELECT CAST(0.123456789012345 AS numeric);

-- Decimals become the nearest float or integer.
SELECT CAST(CAST(47.5 AS numeric(38, 30)) AS float8) = 47.5, CAST(CAST(0.3 AS numeric(38, 25)) AS float8) = CAST('0.3' AS float8);
SELECT id, CAST(d AS int), CAST(r AS bigint) FROM t;
SELECT CAST(CAST('18446744073709551617' AS numeric(50, 0)) AS bigint);

-- Text is read with its spaces and short forms.
SELECT CAST(' 7 ' AS int), CAST('+7' AS bigint), CAST(' 1.5 ' AS float8), CAST('-inf' AS float8);
SELECT CAST('yes' AS bool), CAST(' OFF ' AS bool), CAST('t' AS bool), CAST('0' AS bool);

-- Values are written as text in the usual way.
SELECT id, CAST(f AS text), CAST(r AS text) FROM t;
SELECT CAST(CAST(x AS float8) AS text) FROM (VALUES ('3'), ('1e15'), ('0.00001'), ('Infinity')) q (x);
SELECT id, CAST(at AS text) FROM t;
SELECT id, concat(ok, i), s || ok FROM t;
SELECT CAST(ARRAY[1, NULL] AS text);

-- A cast to a length cuts.
SELECT CAST('abcdef' AS varchar(3));
-- refused: cast to text
SELECT CAST('abcdef' AS char(2));

-- Integers do not wrap.
SELECT -x FROM (VALUES (-9223372036854775807 - 1)) q (x);
SELECT id * 9223372036854775807 FROM t;
SELECT x / -1 FROM (VALUES (-9223372036854775807 - 1)) q (x);
SELECT x % -1 FROM (VALUES (-9223372036854775807 - 1)) q (x);
