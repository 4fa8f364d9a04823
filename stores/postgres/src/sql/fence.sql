-- Statement triggers stop DML, COPY and TRUNCATE, also a superuser's. Each partition needs its own.
DO $$
DECLARE
    unfenced regclass;
BEGIN
    FOR unfenced IN SELECT r FROM twinlog.relations('{r,p}') AS r WHERE NOT EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = r AND tgname = 'twinlog_fence' AND tgenabled = 'A'
            AND tgfoid = 'twinlog.fence_rows'::regproc)
    LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER twinlog_fence BEFORE INSERT OR UPDATE OR DELETE '
            'OR TRUNCATE ON %s FOR EACH STATEMENT EXECUTE FUNCTION twinlog.fence_rows()', unfenced);
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER twinlog_fence', unfenced);
    END LOOP;
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'twinlog_fence') THEN
        CREATE EVENT TRIGGER twinlog_fence ON ddl_command_start EXECUTE FUNCTION twinlog.fence_ddl();
    END IF;
    ALTER EVENT TRIGGER twinlog_fence ENABLE ALWAYS;
END $$;
