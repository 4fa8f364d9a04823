DO $$
DECLARE
    fenced regclass;
BEGIN
    DROP EVENT TRIGGER IF EXISTS twinlog_fence;
    FOR fenced IN SELECT tgrelid FROM pg_trigger WHERE tgname = 'twinlog_fence' LOOP
        EXECUTE format('DROP TRIGGER twinlog_fence ON %s', fenced);
    END LOOP;
END $$;
