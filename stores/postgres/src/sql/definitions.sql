-- Every object's definition, as lines of [object, line, whether all versions word it alike].
WITH objects AS MATERIALIZED (
    SELECT * FROM twinlog.objects() WHERE name NOT LIKE 'event trigger twinlog\_%' AND name NOT LIKE 'publication twinlog\_%'
    UNION ALL
    SELECT tableoid, oid, 'schema public' FROM pg_namespace WHERE nspname = 'public'
), relations AS MATERIALIZED (
    SELECT name, c.* FROM objects JOIN pg_class AS c ON (classid, objid) = (c.tableoid, c.oid)
), owned (name, owner, rights, kind) AS (
    SELECT name, relowner, relacl, CASE relkind WHEN 'S' THEN 's' ELSE 'r' END FROM relations
    UNION ALL SELECT name, proowner, proacl, 'f' FROM objects JOIN pg_proc AS o ON (classid, objid) = (o.tableoid, o.oid)
    UNION ALL SELECT name, typowner, typacl, 'T' FROM objects JOIN pg_type AS o ON (classid, objid) = (o.tableoid, o.oid)
    UNION ALL SELECT name, nspowner, nspacl, 'n' FROM objects JOIN pg_namespace AS o ON (classid, objid) = (o.tableoid, o.oid)
), parts (name, classid, objid, title, definition, is_portable) AS (
    SELECT name, classid, objid, '', 'it exists', true FROM objects
    UNION ALL
    SELECT name, k.tableoid, k.oid, format('constraint %I', conname), pg_get_constraintdef(k.oid), false
    FROM objects JOIN pg_constraint AS k ON (classid, objid) IN (('pg_class'::regclass, conrelid), ('pg_type'::regclass, contypid))
    WHERE contype NOT IN ('n', 't') AND conparentid = 0
    UNION ALL
    SELECT name, 'pg_class'::regclass, indexrelid, 'index ' || indexrelid::regclass,
        concat(pg_get_indexdef(indexrelid), CASE WHEN indisreplident THEN ', the replica identity' END), false
    FROM relations JOIN pg_index ON indrelid = oid WHERE indisvalid OR relkind = 'p'
    UNION ALL
    SELECT name, t.tableoid, t.oid, format('trigger %I', tgname), pg_get_triggerdef(t.oid) || ', enabled ' || tgenabled::text, false
    FROM relations AS r JOIN pg_trigger AS t ON tgrelid = r.oid WHERE NOT tgisinternal AND tgname <> 'twinlog_fence'
    UNION ALL
    SELECT name, w.tableoid, w.oid, format('rule %I', rulename), pg_get_ruledef(w.oid), false
    FROM relations AS r JOIN pg_rewrite AS w ON ev_class = r.oid
    UNION ALL
    SELECT name, p.tableoid, p.oid, format('policy %I', polname), concat_ws(' ', polcmd, polpermissive,
        ARRAY(SELECT role::regrole::text COLLATE "C" FROM unnest(polroles) AS role ORDER BY 1),
        'USING ' || pg_get_expr(polqual, polrelid), 'WITH CHECK ' || pg_get_expr(polwithcheck, polrelid)), false
    FROM relations AS r JOIN pg_policy AS p ON polrelid = r.oid
), columns AS (
    SELECT name, a.*, row_number() OVER (PARTITION BY attrelid ORDER BY attnum) AS place
    FROM (SELECT name, oid FROM relations WHERE relkind <> 'S'
          UNION ALL SELECT name, typrelid FROM objects JOIN pg_type AS t ON (classid, objid) = (t.tableoid, t.oid)) AS r
    JOIN pg_attribute AS a ON attrelid = r.oid AND attnum > 0 AND NOT attisdropped
), lines (name, line, is_portable) AS (
    SELECT name, concat_ws(': ', nullif(title, ''), definition), is_portable FROM parts
    UNION ALL
    SELECT name, title, true FROM parts WHERE title <> ''
    UNION ALL
    SELECT name, format('comment on %s: %s', coalesce(nullif(title, ''), 'it'), description), true
    FROM parts JOIN pg_description AS d ON (classoid, objoid, objsubid) = (classid, objid, 0)
    WHERE classid <> 'pg_extension'::regclass
    UNION ALL
    SELECT name, 'owner ' || owner::regrole, true FROM owned
    UNION ALL
    SELECT name, format('grant %s to %s%s', privilege_type, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'),
        CASE WHEN is_grantable THEN ' with grant option' END), privilege_type <> 'MAINTAIN'
    FROM owned, aclexplode(nullif(coalesce(rights, acldefault(kind::"char", owner)), '{}'))
    UNION ALL
    SELECT name, concat_ws(' ', 'column', quote_ident(attname), format_type(atttypid, atttypmod),
        'COLLATE ' || nullif(attcollation, (SELECT typcollation FROM pg_type WHERE oid = atttypid))::regcollation,
        CASE WHEN attnotnull THEN 'NOT NULL' END, 'identity ' || nullif(attidentity::text, ''),
        'generated ' || nullif(attgenerated::text, ''), 'comment ' || col_description(attrelid, attnum),
        -- A restore may put the columns of a child table in another order.
        CASE WHEN NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = attrelid) THEN 'in place ' || place END), true
    FROM columns
    UNION ALL
    SELECT name, format('default of %I: %s', attname, pg_get_expr(adbin, adrelid)), false
    FROM columns JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
    UNION ALL
    SELECT name, format('grant on %I: %s', attname, unnest(attacl)), true FROM columns
    UNION ALL
    SELECT name, line, true FROM relations AS r, unnest(reloptions || ARRAY[
        CASE WHEN relpersistence = 'u' THEN 'unlogged' END,
        CASE WHEN relrowsecurity THEN 'row level security' END,
        CASE WHEN relforcerowsecurity THEN 'forced row level security' END,
        'partitioned by ' || pg_get_partkeydef(oid), pg_get_expr(relpartbound, oid),
        (SELECT 'child of ' || string_agg(inhparent::regclass::text, ', ' ORDER BY inhseqno) FROM pg_inherits WHERE inhrelid = r.oid),
        (SELECT concat_ws(' ', seqtypid::regtype, 'start', seqstart, 'step', seqincrement, 'from', seqmin, 'to', seqmax,
            'cache', seqcache, 'cycle', seqcycle) FROM pg_sequence WHERE seqrelid = r.oid)]) AS line
    UNION ALL
    SELECT name, pg_get_functiondef(objid), prosqlbody IS NULL AND pronargdefaults = 0
    FROM objects JOIN pg_proc AS p ON (classid, objid) = (p.tableoid, p.oid) WHERE prokind <> 'a'
    UNION ALL
    SELECT name, 'values ' || array_agg(enumlabel ORDER BY enumsortorder)::text, true
    FROM objects JOIN pg_enum ON (classid, objid) = ('pg_type'::regclass, enumtypid) GROUP BY name
    UNION ALL
    SELECT name, concat_ws(' ', 'domain over', format_type(typbasetype, typtypmod), CASE WHEN typnotnull THEN 'NOT NULL' END,
        'DEFAULT ' || pg_get_expr(typdefaultbin, 0)), false
    FROM objects JOIN pg_type AS t ON (classid, objid) = (t.tableoid, t.oid) WHERE typtype = 'd'
    UNION ALL
    SELECT name, pg_get_statisticsobjdef(objid), false FROM objects WHERE classid = 'pg_statistic_ext'::regclass
    UNION ALL
    SELECT 'default privileges', format('for %s in %s on %s: %s', defaclrole::regrole, defaclnamespace::regnamespace,
        defaclobjtype, unnest(defaclacl)), false
    FROM pg_default_acl
)
SELECT json_build_object(
    'version', current_setting('server_version_num')::int,
    'own', ARRAY(SELECT name FROM objects WHERE (classid, objid) IN (TABLE twinlog.own)),
    'lines', (SELECT coalesce(json_agg(json_build_array(name, line, is_portable)), '[]') FROM lines WHERE line IS NOT NULL));
