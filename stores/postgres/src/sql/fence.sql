-- All of the fence but the triggers on the tables.
SELECT twinlog.make_event_trigger('twinlog_fence', 'ddl_command_start', 'fence_ddl'), twinlog.set_read_only(true),
    twinlog.fence_large_objects(true);
