-- What decides how twinlog bounds the WAL that its slots keep.
SELECT json_build_object(
    'is_unlimited', current_setting('max_slot_wal_keep_size') = '-1',
    'is_noted', twinlog.noted('setting', 'max_slot_wal_keep_size') IS NOT NULL,
    'has_other_slots', EXISTS (SELECT FROM pg_replication_slots WHERE NOT temporary AND NOT starts_with(slot_name, 'twinlog_')),
    'overgrown', (SELECT coalesce(json_object_agg(slot_name, pg_current_wal_lsn() - restart_lsn), '{}') FROM pg_replication_slots
        WHERE database = current_database() AND starts_with(slot_name, 'twinlog_') AND NOT temporary
            AND pg_current_wal_lsn() - restart_lsn > pg_size_bytes($1)));
