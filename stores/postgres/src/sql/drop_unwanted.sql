-- The statements that drop up to $2 of the relations that those named $1 can do without. NULL once there are none.
WITH RECURSIVE needs (whole, part) AS (
    SELECT inhrelid, inhparent FROM pg_inherits
    UNION ALL
    -- A materialized view needs what it reads.
    SELECT ev_class, refobjid FROM pg_rewrite AS w JOIN pg_depend ON (classid, objid, refclassid) = (w.tableoid, w.oid, 'pg_class'::regclass)
    UNION ALL
    -- A column may have another table's row type.
    SELECT attrelid, row.typrelid FROM pg_attribute JOIN pg_type AS own ON own.oid = atttypid
    JOIN pg_type AS row ON row.oid IN (own.oid, own.typelem, own.typbasetype) WHERE attrelid >= 16384 AND row.typrelid <> 0
    UNION ALL
    -- A policy, default, check or index may read one, also through a function.
    SELECT owner, coalesce(via.refobjid, direct.refobjid) FROM (
        SELECT polrelid, tableoid, oid FROM pg_policy UNION ALL SELECT adrelid, tableoid, oid FROM pg_attrdef
        UNION ALL SELECT conrelid, tableoid, oid FROM pg_constraint WHERE contype = 'c'
        UNION ALL SELECT indrelid, 'pg_class'::regclass::oid, indexrelid FROM pg_index
    ) AS parts (owner, class, id)
    JOIN pg_depend AS direct ON (direct.classid, direct.objid) = (class, id)
    LEFT JOIN pg_depend AS via ON direct.refclassid = 'pg_proc'::regclass AND (via.classid, via.objid) = (direct.refclassid, direct.refobjid)
    WHERE coalesce(via.refclassid, direct.refclassid) = 'pg_class'::regclass
), needed (oid) AS (
    SELECT name::regclass::oid FROM unnest($1) AS name
    UNION
    SELECT part FROM needed JOIN needs ON whole = oid
), unwanted AS (
    SELECT oid, relkind FROM pg_class AS c
    WHERE oid >= 16384 AND relkind IN ('r', 'p', 'm', 'v', 'f') AND relpersistence <> 't' AND oid NOT IN (TABLE needed)
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
    ORDER BY oid DESC LIMIT $2
)
SELECT string_agg(statement, '; ' ORDER BY step) FROM (
    -- A table that stays may take its default from the sequence of one that goes.
    SELECT 1, format('ALTER SEQUENCE %s OWNED BY NONE', owned.objid::regclass)
    FROM pg_depend AS owned JOIN unwanted ON (owned.refclassid, owned.refobjid, owned.deptype) = ('pg_class'::regclass, unwanted.oid, 'a')
    JOIN pg_sequence ON (owned.classid, owned.objid) = ('pg_class'::regclass, seqrelid)
    WHERE EXISTS (SELECT FROM pg_depend AS used JOIN pg_attrdef AS d ON (used.classid, used.objid) = (d.tableoid, d.oid)
        WHERE (used.refclassid, used.refobjid) = ('pg_class'::regclass, seqrelid) AND adrelid IN (TABLE needed))
    UNION ALL
    SELECT 2, format('DROP %s IF EXISTS %s CASCADE',
        CASE relkind WHEN 'm' THEN 'MATERIALIZED VIEW' WHEN 'v' THEN 'VIEW' WHEN 'f' THEN 'FOREIGN TABLE' ELSE 'TABLE' END, oid::regclass)
    FROM unwanted
) AS steps (step, statement)
