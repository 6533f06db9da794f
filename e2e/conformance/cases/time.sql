CREATE TABLE visits (id int, at timestamptz);
INSERT INTO visits VALUES
  (1, '2026-01-15 17:00:00Z'),
  (2, '2026-01-15 17:00:07.25Z'),
  -- Around the hour that Chicago skips, and twice in the one that it repeats.
  (3, '2026-03-08 07:59:59Z'),
  (4, '2026-03-08 08:00:00Z'),
  (5, '2026-03-09 04:30:00Z'),
  (6, '2026-11-01 06:30:00Z'),
  (7, '2026-11-01 07:30:00Z'),
  (8, '2026-11-02 05:30:00Z'),
  (9, NULL);
CREATE TABLE ends (id int, at timestamptz, day date);
INSERT INTO ends VALUES (1, '0001-01-01 00:00:00Z', '0001-01-01'), (2, '9999-12-31 23:59:59.999999Z', '9999-12-31');

-- AT TIME ZONE makes an instant of a local time.
SELECT id FROM visits WHERE at = timestamp '2026-01-15 11:00:00' AT TIME ZONE 'America/Chicago';
SELECT id FROM visits WHERE at = timestamp '2026-11-01 01:30:00' AT TIME ZONE 'America/Chicago';
SELECT timestamp '2026-03-08 02:30:00' AT TIME ZONE 'America/Chicago';

-- And a local time of an instant.
SELECT id, at, at AT TIME ZONE 'UTC', at AT TIME ZONE 'America/Chicago' FROM visits;
SELECT at, at AT TIME ZONE 'UTC' FROM visits;
SELECT id, extract(hour FROM (at AT TIME ZONE 'America/Chicago')::timestamp) FROM visits;
SELECT id FROM visits WHERE extract(hour FROM (at AT TIME ZONE 'America/Chicago')::timestamp) = 1;
SELECT id FROM visits WHERE (at AT TIME ZONE 'America/Chicago')::date = date '2026-03-08';

-- Days start at local midnight, also when the clocks change.
SELECT id, date_bin(interval '1 day', at AT TIME ZONE 'America/Chicago', timestamp '2000-01-01') FROM visits;
SELECT id, date_trunc('day', at AT TIME ZONE 'America/Chicago') AT TIME ZONE 'America/Chicago' FROM visits;
SELECT id FROM visits WHERE date_bin(interval '1 day', at AT TIME ZONE 'America/Chicago', timestamp '2000-01-01') = timestamp '2026-11-01';

-- Intervals keep fractions of a second.
SELECT max(at) - min(at), extract(epoch FROM max(at) - min(at)) FROM visits WHERE id <= 2;
SELECT id FROM visits WHERE extract(epoch FROM at - timestamptz '2026-01-15 17:00:00Z') = 7.25;
SELECT max(at) - min(at) FROM ends;

-- to_char takes PostgreSQL's patterns.
SELECT id, to_char(at, 'YYYY-MM-DD HH24:MI:SS.MS'), to_char(at, 'Dy, FMDD Mon YY, HH12 AM') FROM visits;
SELECT id FROM visits WHERE to_char(at, 'YYYY-MM') = '2026-03';

-- Functions take every value that a column can hold.
SELECT id, date_trunc('month', at), date_trunc('year', day), date_trunc('second', at) FROM ends;
SELECT id, date_bin(interval '1 day', at, timestamptz '2000-01-01') FROM ends;
SELECT id, to_char(at, 'YYYY-MM-DD HH24:MI:SS.US'), to_char(day, 'YYYY DDD'), extract(year FROM at), at::date FROM ends;
SELECT id FROM ends WHERE date_trunc('day', at) = day;
SELECT id FROM ends WHERE date_bin(interval '1 hour', at, timestamptz '2000-01-01') = timestamptz '9999-12-31 23:00:00Z';
SELECT id FROM ends WHERE to_char(at, 'YYYY') = '9999';

-- A frame's offset cannot be negative.
SELECT id, count(*) OVER (ORDER BY at RANGE BETWEEN interval '1 day' PRECEDING AND CURRENT ROW) FROM visits;
SELECT id, count(*) OVER (ORDER BY at RANGE BETWEEN interval '-1 day' PRECEDING AND CURRENT ROW) FROM visits;
