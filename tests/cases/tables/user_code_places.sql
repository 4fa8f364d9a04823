-- A call with constant arguments is run by whoever plans a query, and the others for each row.
CREATE TABLE indexed (id int PRIMARY KEY, n int);
CREATE INDEX ON indexed ((look('index expression', n) + look('index expression', 1)));
CREATE INDEX ON indexed (n) WHERE look('index predicate', n) > look('index predicate', 0);
CREATE INDEX ON indexed (n public.watched_ops);

CREATE TABLE measured (id int, n int);
CREATE STATISTICS measures ON (n + look('statistics', 1)) FROM measured;

CREATE TABLE checked (id int PRIMARY KEY, n int CHECK (look('check', n) > look('check', 0)));

CREATE DOMAIN seen AS int CHECK (look('domain', VALUE) > 0);
CREATE DOMAIN listed AS int CHECK (look('array in a default', VALUE) > 0);
CREATE DOMAIN shown AS int CHECK (look('array in a view', VALUE) > 0);
CREATE DOMAIN loose AS int;
CREATE TYPE boxed AS (content seen);
CREATE TABLE typed (id seen PRIMARY KEY, n loose, many listed[] DEFAULT '{1,2}', box boxed DEFAULT '(1)');
CREATE VIEW constants AS SELECT '{1,2}'::shown[] AS many;
CREATE FUNCTION first_of(many listed[] DEFAULT '{1}') RETURNS int RETURN many[1];

CREATE TABLE computed (
    id int PRIMARY KEY,
    n int,
    derived int GENERATED ALWAYS AS (look('generated column', n) + look('generated column', 1)) STORED,
    given int DEFAULT look('default', 1)
);

CREATE TABLE parted (id int, n int) PARTITION BY RANGE ((look('partition key', id) + look('partition key', 0)));
CREATE TABLE parted_low PARTITION OF parted FOR VALUES FROM (MINVALUE) TO (look('partition bound', 3));
CREATE TABLE parted_rest PARTITION OF parted DEFAULT;
CREATE TABLE bounded (id seen, n int) PARTITION BY RANGE (id);
CREATE TABLE bounded_all PARTITION OF bounded FOR VALUES FROM (1) TO (MAXVALUE);

CREATE TABLE fired (id int PRIMARY KEY, n int);
CREATE TRIGGER plain BEFORE INSERT OR UPDATE ON fired FOR EACH ROW EXECUTE FUNCTION fire('trigger');
CREATE TRIGGER always BEFORE INSERT OR UPDATE ON fired FOR EACH ROW
    WHEN (look('trigger condition', 1) > 0) EXECUTE FUNCTION fire('always trigger');
CREATE TRIGGER removal BEFORE DELETE OR TRUNCATE ON fired EXECUTE FUNCTION fire('always trigger');
CREATE CONSTRAINT TRIGGER late AFTER INSERT ON fired INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire('deferred trigger');
ALTER TABLE fired ENABLE ALWAYS TRIGGER always, ENABLE ALWAYS TRIGGER removal, ENABLE ALWAYS TRIGGER late;

CREATE TABLE ruled (id int PRIMARY KEY, n int);
CREATE RULE plain AS ON UPDATE TO ruled DO ALSO SELECT look('rule', 1);
CREATE RULE always AS ON INSERT TO ruled DO ALSO SELECT look('always rule', 1);
ALTER TABLE ruled ENABLE ALWAYS RULE always;

-- It hides a row even from the table's owner.
CREATE TABLE guarded (id int PRIMARY KEY, n int);
INSERT INTO guarded VALUES (-1, 1);
CREATE POLICY positive ON guarded USING (look('policy', id) > look('policy', 0));
ALTER TABLE guarded ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;

CREATE FUNCTION add_up(sum seen[], n int) RETURNS seen[] RETURN sum || look('aggregate', n)::seen;
CREATE AGGREGATE gathered(int) (sfunc = add_up, stype = seen[], initcond = '{1}');
CREATE MATERIALIZED VIEW summary AS SELECT look('materialized view', 1) AS n, gathered(id) FROM checked;
CREATE INDEX ON summary ((look('index of a view', n) + look('index of a view', 1)));

-- These are chosen by any query that casts or compares such a value, or a whole row.
CREATE TYPE mood AS ENUM ('calm');
CREATE TABLE converted (id int, n int, mood mood DEFAULT 'calm', PRIMARY KEY (id, mood));
CREATE FUNCTION mood_text(mood) RETURNS text IMMUTABLE RETURN left('calm', look('cast', 4));
CREATE FUNCTION text_mood(text) RETURNS mood IMMUTABLE RETURN CASE WHEN look('cast', 1) > 0 THEN 'calm'::mood END;
CREATE FUNCTION row_text(converted) RETURNS text IMMUTABLE RETURN left('row', look('cast', 3));
CREATE FUNCTION same_mood(mood, mood) RETURNS bool IMMUTABLE RETURN look('operator', 1) > 0;
CREATE CAST (mood AS text) WITH FUNCTION mood_text AS ASSIGNMENT;
CREATE CAST (text AS mood) WITH FUNCTION text_mood AS ASSIGNMENT;
CREATE CAST (converted AS text) WITH FUNCTION row_text;
CREATE OPERATOR = (leftarg = mood, rightarg = mood, function = same_mood);
SELECT 'calm'::mood::text, 'calm'::mood = 'calm'::mood
