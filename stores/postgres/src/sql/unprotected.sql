SELECT coalesce(json_agg(reason ORDER BY reason), '[]') FROM (
    SELECT format('table:%s is %s', relid::regclass,
        CASE relpersistence WHEN 'u' THEN 'unlogged' ELSE 'identified by a virtual generated column' END)
    FROM twinlog.tables() JOIN pg_class ON oid = relid
    WHERE NOT is_publishable
    UNION ALL
    SELECT format('table:%s has the %s, which fires on a backup too', relid::regclass, name)
    FROM (
        SELECT tgrelid, 'trigger ' || quote_ident(tgname) FROM pg_trigger WHERE tgenabled IN ('A', 'R')
        UNION ALL
        SELECT ev_class, 'rule ' || quote_ident(rulename) FROM pg_rewrite WHERE ev_enabled IN ('A', 'R')
    ) AS firing (relid, name)
    UNION ALL
    SELECT 'synchronous_standby_names matches twinlog, which slows commits and is no standby'
    FROM pg_stat_replication JOIN pg_replication_slots ON active_pid = pid
    WHERE slot_name LIKE 'twinlog\_%' AND database = current_database() AND sync_priority > 0
    UNION ALL
    SELECT 'large objects are not replicated' WHERE EXISTS (SELECT FROM pg_largeobject_metadata)
) AS found (reason);
