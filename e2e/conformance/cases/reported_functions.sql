-- Functions at their edges: NULL, empty, zero, negative and extreme arguments, as constants and as columns.

CREATE TABLE w (id int, s text, p text, n int);
INSERT INTO w VALUES
  (1, 'abcabc', 'b', 2), (2, '', '', 0), (3, NULL, 'b', 1), (4, 'héé,x', ',', -2), (5, 'abc', NULL, NULL), (6, 'abc', '', 9);
CREATE TABLE l (id int, a bigint[], e bigint);
INSERT INTO l VALUES (1, '{1,2,1}', 1), (2, '{}', 1), (3, NULL, 1), (4, '{1,NULL,3}', NULL), (5, '{2,NULL}', 7);
CREATE TABLE m (id int, at timestamptz, day date);
INSERT INTO m VALUES
  (1, '1969-12-31 23:59:59.9993Z', '1969-12-31'), (2, '2021-01-03 10:20:30.5Z', '2021-01-03'),
  (3, '2024-02-29 00:00:00Z', '2024-02-29'), (4, NULL, NULL);
CREATE TABLE j (id int, doc jsonb);
INSERT INTO j VALUES
  (1, '{"n": -3, "x": -1.5, "list": [10, 20, 30], "inner": "{\"k\": 1}", "none": null, "text": "12"}'),
  (2, '["n", "x"]'), (3, '{"n": 123456789012345678901234567890}'), (4, NULL);

-- Pieces of text count characters, from either end.
SELECT id, left(s, n), right(s, n), substr(s, n), substr(s, n, 4), repeat(s, n), reverse(s) FROM w;
SELECT substr('abc', 2, -1);
SELECT substr('abc', -2147483647, 2147483647), left('abc', -2147483647), right('abc', -2147483647);

-- Substring takes a pattern.
SELECT substring('abc123' FROM '[0-9]+');
SELECT substring('a1b2' FROM '2');

-- Padding cuts, and may have nothing to pad with.
SELECT id, lpad(s, n, p), rpad(s, n, p), lpad(s, n), rpad(s, 8, 'éx') FROM w WHERE id <> 4;
SELECT id, lpad(s, n, p), rpad(s, n, p), lpad(s, n), rpad(s, n) FROM w;
SELECT lpad('abc', -1), rpad('abc', -1, 'x'), repeat('abc', -1);

-- An empty or NULL needle.
SELECT id, replace(s, p, '-'), strpos(s, p), starts_with(s, p), translate(s, p, ''), btrim(s, p) FROM w;
SELECT translate('abab', 'aab', 'xy'), replace('abc', '', '-'), position('' IN '');

-- Fields count from either end, but not from zero.
SELECT id, split_part(s, p, 1), split_part(s, p, -1), split_part(s, p, 2) FROM w;
SELECT split_part('a,b', ',', 0);

-- Overlay may start past the end, or step back.
SELECT overlay('abc' PLACING 'XY' FROM 2), overlay('abc' PLACING 'XY' FROM 9), overlay('héé' PLACING '' FROM 2 FOR 1);
SELECT overlay('abcdef' PLACING 'X' FROM 3 FOR -1);
SELECT overlay('abc' PLACING 'X' FROM 0);

-- Trimming takes spaces only, unless told otherwise.
SELECT trim(E' \ta\n '), ltrim('xyax', 'yx'), trim(TRAILING 'xy' FROM 'axyx');
SELECT trim(LEADING FROM '  a ');

-- Joining text skips NULLs, but not empty strings.
SELECT id, concat(s, p, n), concat_ws(p, s, NULL, '', 'z'), concat_ws('', s, p), s || p FROM w;

-- Characters and their codes.
SELECT id, ascii(s), octet_length(s), bit_length(s), md5(s), initcap(s) FROM w WHERE id <> 4;
SELECT initcap('o''neil x_y 1st'), ascii('é'), chr(128512);

-- Hexadecimal has the width of its type.
SELECT id, to_hex(n) AS narrow, to_hex(CAST(n AS bigint)) AS wide FROM w;

-- Base 64 is padded, and broken into lines.
SELECT encode(CAST('a' AS bytea), 'base64'), encode(decode('YQ==', 'base64'), 'hex');
SELECT encode(CAST(repeat('a', 60) AS bytea), 'base64');

-- Text is cast to bytes by its escapes.
SELECT encode(CAST('\x4142' AS bytea), 'hex');

-- Counting and finding matches of empty and NULL patterns.
SELECT id, regexp_count(s, p), regexp_instr(s, p), regexp_like(s, p) FROM w;
SELECT regexp_count('aaa', '^a', 2), regexp_count('abc', '', 9);
SELECT regexp_instr('abcabc', 'b', 1, 2), regexp_instr('ééb', 'b', 2);
SELECT regexp_instr('abcabc', 'bc', 1, 1, 1);

-- A replacement has backslashes, and no dollars.
SELECT regexp_replace('abc', '(b)', '[\1\1]'), regexp_replace('abab', 'A', '-', 'gi'), regexp_replace('abc', 'x*', '-', 'g');
SELECT regexp_replace('abc', 'b', '$5 or $x');
SELECT regexp_replace('abc', 'b', '<\&>');
SELECT regexp_replace('abc', '(b)', '\\1');
SELECT regexp_replace('abc', 'b', '-', '');
SELECT regexp_replace('abab', 'b', '-', 3);
SELECT id, regexp_replace(s, p, '-'), regexp_replace(s, '^(a).*$', '\1') FROM w;

-- A group that takes no part in a match is NULL.
SELECT regexp_match('ac', '(a)(b)?(c)');
SELECT id, regexp_match(s, 'b.'), regexp_match(s, p) FROM w;

-- A float rounds to even, and a decimal away from zero.
SELECT round(CAST(x AS float8)) AS f, round(CAST(x AS numeric(4, 1))) AS d FROM (VALUES ('0.5'), ('2.5'), ('-2.5'), ('3.5')) q (x);
SELECT round(2.5), round(1.005, 2), round(1234.5, -2), trunc(4.35, 2), trunc(-1234.5, -2), trunc(1.15, 2);
SELECT round(CAST(99.95 AS numeric(4, 2)), 1), ceil(CAST(9.5 AS numeric(2, 1))), floor(CAST(-9.5 AS numeric(2, 1)));
SELECT round(1.5, 400) = 1.5, round(1.5, -400), trunc(1.5, 400) = 1.5;

-- Rounding keeps the digits of large numbers.
SELECT round(9007199254740993, 0), round(9007199254740995, -1), trunc(CAST(9007199254740993 AS numeric(20, 0)));
SELECT trunc(9007199254740993, 0);

-- Logarithms work in double precision.
SELECT log(1000), log(2, 8), log(100.0), log10(CAST(1000 AS float8));
SELECT log(CAST(2 AS real)), ln(CAST(2 AS real)), sqrt(CAST(2 AS real)), exp(CAST(1 AS real));
SELECT log(CAST(2 AS numeric(5, 1)), CAST(0.3 AS numeric(5, 1))) < -1.7, log(id) FROM w;

-- An argument outside a function's domain is an error.
SELECT sqrt(-id) FROM w;
SELECT ln(id - 1) FROM w;
SELECT log(-id) FROM w;
SELECT asin(id) FROM w;
SELECT acosh(id - 1) FROM w;
SELECT power(-id, 0.5) FROM w;
SELECT power(id - 1, -1) FROM w;
SELECT factorial(-id) FROM w;
SELECT sin(CAST('Infinity' AS float8));

-- Whole-number functions do not wrap.
SELECT power(2, -1), power(2, 64), gcd(-12, 18), gcd(0, 0), lcm(-4, 6), lcm(0, 5), factorial(0), factorial(20);
-- refused: overflow
SELECT factorial(25);
SELECT lcm(9223372036854775807, 2);
SELECT gcd(-9223372036854775807 - 1, 0);
SELECT abs(-9223372036854775807 - 1);

-- The greatest and the least skip NULLs.
SELECT id, greatest(n, 1, NULL), least(s, p), nullif(n, 2.0), greatest(n, 0.5) FROM w;

-- A series ends at the end of its type, or is empty.
SELECT * FROM generate_series(9223372036854775805, 9223372036854775807, 2);
SELECT count(*) FROM generate_series(3, 1);
SELECT count(*) FROM generate_series(1, NULL);
SELECT * FROM generate_series(TIMESTAMPTZ '2024-01-31 00:00:00Z', TIMESTAMPTZ '2024-04-30 00:00:00Z', INTERVAL '1 month');

-- A series in the select list gives rows.
SELECT generate_series(1, 3);

-- An empty array has no dimensions.
SELECT id, array_length(a, 1), array_length(a, 2) FROM l;
SELECT id, array_ndims(a) FROM l;
SELECT id, cardinality(a) FROM l;
SELECT id, array_dims(a) FROM l;

-- Subscripts do not count from the end.
SELECT id, a[0], a[1], a[9], a[e] FROM l;
SELECT id, a[-1] FROM l;
SELECT id, a[2:9], a[0:1], a[3:2] FROM l;
SELECT id, a[-1:2] FROM l;

-- Removing and replacing take every match, and match NULLs.
SELECT id, array_remove(a, e) FROM l;
SELECT id, array_replace(a, e, CAST(0 AS bigint)) FROM l;

-- Searching an array matches NULLs, and may start anywhere.
SELECT id, array_position(a, e), array_positions(a, e) FROM l;
SELECT id, array_position(a, e, 2), array_position(a, e, 9), array_position(a, e, -1) FROM l;

-- Adding to a NULL array starts a new one.
SELECT id, array_append(a, e), array_prepend(e, a), a || e AS joined FROM l;
SELECT id, array_cat(a, a), a || CAST(NULL AS bigint[]) FROM l;

-- Membership in an array is three-valued, and containment never matches NULL.
SELECT id, e = ANY (a), 9 = ANY (a) FROM l;
SELECT id, e <> ALL (a), e > ALL (a), e < ANY (a) FROM l;
SELECT id, a @> a, a <@ CAST(ARRAY[1, 2] AS bigint[]) FROM l;
SELECT id, a && CAST(ARRAY[NULL, 9] AS bigint[]) FROM l;

-- Arrays compare and sort with NULL elements last.
SELECT id, a < CAST(ARRAY[1, 5] AS bigint[]), a = a FROM l;
SELECT id FROM l ORDER BY a DESC NULLS LAST;
SELECT id, array_sort(a), array_reverse(a) FROM l;

-- Arrays to text and back.
SELECT id, array_to_string(a, ','), array_to_string(a, ',', '*'), array_to_string(a, NULL) FROM l;
SELECT id, string_to_array(s, p), string_to_array(s, 'b', 'a') FROM w;

-- Times before 1970 are cut downwards.
SELECT id, date_trunc('milliseconds', at) FROM m;
SELECT id, date_trunc('millisecond', at), date_trunc('second', at), date_trunc('week', at), date_trunc('quarter', at) FROM m;
SELECT date_trunc('millisecond', TIMESTAMPTZ '1969-12-31 23:59:59.9993Z');
SELECT id, date_bin(INTERVAL '7 hours', at, TIMESTAMPTZ '2001-01-01 00:00:00Z'), CAST(at AS date) FROM m;

-- Times far from the present can be cut.
SELECT date_trunc('month', TIMESTAMPTZ '1500-05-17 00:00:00Z'), date_trunc('day', TIMESTAMPTZ '9000-05-17 10:00:00Z');
SELECT id, date_trunc('decade', at), date_trunc('century', at) FROM m;

-- Seconds have their fraction, and weeks follow ISO.
SELECT id, extract(second FROM at), extract(milliseconds FROM at) FROM m;
SELECT id, extract(week FROM at), extract(dow FROM at), extract(doy FROM day), extract(epoch FROM day), extract(microseconds FROM at) FROM m;
SELECT id, extract(isodow FROM day), extract(isoyear FROM day) FROM m;
SELECT id, extract(century FROM at), extract(decade FROM at) FROM m;

-- The parts of an interval.
SELECT extract(epoch FROM INTERVAL '1 year');
SELECT extract(month FROM INTERVAL '14 months'), extract(hour FROM INTERVAL '30 hours'), extract(minute FROM INTERVAL '90 minutes');
SELECT id, extract(day FROM at - TIMESTAMPTZ '2021-01-01 00:00:00Z'), extract(hour FROM at - TIMESTAMPTZ '2021-01-01 00:00:00Z') FROM m;

-- Intervals compare with a month of thirty days, and a day of twenty-four hours.
SELECT INTERVAL '1 month' = INTERVAL '30 days', INTERVAL '1 day' < INTERVAL '25 hours', INTERVAL '1 month' < INTERVAL '40 days';
SELECT count(DISTINCT x) FROM (VALUES (INTERVAL '1 day'), (INTERVAL '24 hours')) q (x);
SELECT id, at - TIMESTAMPTZ '2021-01-01 00:00:00Z' > INTERVAL '1 month' FROM m;

-- Intervals are read in each spelling.
SELECT TIMESTAMPTZ '2024-01-01 00:00:00Z' + CAST(x AS interval) FROM (VALUES ('1.5 months'), ('.5 days'), ('-1 day +2 hours'), ('1.55 years'), ('5')) q (x);
SELECT TIMESTAMPTZ '2024-01-01 00:00:00Z' + CAST(x AS interval) FROM (VALUES ('01:30'), ('2 days ago'), ('P1DT2H')) q (x);
SELECT TIMESTAMPTZ '2024-01-01 00:00:00Z' + INTERVAL '1.5' DAY;

-- A date plus an interval is a time, and a difference of dates is a number.
SELECT id, CAST(day + INTERVAL '36 hours' AS timestamptz) FROM m;
SELECT id, day - DATE '2021-01-01', day + 1, CAST(day + INTERVAL '1 year' AS date) FROM m;

-- Zones convert in both directions, and through changes of the clock.
SELECT id, CAST(CAST(at AT TIME ZONE 'Asia/Tokyo' AS date) AS text), CAST(at AT TIME ZONE 'Asia/Tokyo' AS timestamp) = TIMESTAMP '2024-02-29 09:00:00' FROM m;
SELECT extract(epoch FROM TIMESTAMP '2024-01-01 12:00:00' AT TIME ZONE '+03:00');
SELECT extract(epoch FROM TIMESTAMP '2024-03-31 02:30:00' AT TIME ZONE 'Europe/Paris');
SELECT extract(epoch FROM TIMESTAMP '2024-10-27 02:30:00' AT TIME ZONE 'Europe/Paris');
-- refused: write TIMESTAMPTZ
SELECT extract(hour FROM TIMESTAMP '2024-01-01 12:00:00+05');

-- Times are built from parts, and read and written by patterns.
SELECT to_timestamp(1.5), to_timestamp(-1), make_date(2024, 2, 29);
SELECT make_date(2023, 2, 29);
SELECT to_date('03/02/2021', 'DD/MM/YYYY'), to_timestamp('2021-02-03 04', 'YYYY-MM-DD HH24');
SELECT id, to_char(day, 'YYYY/MM/DD') FROM m;
SELECT TIMESTAMPTZ '2024-01-01 00:00:00.0000006Z';

-- Numbers in JSON may be negative or large.
SELECT id, CAST(doc ->> 'n' AS numeric(38, 0)), CAST(doc ->> 'x' AS float8) FROM j;
SELECT CAST(doc -> 'n' AS bigint), CAST(doc -> 'x' AS float8) FROM j WHERE id = 1;
SELECT CAST(doc ->> 'x' AS bigint) FROM j WHERE id = 1;

-- A string that holds JSON is a string until it is cast.
SELECT id, doc -> 'inner' ->> 'k' FROM j;
SELECT id, CAST(doc ->> 'inner' AS jsonb) ->> 'k' FROM j;

-- JSON arrays count from either end, and its null is a value.
SELECT id, doc -> 'list' ->> -1, doc ->> 0, doc -> 'list' ->> 5 FROM j;
SELECT id, (doc -> 'none') IS NULL, (doc ->> 'none') IS NULL FROM j;
SELECT id, doc ? 'n' FROM j;

-- A pattern may end by taking the rest of the text, or only seem to.
SELECT id, regexp_replace(s, '^([a-b]+).*$', '<\1|\&>'), regexp_replace(s, 'b.*', '-', 'g'), regexp_replace(s, '.*', '-', 'g') FROM w;
SELECT regexp_replace('a..b', 'a\.*', '-'), regexp_replace('xay', 'a|b.*', '-'), regexp_replace(E'ab\nab', 'a.*$', '-', 'gn');
SELECT regexp_replace('abab', '(x)?b.*$', '[\1]', 1, 1), regexp_replace('abab', 'b.*', '-', 1, 2), regexp_replace('abab', 'a.*', '-', 2);

-- Sums and distinct counts of integers, by group and without.
SELECT id % 2, sum(n), avg(n), count(DISTINCT n), count(DISTINCT n) FILTER (WHERE id > 3), count(n) FROM w GROUP BY 1;
SELECT id % 2, count(DISTINCT n) FROM w WHERE id <> 5 GROUP BY 1;
SELECT count(DISTINCT s) FROM w;
SELECT count(DISTINCT s), sum(n) FROM w WHERE id > 9;
SELECT sum(x)::text, avg(x) FROM (VALUES (9223372036854775807), (9223372036854775807), (NULL), (-1)) AS v (x);
