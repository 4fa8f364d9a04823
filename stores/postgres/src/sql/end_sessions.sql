-- Ends every other session of this database that holds the advisory lock ($1, $2), and tries to take it.
SELECT pg_terminate_backend(pid) FROM pg_locks
WHERE (locktype, classid, objid, objsubid) = ('advisory', $1, $2, 2) AND granted AND pid <> pg_backend_pid()
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
SELECT to_json(pg_try_advisory_xact_lock($1, $2))
