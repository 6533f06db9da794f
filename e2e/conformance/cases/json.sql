CREATE TABLE notes (id int, body jsonb, replies jsonb[]);
INSERT INTO notes VALUES
  (1, '{"lang": "de", "to": ["ana", "bo"], "by": {"name": "cy"}}', ARRAY['{"lang": "fr"}', '{"lang": "it"}']::jsonb[]),
  (2, '{"lang": null}', ARRAY['{}']::jsonb[]),
  (3, '{"size": 36893488147419103232}', NULL),
  (4, '["lang", 2]', NULL),
  (5, NULL, NULL);

-- #> and #>> follow a path.
SELECT id FROM notes WHERE (body #>> '{lang}') = 'de';
SELECT id FROM notes WHERE body #>> '{to,-1}' = 'bo';
SELECT id, body #> '{by}', body #>> '{by,name}', body #>> ARRAY['to', '0'], body #>> '{1}' FROM notes;

-- A number of any size is a value, and so is null.
SELECT id, (body -> 'size') IS NULL, body ->> 'size', (body -> 'lang') IS NULL, (body ->> 'lang') IS NULL FROM notes;
SELECT id FROM notes WHERE (body -> 'size') IS NOT NULL;
SELECT id FROM notes WHERE (body ->> 'size')::numeric = 36893488147419103232;

-- An operator applies to all of its left side.
SELECT id, replies[1] ->> 'lang', coalesce(body, '{"lang": "en"}') ->> 'lang' FROM notes;
SELECT id FROM notes WHERE replies[2] ->> 'lang' = 'it';
SELECT id FROM notes WHERE lower(upper(body::text))::jsonb ->> 'lang' = 'de';

-- Containment and keys.
SELECT id FROM notes WHERE body @> '{"to": ["bo"]}';
SELECT id FROM notes WHERE body <@ '{"lang": null, "more": 1}';
SELECT id FROM notes WHERE body ? 'lang';
SELECT id FROM notes WHERE body ?| ARRAY['size', 'to'];
SELECT id FROM notes WHERE body ?& ARRAY['lang', 'to'];

-- Changing documents.
SELECT id, body || '{"lang": "es"}', body - 'lang', body #- '{0}' FROM notes;
UPDATE notes SET body = body - 'to' || '{"seen": true}' WHERE body -> 'to' ? 'ana';

-- Values as JSON and as text.
SELECT to_jsonb(timestamptz '2024-01-01 10:00:00.5Z'), to_jsonb(timestamp '2024-01-01'), to_jsonb('a'::bytea);
SELECT to_jsonb(ARRAY[1.5::numeric(4,2), NULL]), to_jsonb(ARRAY['{"a": 1}'::jsonb]), to_jsonb(ARRAY[timestamp '2024-01-01']);
SELECT concat(ARRAY[1], ARRAY[2]), concat(true, ARRAY[1]), array_to_string(ARRAY[true, false], ',');
SELECT array_sort(ARRAY[1, NULL, 2], true);
SELECT '{"a": 1}'::jsonb::text[];
-- refused: named_struct
SELECT to_jsonb(ROW(1, 2));
