-- The relations $1, or all if that is NULL, as a primary of version $2 sends their rows.
WITH RECURSIVE tables AS MATERIALIZED (
    SELECT relid, key, is_publishable FROM twinlog.tables($1)
    UNION ALL
    SELECT r, NULL, true FROM twinlog.relations('{m}', $1) AS r
), domains (oid, base) AS (
    SELECT oid, typbasetype FROM pg_type WHERE typtype = 'd'
    UNION ALL
    SELECT d.oid, t.typbasetype FROM domains AS d JOIN pg_type AS t ON t.oid = d.base AND t.typtype = 'd'
), bases AS MATERIALIZED (
    SELECT d.* FROM domains AS d JOIN pg_type AS t ON t.oid = d.base AND t.typtype <> 'd'
), columns AS (
    SELECT t.relid, json_agg(json_build_object(
        'name', quote_ident(a.attname),
        'type_name', format_type(a.atttypid, -1),
        'base_type', format_type(base.base, -1),
        'is_generated', a.attgenerated <> '',
        'is_always_identity', a.attidentity = 'a',
        'is_plain', base.base = ANY ('{bool,int2,int4,int8,oid,uuid,date,timestamp,timestamptz,bytea,text,varchar}'::regtype[])
            AND coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true),
        'key_operator', (
            SELECT format('OPERATOR(%s.%s)', op.oprnamespace::regnamespace, op.oprname)
            FROM pg_index AS i, generate_series(0, i.indnkeyatts - 1) AS place, pg_opclass AS class,
                pg_amop AS member, pg_operator AS op
            WHERE i.indexrelid = t.key AND i.indkey[place] = a.attnum AND class.oid = i.indclass[place]
                AND (member.amopfamily, member.amoplefttype, member.amoprighttype, member.amopstrategy)
                    = (class.opcfamily, class.opcintype, class.opcintype, 3)
                AND op.oid = member.amopopr
            LIMIT 1)
    ) ORDER BY a.attnum) AS list
    FROM tables AS t
    JOIN pg_attribute AS a ON a.attrelid = t.relid AND a.attnum > 0 AND NOT a.attisdropped
    LEFT JOIN bases ON bases.oid = a.atttypid
    CROSS JOIN LATERAL (SELECT coalesce(bases.base, a.atttypid)) AS base (base)
    -- The columns of a row as logical decoding gives it.
    WHERE a.attgenerated = '' OR (a.attgenerated = 's' AND $2 >= 180000)
    GROUP BY t.relid
)
SELECT json_build_object(
    'tables', (
        SELECT coalesce(json_object_agg(t.relid, json_build_object(
            'name', n.nspname || '.' || c.relname,
            'partition_of', CASE WHEN c.relispartition THEN twinlog.partition_of(t.relid) ELSE '{}' END,
            'has_full_identity', c.relreplident = 'f',
            'sql_name', format('%I.%I', n.nspname, c.relname),
            'columns', coalesce(columns.list, '[]'),
            'is_view', c.relkind = 'm',
            'encoding', twinlog.row_encoding(),
            'computed', ARRAY(SELECT json_build_array(quote_ident(attname), format_type(atttypid, -1)) FROM pg_attribute
                WHERE attrelid = t.relid AND attgenerated = 's' AND NOT attisdropped AND twinlog.is_computed_by_user(attrelid, attnum)),
            'runs_user_code', c.relchecks > 0 OR c.relhasrules
                -- The server's first role is a superuser for good.
                OR c.relispartition AND (c.relowner <> 10 OR EXISTS (SELECT FROM pg_partition_ancestors(t.relid)
                    JOIN pg_partitioned_table ON partrelid = relid WHERE partexprs IS NOT NULL))
                -- Reading an enum or a type that is written in C runs nobody's code.
                OR EXISTS (SELECT FROM pg_attribute JOIN pg_type AS y ON y.oid = atttypid WHERE attrelid = t.relid
                    AND (attgenerated <> '' OR y.oid >= 16384 AND (typtype NOT IN ('b', 'e') OR typelem <> 0
                        -- Comparing two may call a user's implicit cast.
                        OR c.relowner <> 10 AND attnum IN (SELECT unnest(indkey) FROM pg_index WHERE indexrelid = t.key))))
                OR EXISTS (SELECT FROM pg_index WHERE indrelid = t.relid AND (indexprs IS NOT NULL OR indpred IS NOT NULL
                    OR c.relowner <> 10 AND 16384 <= ANY (indclass)))
                OR EXISTS (SELECT FROM pg_statistic_ext WHERE stxrelid = t.relid AND stxexprs IS NOT NULL)
                OR EXISTS (SELECT FROM pg_constraint WHERE (conrelid, contype, convalidated) = (t.relid, 'n', false))
                OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = t.relid AND tgenabled IN ('A', 'R')
                    AND tgfoid <> 'twinlog.fence_rows'::regproc),
            'pages', coalesce(twinlog.pages(c.oid), 0),
            'has_other_unique', EXISTS (SELECT FROM pg_index WHERE indrelid = t.relid
                AND (indisunique OR indisexclusion) AND indexrelid IS DISTINCT FROM t.key)
        )), '{}')
        FROM tables AS t
        CROSS JOIN LATERAL (SELECT * FROM pg_class WHERE oid = t.relid OFFSET 0) AS c
        JOIN pg_namespace AS n ON n.oid = c.relnamespace
        LEFT JOIN columns USING (relid)
        WHERE t.is_publishable),
    'origin', (SELECT system_identifier FROM pg_control_system()) || '/' || (SELECT oid FROM pg_database WHERE datname = current_database()),
    'others', (
        SELECT coalesce(json_object_agg(r, r::regclass), '{}') FROM twinlog.relations('{S}', $1) AS r)
);
