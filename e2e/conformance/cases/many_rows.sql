-- Enough rows for the paths that small tables never take: dictionaries, cached columns, granules and bypassed grouping.
-- A column enters the cache when it is read a second time, so each is used by several statements.

CREATE TABLE big (
  id int, at timestamptz, level text, host text, path text, status int, small smallint, visitor bigint, wide bigint,
  took float8, price numeric(8,2), day date, doc jsonb
);
INSERT INTO big SELECT
  n,
  timestamptz '1969-12-20 00:00:00Z' + n * interval '317 s',
  (ARRAY['info', 'info', 'warn', 'error', '', NULL])[n * 7 % 11 % 6 + 1],
  'host-' || n * 31 % 97,
  CASE WHEN n % 53 > 0 THEN '/' || (ARRAY['Shop', 'café', 'api'])[n % 3 + 1] || '/' || md5((n % 9000)::text) END,
  nullif((ARRAY[200, 200, 0, 404, 500, 503, 1])[n * 13 % 7 + 1], 1),
  n / 2500 - 2,
  nullif(n::bigint * n % 8191, 4) - 4000,
  (n::bigint * 2654435761 % 4099 - 2000) * 4000000000000000,
  CASE n % 401 WHEN 0 THEN NULL WHEN 1 THEN '-0' ELSE (n * 17 % 1000) / 8.0::float8 END,
  n * 3 % 700 / 100.0,
  date '2024-02-01' + n * 5 % 400,
  jsonb_build_object('region', 'r' || n % 4, 'n', n % 9)
FROM generate_series(1, 12000) AS n;

-- Conditions on dictionaries, alone and several at once.
SELECT count(*), sum(id) FROM big WHERE level = 'error';
SELECT count(*), sum(id) FROM big WHERE level <> 'info' AND status >= 404 AND small < 2;
SELECT count(*), sum(id) FROM big WHERE level IS NULL OR status IN (0, 503);
SELECT count(*), sum(id) FROM big WHERE host LIKE '%-1_' AND NOT status BETWEEN 1 AND 404 AND price > 3;
SELECT count(*), sum(1000 / status) FROM big WHERE status <> 0 AND level > '' AND 1000 / status > 1;
SELECT sum(1000 / status) FROM big WHERE level = 'warn';
SELECT count(*), min(id) FROM big WHERE day >= '2025-01-01' AND host <> 'host-5';

-- Searches through many texts at once.
SELECT count(*), sum(id) FROM big WHERE path LIKE '%é/a%';
SELECT count(*), sum(id) FROM big WHERE path NOT LIKE '%0/%';
SELECT count(*), sum(id) FROM big WHERE path ILIKE '%CAFÉ/_B%';
SELECT count(*), sum(id) FROM big WHERE path NOT ILIKE '%shop%';
SELECT id FROM big WHERE path = '/Shop/' || md5('3') ORDER BY id;
SELECT regexp_replace(path, '^/([^/]+)/(.).*$', '\2\1') AS folder, count(*) FROM big GROUP BY 1;

-- Aggregates without GROUP BY.
SELECT count(*), count(level), count(status), count(took), sum(status), avg(small), sum(wide)::text, avg(wide) FROM big;
SELECT min(at), max(at), min(visitor), max(visitor), min(price), max(day) FROM big;
SELECT min(at), max(visitor), max(status) FROM big WHERE id > 5000;
SELECT min(level), max(host), min(path), max(took), min(status) FILTER (WHERE status > 0) FROM big WHERE small = 0;
SELECT count(DISTINCT visitor), count(DISTINCT wide), count(DISTINCT level), count(DISTINCT status) FROM big;
SELECT count(DISTINCT path) FROM big;
SELECT count(DISTINCT host) FROM big WHERE id % 97 < 9;
SELECT percentile_cont(0.95) WITHIN GROUP (ORDER BY took), percentile_cont(0.5) WITHIN GROUP (ORDER BY status) FROM big;

-- Few groups, by one key and by several.
SELECT level, count(*), count(status), sum(status), avg(visitor), min(host), max(took) FROM big GROUP BY 1;
SELECT level, status, small, count(*), sum(price) FROM big GROUP BY 1, 2, 3;
SELECT host, day, count(*), sum(visitor) FILTER (WHERE status = 200) FROM big WHERE level <> '' GROUP BY 1, 2;
SELECT date_trunc('day', at), level, count(*) FROM big GROUP BY 1, 2;
SELECT extract(isodow FROM at), extract(hour FROM at), extract(week FROM at), count(*) FROM big GROUP BY 1, 2, 3;
SELECT extract(minute FROM at), extract(year FROM at), count(*) FROM big GROUP BY 1, 2;
SELECT doc ->> 'region', status / 100, count(*) FROM big GROUP BY 1, 2;
SELECT took, count(*) FROM big WHERE took > 0 GROUP BY 1;
SELECT host, count(DISTINCT visitor) FROM big GROUP BY 1;
SELECT level, count(DISTINCT wide), count(DISTINCT status) FILTER (WHERE small > 0), count(*) FROM big GROUP BY 1;
SELECT level, percentile_cont(0.9) WITHIN GROUP (ORDER BY took DESC) FILTER (WHERE status = 500) FROM big GROUP BY 1;

-- So many groups that the first phase passes rows on ungrouped.
SELECT path, count(*), sum(status), avg(took), count(DISTINCT small), min(level) FROM big GROUP BY 1;
SELECT id / 2, wide, sum(visitor) FILTER (WHERE level = 'info'), percentile_cont(0.5) WITHIN GROUP (ORDER BY took)
  FROM big GROUP BY 1, 2;

-- Top rows, where the first key ties in many granules.
SELECT id, path FROM big ORDER BY status DESC NULLS LAST, at DESC LIMIT 7;
SELECT id, path FROM big ORDER BY level NULLS FIRST, visitor DESC NULLS LAST, id LIMIT 20 OFFSET 30;
SELECT id, doc FROM big WHERE host = 'host-7' ORDER BY small DESC, took, id LIMIT 5;
SELECT id, path FROM (SELECT *, row_number() OVER (PARTITION BY level, status ORDER BY visitor, id) AS place FROM big) AS ranked
  WHERE place <= 2;
SELECT id FROM big WHERE status = 503 AND level = 'warn' AND small = 1;
