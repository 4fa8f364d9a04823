DROP EVENT TRIGGER IF EXISTS twinlog_ddl;
DROP EVENT TRIGGER IF EXISTS twinlog_drop;
CREATE EVENT TRIGGER twinlog_ddl ON ddl_command_end EXECUTE FUNCTION twinlog.note_ddl();
CREATE EVENT TRIGGER twinlog_drop ON sql_drop EXECUTE FUNCTION twinlog.note_ddl();
ALTER EVENT TRIGGER twinlog_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER twinlog_drop ENABLE ALWAYS;
