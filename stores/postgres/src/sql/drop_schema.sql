-- What belongs to the extension plpgsql would take that with it.
DELETE FROM pg_depend
WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'plpgsql') AND objid >= 16384
    AND ((classid, objid) = ('pg_namespace'::regclass, 'twinlog'::regnamespace)
        OR (pg_identify_object(classid, objid, 0)).schema = 'twinlog'
        OR (classid, objid) IN (SELECT t.tableoid, t.oid FROM pg_event_trigger AS t JOIN pg_proc AS p ON p.oid = evtfoid
            WHERE pronamespace = 'twinlog'::regnamespace));
DROP SCHEMA twinlog CASCADE;
DROP TABLE IF EXISTS information_schema.twinlog_node, information_schema.twinlog_groups, information_schema.twinlog_own,
    information_schema.twinlog_drained, information_schema.twinlog_applied, information_schema.twinlog_scratch;
