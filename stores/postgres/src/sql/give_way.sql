-- Ends the sessions $1 if any of them has kept a statement waiting for longer than $2.
SELECT pg_terminate_backend(reader) FROM unnest($1::int[]) AS reader
WHERE EXISTS (SELECT FROM pg_locks
    WHERE NOT granted AND waitstart < clock_timestamp() - interval $2 AND $1 && pg_blocking_pids(pid))
