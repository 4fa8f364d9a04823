-- The first half of the migration from format 1. Its tables make way for the views of those names.
DROP VIEW twinlog.progress;
DROP TABLE twinlog.ddl;
DROP FUNCTION twinlog.is_superuser, twinlog.tell, twinlog.follow_settings, twinlog.rebase_roles, twinlog.run_as,
    twinlog.run_as_owner, twinlog.bequeath, twinlog.relations, twinlog.drop_objects, twinlog.sequences,
    twinlog.used_sequences, twinlog.send_statement;
ALTER TABLE twinlog.node RENAME TO node_1;
ALTER TABLE twinlog.groups RENAME TO groups_1;
ALTER TABLE twinlog.known RENAME TO known_1;
ALTER TABLE twinlog.altered RENAME TO altered_1;
ALTER TABLE twinlog.applied RENAME TO applied_1;
