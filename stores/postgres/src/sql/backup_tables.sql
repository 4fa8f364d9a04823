-- What only a backup records. On a primary these tables are unlogged, so that no publication has them.
--
-- They are in information_schema because both pg_dump and pg_upgrade pass that over. No object of the
-- schema twinlog may depend on them: dropping one would then take the extension plpgsql with it.

-- One row, or none on a node that has always been the primary.
CREATE UNLOGGED TABLE IF NOT EXISTS information_schema.twinlog_node (
    is_only_row boolean PRIMARY KEY DEFAULT true CHECK (is_only_row),
    role text NOT NULL,
    -- Ties this database to one state directory.
    token text,
    -- A first copy has begun, so all that twinlog_own does not list has come from the primary.
    has_copy boolean NOT NULL DEFAULT false,
    -- The primary's, by their oids there.
    roles jsonb,
    -- Pairs of lines that a copy has shown to mean the same, though their words differ.
    synonyms json
);

CREATE UNLOGGED TABLE IF NOT EXISTS information_schema.twinlog_groups (
    name text PRIMARY KEY,
    -- The tables that it carries, by their oids on the primary, and the entry that last changed that.
    members bigint[] NOT NULL DEFAULT '{}',
    members_as_of bigint NOT NULL DEFAULT 0,
    -- With snapshots, what each table added up to after the last one.
    totals json,
    -- Each group has its own, since they take on a new primary's oids one by one.
    catalog json
);

-- The objects that did not come from the primary.
CREATE UNLOGGED TABLE IF NOT EXISTS information_schema.twinlog_own (
    classid oid,
    objid oid,
    PRIMARY KEY (classid, objid)
);

-- The last change that was applied from each table's spill queue.
CREATE UNLOGGED TABLE IF NOT EXISTS information_schema.twinlog_drained (
    group_name text,
    object bigint,
    stamp pg_lsn NOT NULL,
    place bigint NOT NULL,
    PRIMARY KEY (group_name, object)
);

-- Each row is committed together with the changes that it describes.
CREATE UNLOGGED TABLE IF NOT EXISTS information_schema.twinlog_applied (
    group_name text,
    worker int,
    workers int NOT NULL,
    share pg_lsn NOT NULL,
    level pg_lsn NOT NULL,
    needed_after bigint NOT NULL,
    entry bigint NOT NULL,
    updated_at timestamptz NOT NULL,
    taken json,
    PRIMARY KEY (group_name, worker)
);

CREATE OR REPLACE FUNCTION twinlog.set_logged(is_wanted boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    each regclass;
BEGIN
    FOR each IN SELECT c.oid FROM unnest('{node,groups,own,drained,applied}'::text[]) AS name
        JOIN pg_class AS c ON c.oid = ('information_schema.twinlog_' || name)::regclass
        WHERE (relpersistence = 'p') <> is_wanted
    LOOP
        EXECUTE format('ALTER TABLE %s SET %s', each, CASE WHEN is_wanted THEN 'LOGGED' ELSE 'UNLOGGED' END);
        -- Logical decoding passes over a table with this mark, so a subscriber to the backup goes on.
        UPDATE pg_class SET relrewrite = oid WHERE oid = each;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION twinlog.role() RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce((SELECT role FROM information_schema.twinlog_node), 'primary')
$$;

CREATE OR REPLACE FUNCTION twinlog.backup_state(OUT token text, OUT has_copy boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT token, has_copy FROM information_schema.twinlog_node
$$;

-- Every release reads these four columns, and goes by the first.
CREATE OR REPLACE VIEW twinlog.node AS
SELECT 2 AS format, twinlog.role() AS role, token, CASE WHEN has_copy THEN 'copied' END AS schema_digest FROM twinlog.backup_state();

CREATE OR REPLACE FUNCTION twinlog.applied()
RETURNS TABLE (group_name text, worker int, level pg_lsn, needed_after bigint, entry bigint, updated_at timestamptz)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT group_name, worker, level, needed_after, entry, updated_at FROM information_schema.twinlog_applied
$$;

CREATE OR REPLACE VIEW twinlog.applied AS SELECT * FROM twinlog.applied();

CREATE OR REPLACE VIEW twinlog.progress AS
SELECT g.name AS group_name, role,
       coalesce(latest.level, slot.lsn) AS lsn, latest.entry, latest.updated_at
FROM twinlog.role() AS role, twinlog.groups AS g
LEFT JOIN LATERAL (SELECT level, entry, updated_at FROM twinlog.applied WHERE group_name = g.name AND twinlog.role() = 'backup'
                   ORDER BY level DESC, entry DESC LIMIT 1) AS latest ON true
LEFT JOIN LATERAL (SELECT confirmed_flush_lsn AS lsn FROM pg_replication_slots
                   WHERE database = current_database() AND slot_name = g.publication || '_' || datoid) AS slot ON true;
