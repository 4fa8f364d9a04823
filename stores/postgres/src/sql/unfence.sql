-- Lifts the fence from at most $1 tables. The rest of it goes with the last of them.
DO $$
DECLARE
    fenced regclass;
BEGIN
    FOR fenced IN SELECT tgrelid FROM pg_trigger WHERE tgname = 'twinlog_fence' LIMIT $1 LOOP
        EXECUTE format('DROP TRIGGER twinlog_fence ON %s', fenced);
    END LOOP;
    PERFORM twinlog.drop_event_trigger('twinlog_fence'), twinlog.set_read_only(false), twinlog.fence_large_objects(false)
    WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgname = 'twinlog_fence');
END $$;
