-- What twinlog adds to the entries of a dump. $1 and $2 are their catalogs and their oids, in order.
WITH entries AS (
    SELECT * FROM unnest($1::oid[], $2::oid[]) WITH ORDINALITY AS e (classid, objid, place)
), objects AS MATERIALIZED (
    SELECT *, (classid, objid) IN (TABLE information_schema.twinlog_own) AS is_own FROM twinlog.objects()
), parts (classid, objid, whole_class, whole) AS MATERIALIZED (
    SELECT 'pg_class'::regclass, indexrelid, 'pg_class'::regclass, indrelid FROM pg_index
    UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, conrelid FROM pg_constraint WHERE conrelid <> 0
    UNION ALL SELECT tableoid, oid, 'pg_type'::regclass, contypid FROM pg_constraint WHERE contypid <> 0
    UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, adrelid FROM pg_attrdef
    UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, tgrelid FROM pg_trigger
    UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, ev_class FROM pg_rewrite
    UNION ALL SELECT tableoid, oid, 'pg_class'::regclass, polrelid FROM pg_policy
    UNION ALL SELECT tableoid, oid, 'pg_publication'::regclass, prpubid FROM pg_publication_rel
    UNION ALL SELECT tableoid, oid, 'pg_publication'::regclass, pnpubid FROM pg_publication_namespace
    -- An identity column's sequence.
    UNION ALL SELECT classid, objid, refclassid, refobjid FROM pg_depend JOIN pg_sequence ON seqrelid = objid
    WHERE (classid, deptype) = ('pg_class'::regclass, 'i')
), hashed_types AS MATERIALIZED (
    SELECT coalesce(nullif(typbasetype, 0), atttypid) FROM pg_partitioned_table
    JOIN pg_attribute ON attrelid = partrelid AND (attnum = ANY (partattrs) OR partexprs IS NOT NULL)
    JOIN pg_type AS t ON t.oid = atttypid
    WHERE partstrat = 'h'
), children AS MATERIALIZED (
    SELECT inhrelid AS relation, array_agg(inhparent::regclass ORDER BY inhseqno) AS parents
    FROM pg_inherits JOIN pg_class AS c ON c.oid = inhrelid
    WHERE NOT relispartition AND relkind IN ('r', 'f') GROUP BY 1
), misordered AS MATERIALIZED (
    SELECT relation, format('SELECT twinlog.make_scaffold(%L, %L, %L);',
        string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod), 'COLLATE ' || nullif(attcollation, 0)::regcollation),
            ', ' ORDER BY attnum),
        parents, array_agg(attname ORDER BY attnum) FILTER (WHERE attgenerated = 's')) AS scaffold
    FROM children JOIN pg_attribute AS own ON attrelid = relation AND attnum > 0 AND NOT attisdropped
    CROSS JOIN LATERAL (
        SELECT min(ARRAY[array_position(parents, inherited.attrelid::regclass), inherited.attnum]) FROM pg_attribute AS inherited
        WHERE inherited.attrelid = ANY (parents) AND inherited.attname = own.attname
    ) AS dumped (place)
    GROUP BY relation, parents
    HAVING array_agg(attnum ORDER BY attnum) <> array_agg(attnum ORDER BY dumped.place, attnum)
), overridden AS MATERIALIZED (
    -- A child takes these from its parents as it is made, and a dump does not take them back.
    SELECT inhrelid AS relation, string_agg(DISTINCT format('SELECT twinlog.try(%L);',
        format('ALTER TABLE ONLY %s ALTER %I %s', inhrelid::regclass, own.attname, change)), ' ') AS changes
    FROM pg_inherits JOIN children ON relation = inhrelid
    JOIN pg_attribute AS own ON own.attrelid = inhrelid AND own.attnum > 0 AND NOT own.attisdropped
    JOIN pg_attribute AS inherited ON (inherited.attrelid, inherited.attname) = (inhparent, own.attname)
    CROSS JOIN LATERAL (
        SELECT 'DROP NOT NULL' WHERE inherited.attnotnull AND NOT own.attnotnull
        UNION ALL SELECT 'SET COMPRESSION DEFAULT' WHERE inherited.attcompression <> '' AND own.attcompression = ''
        UNION ALL SELECT 'SET STORAGE ' || CASE own.attstorage WHEN 'p' THEN 'PLAIN' WHEN 'e' THEN 'EXTERNAL' WHEN 'm' THEN 'MAIN' ELSE 'EXTENDED' END
        WHERE inherited.attstorage <> own.attstorage
    ) AS undone (change)
    GROUP BY inhrelid
)
SELECT coalesce(json_agg(json_strip_nulls(json_build_object(
    'object', objects.name,
    'relation', CASE objects.classid WHEN 'pg_class'::regclass THEN objects.objid::bigint END,
    'is_part', whole IS NOT NULL,
    'is_gone', CASE WHEN objects.name IS NULL AND e.classid <> 0 AND e.objid >= 16384
        THEN (pg_identify_object(e.classid, e.objid, 0)).identity IS NULL END IS TRUE,
    'is_own', objects.is_own IS TRUE,
    'scaffold', scaffold,
    'sequel', CASE
        WHEN scaffold IS NOT NULL OR changes IS NOT NULL THEN
            concat('ALTER TABLE ' || misordered.relation::regclass || ' NO INHERIT twinlog.scaffold; DROP TABLE twinlog.scaffold; ', changes)
        -- Making an extension gives it a comment.
        WHEN e.classid = 'pg_extension'::regclass AND obj_description(e.objid, 'pg_extension') IS NULL THEN
            'COMMENT ON ' || objects.name || ' IS NULL;'
        -- A dump leaves out the type of an identity column's sequence, which need not be the column's.
        WHEN e.classid = 'pg_class'::regclass AND whole IS NOT NULL THEN (
            SELECT format('ALTER SEQUENCE %s AS %s MINVALUE %s MAXVALUE %s;', seqrelid::regclass, seqtypid::regtype, seqmin, seqmax)
            FROM pg_sequence WHERE seqrelid = e.objid)
    END,
    'numbering', CASE WHEN e.classid = 'pg_type'::regclass THEN (
        SELECT format('SELECT twinlog.number_enum(%L, %L, NULL);', e.objid::regtype, array_agg(oid ORDER BY enumsortorder))
        FROM pg_enum WHERE enumtypid = e.objid HAVING count(*) > 0) END,
    'is_hashed', e.classid = 'pg_type'::regclass AND e.objid IN (TABLE hashed_types),
    'version', (SELECT extversion FROM pg_extension AS x WHERE (x.tableoid, x.oid) = (e.classid, e.objid)),
    'partitioned', (SELECT conrelid::regclass FROM pg_constraint AS k JOIN pg_class AS c ON c.oid = conrelid
        WHERE (k.tableoid, k.oid, contype, relkind) = (e.classid, e.objid, 'f', 'p'))
)) ORDER BY place), '[]')
FROM entries AS e
LEFT JOIN parts ON (parts.classid, parts.objid) = (e.classid, e.objid)
LEFT JOIN objects ON (objects.classid, objects.objid) = (coalesce(whole_class, e.classid), coalesce(whole, e.objid))
LEFT JOIN misordered ON (e.classid, e.objid) = ('pg_class'::regclass, misordered.relation)
LEFT JOIN overridden ON (e.classid, e.objid) = ('pg_class'::regclass, overridden.relation)
