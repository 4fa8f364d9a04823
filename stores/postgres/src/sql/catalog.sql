WITH RECURSIVE base (oid, base) AS (
    SELECT oid, oid FROM pg_type WHERE typtype <> 'd'
    UNION ALL
    SELECT t.oid, b.base FROM pg_type AS t JOIN base AS b ON t.typbasetype = b.oid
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
    FROM twinlog.tables() AS t
    JOIN pg_attribute AS a ON a.attrelid = t.relid AND a.attnum > 0 AND NOT a.attisdropped
    JOIN base ON base.oid = a.atttypid
    -- The columns of a row as logical decoding gives it.
    WHERE a.attgenerated = '' OR (a.attgenerated = 's' AND current_setting('server_version_num')::int >= 180000)
    GROUP BY t.relid
)
SELECT json_build_object(
    'tables', (
        SELECT coalesce(json_object_agg(t.relid, json_build_object(
            'name', n.nspname || '.' || c.relname,
            'partition_of', twinlog.partition_of(t.relid),
            'has_full_identity', c.relreplident = 'f',
            'sql_name', format('%I.%I', n.nspname, c.relname),
            'columns', coalesce(columns.list, '[]'),
            'pages', c.relpages,
            'has_other_unique', EXISTS (SELECT FROM pg_index WHERE indrelid = t.relid
                AND (indisunique OR indisexclusion) AND indexrelid IS DISTINCT FROM t.key)
        )), '{}')
        FROM twinlog.tables() AS t
        JOIN pg_class AS c ON c.oid = t.relid
        JOIN pg_namespace AS n ON n.oid = c.relnamespace
        LEFT JOIN columns USING (relid)
        WHERE t.is_publishable),
    'others', (
        SELECT coalesce(json_object_agg(r, r::regclass), '{}') FROM twinlog.relations('{S,m}') AS r)
);
