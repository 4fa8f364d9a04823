SELECT json_build_object(
    'identity', json_build_object(
        'system', (SELECT system_identifier FROM pg_control_system()),
        'database', (SELECT oid::bigint FROM pg_database WHERE datname = current_database()),
        'timeline', CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END),
    'wal_end', CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_insert_lsn() - '0/0' ELSE 0 END,
    'started', pg_postmaster_start_time(),
    'wal_level', current_setting('wal_level'),
    'max_replication_slots', current_setting('max_replication_slots')::int,
    'max_wal_senders', current_setting('max_wal_senders')::int
);
