-- The tables that go when a backup's schema is replaced: by themselves, or with their extension.
WITH replaced AS MATERIALIZED (
    SELECT classid, objid FROM twinlog.objects()
    WHERE name IN (SELECT unnest(objects) FROM information_schema.twinlog_node)
), with_members AS (
    TABLE replaced
    UNION SELECT d.classid, d.objid FROM pg_depend AS d
    JOIN replaced AS r ON (d.refclassid, d.refobjid, d.deptype) = (r.classid, r.objid, 'e')
)
SELECT coalesce(json_agg(c.oid::regclass ORDER BY c.oid), '[]')
FROM pg_class AS c JOIN with_members ON (classid, objid) = (c.tableoid, c.oid)
WHERE relkind = 'r'
