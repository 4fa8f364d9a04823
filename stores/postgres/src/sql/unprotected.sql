-- Each with the table that it is about, or 0.
SELECT coalesce(json_agg(json_build_array(relid::bigint, reason) ORDER BY reason), '[]') FROM (
    SELECT relid, CASE relpersistence WHEN 'u' THEN 'is unlogged' ELSE 'is identified by a virtual generated column' END
    FROM twinlog.tables() JOIN pg_class ON oid = relid
    WHERE NOT is_publishable
    UNION ALL
    SELECT 0, format('the event trigger %I is enabled ALWAYS or REPLICA, so it fires on a backup too; run ALTER EVENT TRIGGER %1$I ENABLE', evtname)
    FROM pg_event_trigger JOIN pg_proc AS p ON p.oid = evtfoid
    WHERE evtenabled IN ('A', 'R') AND pronamespace <> 'twinlog'::regnamespace
    UNION ALL
    SELECT 0, format('the subscription "%s" is not carried to a backup; disable it before a switchover, and make it anew afterwards', subname)
    FROM pg_subscription WHERE subenabled AND subdbid = twinlog.this_database()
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
