-- Whether a copy may be held up by the application, which may itself be waiting for that copy: a session has or wants a
-- relation to itself, or one of twinlog's waits for a lock.
SELECT 1 FROM pg_locks JOIN pg_class ON oid = relation
WHERE (database, mode) = (twinlog.this_database(), 'AccessExclusiveLock') AND relpersistence <> 't'
UNION ALL
SELECT 1 FROM pg_stat_activity
WHERE (datname, usename, application_name, wait_event_type) = (current_database(), session_user, current_setting('application_name'), 'Lock')
LIMIT 1
