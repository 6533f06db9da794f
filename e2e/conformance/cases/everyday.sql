-- Everyday statements of dashboards and reports.

CREATE TABLE events (id bigint, at timestamptz, level text, ms int, tags text[], extra jsonb, message text);
INSERT INTO events VALUES
    (1, '2026-03-08 06:59:30Z', 'info', 12, '{web,eu}', '{"user": {"id": 7}, "ok": true}', 'took id=42 ms'),
    (2, '2026-03-08 07:00:00Z', 'error', 250, '{web}', '{"user": {"id": 8}, "retry": null}', 'no id'),
    (3, '2026-03-08 07:04:10Z', 'info', 12, '{}', '[1, "a"]', 'id=7, id=8'),
    (4, '2026-03-09 03:30:00Z', NULL, NULL, NULL, NULL, NULL),
    (5, '2026-11-01 05:30:00Z', 'error', -40, '{db,NULL,web}', '{}', '');

SELECT mode() WITHIN GROUP (ORDER BY ms), mode() WITHIN GROUP (ORDER BY level) FROM events;
SELECT mode() WITHIN GROUP (ORDER BY level DESC) FROM events;
SELECT level, percentile_disc(0.5) WITHIN GROUP (ORDER BY ms) FROM events GROUP BY level;
SELECT percentile_disc(ARRAY[0, 0.5, 1]) WITHIN GROUP (ORDER BY ms) FROM events;
SELECT level, percentile_cont(ARRAY[0.25, 0.5]) WITHIN GROUP (ORDER BY ms) FROM events GROUP BY level;
SELECT percentile_cont(ARRAY[0.5, NULL]) WITHIN GROUP (ORDER BY ms) FROM events;
SELECT percentile_cont(ARRAY[0.5]) WITHIN GROUP (ORDER BY ms) FROM events WHERE id < 0;
SELECT percentile_disc(ARRAY[0.5, 2]) WITHIN GROUP (ORDER BY ms) FROM events;
SELECT count(DISTINCT (level, ms)) FROM events;

SELECT id, date_trunc('day', at, 'America/New_York'), date_trunc('hour', at, 'Asia/Kathmandu') FROM events;
SELECT id, age(at, timestamptz '2025-01-31 12:00') FROM events;
SELECT make_timestamptz(2026, 3, 8, 2, 30, 0, 'America/New_York'), make_timestamptz(2026, 11, 1, 1, 30, 0.25, 'America/New_York');
SELECT make_timestamptz(2026, 2, 30, 0, 0, 0);
SELECT make_timestamp(2026, 3, 4, 10, 20, 30.5);
SELECT id FROM events WHERE at >= '2026-03-08 07:00';
SELECT timestamp '2026-03-08 07:00', timestamptz '2026-03-08T07:00+02', date(at) FROM events;
SELECT minute, count(id)
FROM generate_series(timestamptz '2026-03-08 06:58', '2026-03-08 07:05', interval '1 minute') minute
LEFT JOIN events ON date_trunc('minute', at) = minute GROUP BY minute ORDER BY minute;

SELECT id, tag FROM events, unnest(tags) u(tag);
SELECT tag, n FROM events LEFT JOIN LATERAL unnest(tags) WITH ORDINALITY u(tag, n) ON true;
SELECT id, tags @> ARRAY['web'], tags <@ '{web,eu}', tags && ARRAY['db', 'eu'] FROM events;
SELECT id, extra @> '{"user": {"id": 7}}', extra ? 'retry' FROM events;
SELECT jsonb_build_object('id', id, 'tags', tags, 'extra', extra, 'at', at), json_build_array(level, ms) FROM events;
SELECT jsonb_build_object(level, 1) FROM events;
SELECT jsonb_build_object('a');
SELECT to_jsonb(tags), to_jsonb(message), to_jsonb(ms) FROM events;
SELECT to_jsonb(e) FROM (SELECT id, level FROM events) e;
SELECT level, jsonb_agg(ms ORDER BY id), jsonb_object_agg(id, message) FROM events GROUP BY level;
SELECT jsonb_agg(id), jsonb_object_agg(id, id) FROM events WHERE id < 0;
SELECT jsonb_set(extra, '{user,id}', '"x"'), jsonb_strip_nulls(extra) FROM events WHERE id <> 3;
SELECT r.* FROM jsonb_to_record('{"a": 1, "b": "x", "c": [1]}') r (a bigint, b text, c jsonb, d int);
SELECT r.* FROM jsonb_to_recordset('[{"a": 1}, {"a": null}, {}]') r (a bigint);
SELECT id, key, value FROM events, jsonb_each_text(extra) WHERE id <> 3 AND jsonb_typeof(extra) = 'object' AND id < 3;

SELECT id, substring(message FROM 'id=([0-9]+)'), substring(message FROM '[0-9]+') FROM events;
SELECT id, regexp_substr(message, '[0-9]+', 1, 2) FROM events;
SELECT id, sign(ms), mod(ms, 7), div(ms, 7), width_bucket(ms, 0, 100, 10), width_bucket(ms, 100, 0, 4) FROM events;
SELECT width_bucket(1, 0, 0, 10);
SELECT width_bucket(1, 0, 10, 0);
SELECT format('%s: %L', id, message), quote_ident(message), quote_literal(message) FROM events;
SELECT parse_ident('public."My Logs"'), pg_size_pretty(123456789::bigint), pg_size_pretty(10239::bigint);
SELECT unnest(tags), count(*) FROM events GROUP BY 1;
SELECT upper(unnest(tags)) AS tag, level, sum(ms), generate_series(1, 2) FROM events GROUP BY tag, level HAVING count(*) > 0;
SELECT jsonb_object_keys(extra), count(*) FROM events WHERE jsonb_typeof(extra) = 'object' GROUP BY 1;
