-- A session may make itself writable again, so statement triggers stop DML, COPY and TRUNCATE, also a
-- superuser's. Each partition needs its own.
DO $$
DECLARE
    unfenced regclass;
BEGIN
    FOR unfenced IN SELECT r FROM twinlog.relations('{r,p}') AS r WHERE NOT EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = r AND tgname = 'twinlog_fence' AND tgenabled = 'A'
            AND tgfoid = 'twinlog.fence_rows'::regproc)
    LOOP
        UPDATE pg_trigger SET tgisinternal = false WHERE (tgrelid, tgname) = (unfenced, 'twinlog_fence');
        EXECUTE format('CREATE OR REPLACE TRIGGER twinlog_fence BEFORE INSERT OR UPDATE OR DELETE '
            'OR TRUNCATE ON %s FOR EACH STATEMENT EXECUTE FUNCTION twinlog.fence_rows()', unfenced);
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER twinlog_fence', unfenced);
    END LOOP;
    -- pg_dump leaves out an internal trigger.
    UPDATE pg_trigger SET tgisinternal = true WHERE tgname = 'twinlog_fence' AND NOT tgisinternal;
    PERFORM twinlog.make_event_trigger('twinlog_fence', 'ddl_command_start', 'fence_ddl'), twinlog.set_read_only(true);
    PERFORM twinlog.fence_large_objects(true);
END $$;
