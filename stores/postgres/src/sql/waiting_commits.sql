-- The commits that wait for a standby, and whether one of the sessions $1 waits for a lock.
SELECT json_build_array(
    ARRAY(SELECT pid || ' ' || coalesce(backend_xid::text, '') FROM pg_stat_activity WHERE wait_event = 'SyncRep'),
    EXISTS (SELECT FROM pg_stat_activity WHERE pid = ANY ($1::int[]) AND wait_event_type = 'Lock'))
