CREATE EXTENSION hstore;
CREATE EXTENSION citext;
CREATE EXTENSION ltree;
CREATE EXTENSION isn;
CREATE EXTENSION seg;
CREATE SCHEMA "odd ""schema";
CREATE TYPE mood AS ENUM ('sad', 'it''s ok', 'happy');
CREATE DOMAIN good_mood AS mood NOT NULL CHECK (VALUE <> 'sad');
CREATE DOMAIN price AS numeric(8, 2) CHECK (VALUE >= 0);
CREATE TYPE pair AS (m mood, p price, t text[]);
CREATE TYPE floats AS RANGE (subtype = float8);

-- For each type, a table with a key and one without, each with the value, an array and a NULL.
CREATE TABLE samples (n serial, type text, value text);
INSERT INTO samples (type, value) VALUES
    ('bool', 't'), ('int2', '-32768'), ('int4', '2147483647'), ('int8', '-9223372036854775808'),
    ('float4', '1.17549435e-38'), ('float8', '0.1234567890123456789'), ('float8', '-0'),
    ('float8', 'NaN'), ('numeric', '1.500'), ('numeric', '-Infinity'), ('money', '-92233720368547758.08'),
    ('text', E'tab\t, line\n, return\r, \\N, \\., ''quote'' "é" 😀 {NULL}'), ('text', ''), ('text', 'NULL'),
    ('varchar(5)', 'abc '), ('char(5)', 'ab'), ('bpchar', 'ab  '), ('"char"', '\201'), ('name', 'a name'),
    ('bytea', '\x005c27ff'), ('bit(3)', '101'), ('varbit', '1010101'),
    ('date', '0044-03-15 BC'), ('date', '2001-02-03'), ('time', '24:00'), ('timetz', '04:05:06.789-08:30'),
    ('timestamp', 'infinity'), ('timestamptz', '1880-02-03 04:05:06.789012+05'),
    ('interval', '-1 year +2 days -03:04:05.6'), ('interval', '-1 day -01:00'),
    ('uuid', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'), ('inet', '192.0.2.1'), ('cidr', '2001:db8::/32'),
    ('macaddr', '08:00:2b:01:02:03'), ('macaddr8', '08:00:2b:01:02:03:04:05'),
    ('json', '{"a":  1, "a": "\u0000"}'), ('jsonb', '{"a": [1.0, null]}'), ('jsonpath', '$.a[*] ? (@ > 1)'),
    ('xml', 'text <a b="c">&amp;</a>'), ('tsvector', 'a:1A fat:2'), ('tsquery', 'fat <-> !rat'),
    ('point', '(0.1,2)'), ('line', '{1,2,3}'), ('lseg', '[(0,0),(1,1)]'), ('box', '(0,0),(1,1)'),
    ('path', '[(0,0),(1,1)]'), ('polygon', '((0,0),(1,1),(2,0))'), ('circle', '<(0,0),0.3>'),
    ('int4range', '[1,5)'), ('int8range', 'empty'), ('numrange', '(,1.0]'), ('daterange', '[2001-02-03,)'),
    ('tsrange', '[2001-02-03,2002-03-04]'), ('tstzrange', '[2001-02-03 00:00+02,)'), ('floats', '[0.1,0.3]'),
    ('int4multirange', '{[1,2),[5,9)}'), ('tstzmultirange', '{}'),
    ('oid', '4294967295'), ('tid', '(1,2)'), ('xid', '7'), ('xid8', '7'), ('cid', '7'), ('pg_lsn', '16/B374D848'),
    ('pg_snapshot', '10:20:14'), ('txid_snapshot', '10:20:14'), ('int2vector', '1 2'), ('oidvector', '1 2'),
    ('refcursor', 'c'), ('regclass', 'samples'), ('regtype', 'mood'), ('regproc', 'now'),
    ('regprocedure', 'akeys(hstore)'), ('regoperator', '+(int,int)'), ('regnamespace', '"odd ""schema"'),
    ('regrole', 'postgres'), ('regconfig', 'english'), ('regdictionary', 'simple'), ('regcollation', '"C"'),
    ('int[]', '[-1:0][3:4]={{1,NULL},{3,4}}'), ('mood', 'it''s ok'), ('price', '1.5'),
    ('pair', '(happy,1,"{a,NULL}")'), ('pair', '(,,)'), ('hstore', 'a=>1, b=>NULL'), ('citext', 'MiXed'),
    ('ltree', 'a.b.c'),
    -- These have no binary form.
    ('aclitem', 'postgres=r/postgres'), ('isbn', '0-393-04002-X'), ('seg', '1.5 .. 2.00');

CREATE PROCEDURE for_each_sample(statement text) LANGUAGE plpgsql AS $$
DECLARE
    s record;
BEGIN
    FOR s IN SELECT * FROM samples, (VALUES ('keyed', 'PRIMARY KEY'), ('keyless', '')) AS k (kind, key) LOOP
        EXECUTE format(statement, format('"odd ""schema"."%s ''%s"', s.kind, s.n), s.type, s.value, s.key);
    END LOOP;
END $$;
CALL for_each_sample('CREATE TABLE %1$s (id int %4$s, "the ""value" %2$s, many %2$s[])');
CALL for_each_sample('INSERT INTO %1$s VALUES (1, %3$L, ARRAY[%3$L::%2$s]), (2, NULL, NULL), (3, %3$L, NULL)');

-- Keys whose equality is not that of their text, or is not in pg_catalog.
CREATE TABLE odd_keys (a citext, b ltree, c good_mood, d numeric, e int[], note text, PRIMARY KEY (a, b, c, d, e));
INSERT INTO odd_keys VALUES ('a', 'x.y', 'happy', 1.0, '{1}', ''), ('b', 'x', 'happy', 2, '{}', '');
