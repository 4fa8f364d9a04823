-- All but the settings that make a backup's fence.
SELECT datdba::regrole, datconnlimit, shobj_description(oid, 'pg_database'),
    ARRAY(SELECT unnest(coalesce(datacl, acldefault('d', datdba)))::text ORDER BY 1),
    ARRAY(SELECT setrole::regrole || ' ' || setting FROM pg_db_role_setting, unnest(setconfig) AS setting
        WHERE setdatabase = pg_database.oid AND setting !~ '^(default_transaction_read_only=|twinlog[.])' ORDER BY 1)
FROM pg_database WHERE datname = 'shop'
