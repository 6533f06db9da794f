-- The values that UPDATE stores.

CREATE TABLE t (id int8, n int4, price numeric(8,2), ok bool, b bytea, doc jsonb, tags text[]);
INSERT INTO t VALUES (1, 1, 1.5, true, '\x00', '{"a": null}', '{x}'), (2, NULL, NULL, NULL, NULL, NULL, NULL);

UPDATE t SET b = 'abcd';
UPDATE t SET b = '\x0102';
UPDATE t SET n = ' 12 ', price = '1.005', ok = 'off';
UPDATE t SET tags = '{a,"b c",NULL}';
UPDATE t SET tags = '{}';
UPDATE t SET doc = '{"b": [1]}';
UPDATE t SET n = NULL, b = NULL, doc = NULL, tags = NULL;
UPDATE t SET n = '';
UPDATE t SET n = 'NA';
UPDATE t SET doc = 'None';
-- refused: write NULL
UPDATE t SET doc = doc -> 'a';
