-- Whether a copy may be held up by commits that wait for a standby: one of twinlog's sessions waits for a lock, or a
-- session that is itself waiting has or wants a relation to itself.
SELECT 1 FROM pg_stat_activity AS session
WHERE datname = current_database() AND (wait_event = 'SyncRep' OR wait_event_type = 'Lock')
    AND ((usename, application_name) = (session_user, current_setting('application_name')) OR pid IN (
        SELECT pid FROM pg_locks JOIN pg_class ON oid = relation
        WHERE mode = 'AccessExclusiveLock' AND relpersistence <> 't'))
LIMIT 1
