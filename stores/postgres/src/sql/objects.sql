-- Every object that stands by itself, with its kind and its name.
CREATE OR REPLACE FUNCTION twinlog.objects() RETURNS TABLE (classid oid, objid oid, name text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT o.classid, o.objid,
        replace(replace(replace(named.type, '-', ' '), ' object', ''), 'aggregate', 'routine') || ' ' || named.identity
    FROM (
        SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND deptype = 'n'
        UNION SELECT tableoid, oid FROM pg_extension
        UNION SELECT tableoid, oid FROM pg_event_trigger
        UNION SELECT tableoid, oid FROM pg_publication
        UNION SELECT tableoid, oid FROM pg_transform
        UNION SELECT tableoid, oid FROM pg_foreign_data_wrapper
        UNION SELECT tableoid, oid FROM pg_foreign_server
        UNION SELECT tableoid, oid FROM pg_cast
        UNION SELECT tableoid, oid FROM pg_language
        UNION SELECT tableoid, oid FROM pg_am
        UNION SELECT tableoid, oid FROM pg_namespace
        WHERE nspname NOT IN ('public', 'twinlog', 'information_schema') AND nspname NOT LIKE 'pg\_%'
    ) AS o (classid, objid), pg_identify_object(o.classid, o.objid, 0) AS named
    WHERE o.objid >= 16384 AND named.identity IS NOT NULL
        AND coalesce(named.schema, '') !~ '^(twinlog$|information_schema$|pg_temp|pg_toast)'
        AND NOT EXISTS (SELECT FROM pg_depend AS d
            WHERE (d.classid, d.objid, d.objsubid) = (o.classid, o.objid, 0) AND d.deptype IN ('i', 'e'))
$$;
