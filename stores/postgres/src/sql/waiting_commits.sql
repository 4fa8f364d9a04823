-- The end of the flushed WAL; the commits that wait for a standby; and whether one of those locks the capture of the
-- database $1 out, by a catalog or by keeping one of the sessions $2 waiting. It uses no view, since those read
-- catalogs that all databases share.
WITH waiting AS MATERIALIZED (SELECT pid, backend_xid FROM pg_stat_get_activity(NULL) WHERE wait_event = 'SyncRep')
SELECT json_build_array(
    pg_current_wal_flush_lsn() - '0/0',
    ARRAY(SELECT pid || ' ' || coalesce(backend_xid::text, '') FROM waiting),
    CASE WHEN EXISTS (TABLE waiting) THEN
        EXISTS (SELECT FROM pg_lock_status() JOIN waiting USING (pid)
            WHERE mode = 'AccessExclusiveLock' AND relation < 16384 AND database IN (0, $1))
        OR EXISTS (SELECT FROM unnest($2::int[]) AS ours WHERE cardinality(pg_blocking_pids(ours)) > 0)
    ELSE false END)
