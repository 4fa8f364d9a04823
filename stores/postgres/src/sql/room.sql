-- Each limit on decoding, and how much of it is taken by others than this database's twinlog.
SELECT json_build_array(
    json_build_object('setting', 'max_replication_slots', 'limit', current_setting('max_replication_slots')::int, 'taken', (
        SELECT count(*) FROM pg_replication_slots
        WHERE database IS DISTINCT FROM current_database() OR slot_name NOT LIKE 'twinlog\_%')),
    json_build_object('setting', 'max_wal_senders', 'limit', current_setting('max_wal_senders')::int, 'taken', (
        SELECT count(*) FROM pg_stat_activity
        WHERE backend_type = 'walsender'
            AND (datname IS DISTINCT FROM current_database() OR application_name NOT LIKE 'twinlog%')
            AND application_name NOT LIKE 'twinlog\_%\_valve')));
