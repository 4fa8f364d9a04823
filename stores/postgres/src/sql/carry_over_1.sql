-- The second half of the migration from format 1.
SELECT twinlog.set_logged(role = 'backup') FROM twinlog.node_1;
INSERT INTO information_schema.twinlog_node (role, token, has_copy) SELECT role, token, schema_digest IS NOT NULL FROM twinlog.node_1;
SELECT twinlog.rebase_roles(jsonb_build_object('roles', roles), true) FROM twinlog.node_1 WHERE roles IS NOT NULL;
-- The totals were of rows with their columns in another order.
INSERT INTO information_schema.twinlog_groups SELECT name, members, members_as_of, NULL, catalog FROM twinlog.groups_1;
INSERT INTO information_schema.twinlog_own SELECT DISTINCT * FROM twinlog.own WHERE objid IS NOT NULL;
INSERT INTO information_schema.twinlog_drained TABLE twinlog.drained;
INSERT INTO information_schema.twinlog_applied TABLE twinlog.applied_1;
SELECT twinlog.note('group', name, to_jsonb(publication)), twinlog.note('default group', name, to_jsonb(nullif(is_heir, false))),
    -- Format 1 could leave a backup wrong, so all of it is verified once.
    twinlog.note('unverified', name, 'true')
FROM twinlog.groups_1;
SELECT twinlog.note('table', relid::oid::text,
    jsonb_strip_nulls(jsonb_build_object('group', group_name, 'born_in', born_in, 'born_token', born_token)))
FROM twinlog.known_1;
SELECT twinlog.note(what, coalesce(relation::oid::text, name), to_jsonb(original)) FROM twinlog.altered_1;
DROP TABLE twinlog.node_1, twinlog.groups_1, twinlog.known_1, twinlog.altered_1, twinlog.applied_1, twinlog.own, twinlog.drained;
-- Triggers that were dropped or disabled are left for capture to notice.
SELECT twinlog.make_message_key();
SELECT twinlog.watch_ddl(false) WHERE twinlog.watcher() IS NOT NULL;
