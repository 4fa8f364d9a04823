-- All who block the sessions $1, also through others; and, after a while, those that are not ours.
-- A copy of tables, which holds the lock $3, is ended. So is an audit, with the lock $4, that may be waiting for apply.
WITH RECURSIVE chain (pid) AS (
    SELECT unnest($1::int[])
    UNION
    SELECT unnest(pg_blocking_pids(pid)) FROM chain
), waited AS (
    SELECT FROM pg_locks WHERE pid = ANY ($1) AND waitstart < clock_timestamp() - interval '2s'
)
SELECT json_build_object(
    'all', (SELECT coalesce(json_agg(pid), '[]') FROM chain),
    'outsiders', (SELECT string_agg(format('pid %s (user %L, application %L)', pid, usename, application_name), ', ')
        FROM chain JOIN pg_stat_activity USING (pid)
        WHERE pid NOT IN (SELECT pid FROM pg_locks WHERE (locktype, classid) = ('advisory', $2) AND pid IS NOT NULL)
            AND EXISTS (TABLE waited)),
    'ended', (SELECT count(pg_terminate_backend(pid))
        FROM chain JOIN pg_stat_activity USING (pid) JOIN pg_locks USING (pid)
        WHERE (locktype, classid) = ('advisory', $2) AND (objid = ANY ($3) OR objid = ANY ($4) AND state = 'idle in transaction')));
