-- Gives a row if a column or a type is made of the rows of one of the relations $1.
SELECT 1 FROM unnest($1) AS name
JOIN pg_class AS c ON c.oid = to_regclass(name)
JOIN pg_type AS t ON t.oid = reltype
JOIN pg_depend ON refclassid = t.tableoid AND refobjid IN (t.oid, typarray)
WHERE deptype = 'n' AND classid IN (c.tableoid, t.tableoid)
LIMIT 1
