-- Each with the table that it is about, or 0.
SELECT coalesce(json_agg(json_build_array(relid::bigint, reason) ORDER BY reason), '[]') FROM (
    SELECT relid, CASE relpersistence WHEN 'u' THEN 'is unlogged' ELSE 'is identified by a virtual generated column' END
    FROM twinlog.tables() JOIN pg_class ON oid = relid
    WHERE NOT is_publishable
    UNION ALL
    SELECT relid, format('has the %s, which fires on a backup too', name)
    FROM (
        SELECT tgrelid, 'trigger ' || quote_ident(tgname) FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgname <> 'twinlog_fence'
        UNION ALL
        SELECT ev_class, 'rule ' || quote_ident(rulename) FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')
    ) AS firing (relid, name)
    UNION ALL
    SELECT prrelid, 'is published with a row filter or a column list'
    FROM pg_publication_rel JOIN pg_publication AS p ON p.oid = prpubid
    WHERE pubname LIKE 'twinlog\_%' AND (prqual IS NOT NULL OR prattrs IS NOT NULL)
    UNION ALL
    SELECT 0, 'synchronous_standby_names matches twinlog, which slows commits and is no standby'
    FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid
    WHERE slot_name LIKE 'twinlog\_%' AND database = current_database() AND sync_priority > 0 AND application_name <> slot_name
    UNION ALL
    SELECT 'pg_largeobject'::regclass, 'is in use, and large objects are not replicated'
    WHERE EXISTS (SELECT FROM pg_largeobject_metadata)
) AS found (relid, reason);
