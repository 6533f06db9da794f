-- A condition keeps a LATERAL item or a subquery from the rows on which it would fail.

CREATE TABLE t (id int8, b int8, s text, j jsonb, l int8[]);
INSERT INTO t VALUES (1, 0, 'abc', '{"a": 1, "b": [1, 2]}', '{1,2}'), (2, 2, '12', '[1, "a", null]', '{}'),
    (3, 3, NULL, NULL, NULL), (4, NULL, '', '"x"', '{3,NULL}');
CREATE TABLE u (id int8);
INSERT INTO u VALUES (1), (3), (5);

SELECT id, x FROM t, jsonb_array_elements(j) x WHERE jsonb_typeof(j) = 'array';
SELECT id, x FROM t, unnest(string_to_array(s, ',')::int[]) x WHERE id = 2;
SELECT id, x FROM t LEFT JOIN LATERAL (SELECT 10 / b x) y ON x > 3 WHERE b <> 0;
SELECT t.id, x FROM u JOIN (t CROSS JOIN generate_series(1, 4, b) x) ON u.id = t.id WHERE b > 0;
-- A condition on a padded side applies only after the join.
SELECT u.id, x FROM u LEFT JOIN (t CROSS JOIN unnest(l) x) ON u.id = t.id WHERE b IS NULL;

SELECT id, CASE WHEN jsonb_typeof(j) = 'array' THEN (SELECT count(*) FROM jsonb_array_elements(j)) ELSE 0 END FROM t;
SELECT id, CASE b WHEN 0 THEN -1 WHEN (SELECT max(id / b) FROM u) THEN -2 ELSE (SELECT min(10 / b) FROM u) END FROM t;
SELECT id FROM t WHERE b = 0 OR 10 / b IN (SELECT id FROM u);
SELECT id FROM t WHERE b = 0 OR EXISTS (SELECT FROM u WHERE u.id / t.b > 1);
-- The same subquery outside the branch sees every row.
SELECT CASE WHEN b = 2 THEN (SELECT max(id + b) FROM u) END, (SELECT max(id + b) FROM u) FROM t;
SELECT CASE WHEN b = 2 THEN (SELECT max(id + b) FROM u) + sum((SELECT max(id + b) FROM u)) OVER () END FROM t;
SELECT CASE WHEN b > 0 THEN (SELECT max(id / b) FROM u) END, count(*) FROM t
    GROUP BY CASE WHEN b > 0 THEN (SELECT max(id / b) FROM u) END;

-- A NULL array holds nothing, and is held by nothing.
SELECT id FROM t WHERE l @> (SELECT array_agg(id) FROM u WHERE false);
SELECT id, l @> '{}', l && '{}', l <@ '{}', l @> NULL::int8[], array_cat(l, NULL) FROM t;
