-- A restore would put `note` ahead of `card` in both descendants.
CREATE TYPE mood AS ENUM ('a');
CREATE TABLE parent (id int);
CREATE TABLE child (card text, PRIMARY KEY (id)) INHERITS (parent);
CREATE TABLE grandchild (depth text) INHERITS (child);
ALTER TABLE parent ADD note text;
CREATE TABLE holder (id int PRIMARY KEY, one child, many child[]);
CREATE VIEW built AS SELECT ROW(0, 'CARD', 'NOTE')::child AS one;
INSERT INTO child (id, card, note) VALUES (1, 'CARD', 'NOTE');
INSERT INTO grandchild (id, card, depth, note) VALUES (2, 'CARD', 'DEPTH', 'NOTE');
INSERT INTO holder SELECT id, child, ARRAY[child] FROM ONLY child;

-- A partition with an order of its own.
CREATE TABLE parts (id int PRIMARY KEY, card text, note text) PARTITION BY RANGE (id);
CREATE TABLE part (note text, gone int, card text, id int NOT NULL);
ALTER TABLE part DROP gone;
ALTER TABLE parts ATTACH PARTITION part DEFAULT;
INSERT INTO parts VALUES (1, 'CARD', 'NOTE');

CREATE TABLE stored_elsewhere USING other_am AS SELECT 1 AS id, 'x' AS note;
CREATE TABLE tuned WITH (fillfactor = 70, toast.autovacuum_enabled = false) AS SELECT 1 AS id, 'x' AS note;
CREATE TABLE declared (note text) USING other_am WITH (toast.autovacuum_enabled = false);
SET default_table_access_method = other_am;
SELECT 1 AS id INTO stored_by_default;
RESET default_table_access_method;

CREATE AGGREGATE total(int) (sfunc = int4pl, stype = int);
CREATE AGGREGATE row_count(*) (sfunc = int8inc, stype = bigint, initcond = 0);
CREATE VIEW totals AS SELECT total(id), row_count(*) FROM parent
