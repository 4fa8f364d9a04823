-- The server's physical slots, and this database's logical slots and subscriptions, that are not twinlog's.
SELECT to_json(ARRAY(
    SELECT 'the replication slot ' || slot_name FROM pg_replication_slots
    WHERE NOT temporary AND NOT starts_with(slot_name, 'twinlog_') AND coalesce(database = current_database(), true)
    UNION ALL
    SELECT 'the subscription ' || quote_ident(subname) FROM pg_subscription JOIN pg_database AS d ON d.oid = subdbid
    WHERE datname = current_database()
    ORDER BY 1));
