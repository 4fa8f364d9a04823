DO $$
DECLARE
    fenced regclass;
BEGIN
    PERFORM twinlog.drop_event_trigger('twinlog_fence'), twinlog.set_read_only(false), twinlog.fence_large_objects(false);
    FOR fenced IN SELECT tgrelid FROM pg_trigger WHERE tgname = 'twinlog_fence' LOOP
        EXECUTE format('DROP TRIGGER twinlog_fence ON %s', fenced);
    END LOOP;
END $$;
