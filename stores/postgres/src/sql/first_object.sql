-- Anything that someone has made in this database, in words. An extension can be made again, and so does not count.
SELECT pg_describe_object(classid, objid, 0) FROM (
    SELECT tableoid, oid FROM pg_class WHERE relkind NOT IN ('i', 't') AND relpersistence <> 't'
    UNION ALL SELECT tableoid, oid FROM pg_namespace WHERE nspname <> 'public' AND nspname NOT LIKE 'pg\_%'
    UNION ALL SELECT classid, objid FROM pg_depend WHERE refclassid = 'pg_namespace'::regclass AND classid <> 'pg_extension'::regclass
    UNION ALL SELECT 'pg_largeobject'::regclass, oid FROM pg_largeobject_metadata
    UNION ALL SELECT tableoid, oid FROM pg_foreign_server
    UNION ALL SELECT tableoid, oid FROM pg_publication
    UNION ALL SELECT tableoid, oid FROM pg_event_trigger
) AS o (classid, objid)
WHERE (objid >= 16384 OR classid = 'pg_largeobject'::regclass)
    AND NOT EXISTS (SELECT FROM pg_depend AS d WHERE (d.classid, d.objid) = (o.classid, o.objid) AND deptype IN ('e', 'i'))
LIMIT 1
