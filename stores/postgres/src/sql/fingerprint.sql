-- Makes a query whose value moves when the schema does, whether or not a trigger has fired.
--
-- It reads every catalog of the database but those that are named here, so that it cannot forget one.
-- It leaves out what moves in ordinary work: statistics, files, temporary and TOAST relations, and twinlog's own.
SELECT 'WITH namespaces AS MATERIALIZED (SELECT oid FROM pg_namespace WHERE nspname ~ ''^(pg_temp|pg_toast|twinlog$|information_schema$)''), '
    'relations AS MATERIALIZED (SELECT oid FROM pg_class WHERE relnamespace IN (TABLE namespaces)), '
    'publications AS MATERIALIZED (SELECT oid FROM pg_publication WHERE starts_with(pubname, ''twinlog_'')) '
    'SELECT sum(hash) FROM ('
    || string_agg(format('SELECT hashint8extended(%s, %s) FROM %I WHERE %s',
        CASE relname
            -- Most of its changes are to a relation's storage.
            WHEN 'pg_class' THEN 'hashtextextended(ROW(oid, relname, relnamespace, relowner, relam, reltablespace, relpersistence, '
                'relrowsecurity, relforcerowsecurity, relreplident, relacl, reloptions)::text, 0)'
            ELSE 'hashtextextended(xmin::text, 0)'
        END,
        c.oid, relname,
        concat_ws(' AND ', 'true',
            (SELECT string_agg(format('%I NOT IN (TABLE %s)', fkcols[1], name), ' AND ')
             FROM pg_get_catalog_foreign_keys()
             JOIN (VALUES ('pg_class'::regclass, 'relations'), ('pg_namespace', 'namespaces'), ('pg_publication', 'publications'))
                 AS passed (catalog, name) ON catalog = pktable
             WHERE fktable = c.oid AND NOT is_array),
            CASE relname
                WHEN 'pg_event_trigger' THEN 'evtname <> ''twinlog_fence'''
                WHEN 'pg_namespace' THEN 'oid NOT IN (TABLE namespaces)'
                WHEN 'pg_proc' THEN 'proname NOT IN (''lo_creat'', ''lo_create'', ''lo_from_bytea'')'
                WHEN 'pg_publication' THEN 'oid NOT IN (TABLE publications)'
                WHEN 'pg_seclabel' THEN 'objoid NOT IN (TABLE namespaces)'
                WHEN 'pg_trigger' THEN 'tgname <> ''twinlog_fence'''
            END)), ' UNION ALL ')
    || ') AS rows (hash)'
FROM pg_class AS c
WHERE (relnamespace, relkind) = ('pg_catalog'::regnamespace, 'r') AND NOT relisshared
    AND relname !~ '^pg_(statistic|statistic_ext_data|depend|init_privs|largeobject.*|subscription_rel)$'
