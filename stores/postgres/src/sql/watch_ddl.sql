-- Triggers of one event fire in the order of their names.
DO $$
DECLARE
    wanted record;
BEGIN
    FOR wanted IN VALUES
        ('twinlog_caller', 'ddl_command_end', 'note_caller'),
        ('twinlog_ddl', 'ddl_command_end', 'note_ddl'),
        ('twinlog_drop', 'sql_drop', 'note_ddl'),
        ('twinlog_extension', 'ddl_command_start WHEN TAG IN (''CREATE EXTENSION'', ''ALTER EXTENSION'')', 'note_ddl'),
        ('twinlog_rewrite', 'table_rewrite', 'note_ddl')
    LOOP
        EXECUTE format('DROP EVENT TRIGGER IF EXISTS %1$s; CREATE EVENT TRIGGER %1$s ON %2$s EXECUTE FUNCTION twinlog.%3$s(); '
            'ALTER EVENT TRIGGER %1$s ENABLE ALWAYS', wanted.column1, wanted.column2, wanted.column3);
    END LOOP;
END $$;
