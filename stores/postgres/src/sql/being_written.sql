-- The relations that transactions which can commit have written to, or have moved if they are sequences. It reads no
-- catalog, since the commit in question may have one locked.
SELECT DISTINCT relation::bigint FROM pg_lock_status() JOIN pg_stat_get_activity(NULL) USING (pid)
WHERE mode = 'RowExclusiveLock' AND relation >= 16384 AND backend_xid IS NOT NULL
    AND database = (SELECT datid FROM pg_stat_get_activity(pg_backend_pid()))
    AND application_name <> current_setting('application_name')
