-- Each transaction that may be writing to a relation of this database, with that relation.
SELECT json_build_array(relation::bigint, virtualtransaction) FROM pg_locks
WHERE locktype = 'relation' AND granted
    AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock', 'SIReadLock')
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
