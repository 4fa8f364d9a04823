-- Whether any of the fence is there, and whether all of it is.
SELECT json_build_object('is_begun', has_event OR count(fence.oid) > 0, 'is_complete', has_event AND count(fence.oid) = count(c.oid) AND EXISTS (
    SELECT FROM pg_db_role_setting JOIN pg_database AS d ON (d.oid, 0) = (setdatabase, setrole)
    WHERE datname = current_database() AND 'default_transaction_read_only=yEs' = ANY (setconfig)))
FROM (SELECT EXISTS (SELECT FROM pg_event_trigger WHERE (evtname, evtenabled) = ('twinlog_fence', 'A'))) AS e (has_event)
LEFT JOIN pg_class AS c ON relkind IN ('r', 'p') AND relpersistence <> 't' AND c.oid >= 16384
    AND relnamespace::regnamespace::text NOT IN ('twinlog', 'information_schema')
LEFT JOIN pg_trigger AS fence ON (tgrelid, tgname, tgenabled) = (c.oid, 'twinlog_fence', 'A')
GROUP BY has_event;
