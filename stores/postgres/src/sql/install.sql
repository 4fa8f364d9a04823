-- twinlog's own objects, the same in both roles. Running this again changes nothing.
CREATE SCHEMA IF NOT EXISTS twinlog;
GRANT USAGE ON SCHEMA twinlog TO PUBLIC;

-- One row. All but the first two columns are a backup's.
CREATE TABLE IF NOT EXISTS twinlog.node (
    format int PRIMARY KEY,
    role text NOT NULL,
    -- Ties this database to one state directory.
    token text,
    -- Of the schema that was copied, or 'replayed' once that has changed. NULL until a copy is complete.
    schema_digest text,
    -- What came from the primary, as twinlog.objects() listed it at the last copy.
    objects text[] NOT NULL DEFAULT '{}',
    -- The primary's, as they were last sent.
    roles jsonb,
    -- Lines of definitions that the copy has shown to mean the same, though their words differ.
    synonyms json
);

-- The last four columns are a backup's.
CREATE TABLE IF NOT EXISTS twinlog.groups (
    name text PRIMARY KEY,
    publication text NOT NULL,
    -- Every new table is journaled to it, whatever its name.
    is_heir boolean NOT NULL DEFAULT false,
    -- The tables that it carries, by their oids on the primary, and the entry that last changed that.
    members bigint[] NOT NULL DEFAULT '{}',
    members_as_of bigint NOT NULL DEFAULT 0,
    -- With snapshots, what each table added up to after the last one.
    totals json,
    -- Each group has its own, since they take on a new primary's oids one by one.
    catalog json
);

-- The tables that are not new. One that a group has had, and no publication has, is ended.
CREATE TABLE IF NOT EXISTS twinlog.known (
    relid regclass PRIMARY KEY,
    group_name text,
    -- For one that was journaled as it was made, the group and the oid of that membership.
    born_in text,
    born_token oid
);

-- On a backup, the objects that did not come from the primary.
CREATE TABLE IF NOT EXISTS twinlog.own (
    classid oid,
    objid oid
);
-- A publication FOR ALL TABLES would otherwise forbid deleting from it.
DO $$
BEGIN
    IF (SELECT relreplident FROM pg_class WHERE oid = 'twinlog.own'::regclass) <> 'f' THEN
        ALTER TABLE twinlog.own REPLICA IDENTITY FULL;
    END IF;
END $$;

-- The last change that was applied from each table's spill queue.
CREATE TABLE IF NOT EXISTS twinlog.drained (
    group_name text,
    object bigint,
    stamp pg_lsn NOT NULL,
    place bigint NOT NULL,
    PRIMARY KEY (group_name, object)
);

-- Each row is committed together with the changes that it describes.
CREATE TABLE IF NOT EXISTS twinlog.applied (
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

-- The primary raises it after commits. A database that is restored from earlier has a lower value.
CREATE SEQUENCE IF NOT EXISTS twinlog.tally MINVALUE 0 START 0;

-- What twinlog has changed outside this schema, and how it was before. A setting is this server's.
-- The replica identities are the same on every node, since the schema is.
CREATE TABLE IF NOT EXISTS twinlog.altered (
    what text,
    name text,
    original text NOT NULL,
    relation regclass,
    PRIMARY KEY (what, name)
);

CREATE OR REPLACE VIEW twinlog.progress AS
SELECT g.name AS group_name, role,
       coalesce(latest.level, slot.lsn) AS lsn, latest.entry, latest.updated_at
FROM twinlog.node, twinlog.groups AS g
LEFT JOIN LATERAL (SELECT level, entry, updated_at FROM twinlog.applied WHERE group_name = g.name
                   ORDER BY level DESC, entry DESC LIMIT 1) AS latest ON true
LEFT JOIN LATERAL (SELECT confirmed_flush_lsn AS lsn FROM pg_replication_slots
                   WHERE database = current_database() AND slot_name = g.publication || '_' || datoid) AS slot ON true;
GRANT SELECT ON twinlog.progress TO PUBLIC;

-- Any role can set a variable, so it counts only for a superuser.
CREATE OR REPLACE FUNCTION twinlog.is_set(variable text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN lower(coalesce(current_setting(variable, true), '')) IN ('on', 'true', '1')
        AND (SELECT rolsuper FROM pg_roles WHERE rolname = session_user);
END $$;

CREATE OR REPLACE FUNCTION twinlog.require_unfenced() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT twinlog.is_set('twinlog.unfenced') THEN
        RAISE read_only_sql_transaction USING
            MESSAGE = 'this database is a twinlog backup, and is read-only',
            HINT = 'Write on the primary. For work by hand, a superuser may SET twinlog.unfenced = on.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION twinlog.fence_rows() RETURNS trigger
LANGUAGE plpgsql AS $$ BEGIN PERFORM twinlog.require_unfenced(); RETURN NULL; END $$;

CREATE OR REPLACE FUNCTION twinlog.fence_ddl() RETURNS event_trigger
LANGUAGE plpgsql AS $$ BEGIN PERFORM twinlog.require_unfenced(); END $$;

CREATE OR REPLACE FUNCTION twinlog.relations(kinds "char"[]) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT oid FROM pg_class
    WHERE relkind = ANY (kinds) AND relpersistence <> 't' AND oid >= 16384
        AND relnamespace::regnamespace::text NOT IN ('twinlog', 'information_schema')
$$;

CREATE OR REPLACE FUNCTION twinlog.partition_of(table_oid oid) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT nspname || '.' || relname
                 FROM pg_partition_ancestors(table_oid) AS a
                 JOIN pg_class AS c ON c.oid = a.relid AND c.oid <> table_oid
                 JOIN pg_namespace AS n ON n.oid = relnamespace)
$$;

-- Each ordinary table, or those `among`. `key` is the index by which a backup finds its rows, if there is one.
CREATE OR REPLACE FUNCTION twinlog.tables(among oid[] DEFAULT NULL)
RETURNS TABLE (relid oid, key oid, lacks_identity boolean, is_publishable boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.oid, i.indexrelid, i.indexrelid IS NULL AND c.relreplident <> 'f',
        -- PostgreSQL refuses to update a published table whose identity has a virtual column.
        c.relpersistence = 'p' AND NOT (
            (i.indexrelid IS NULL OR c.relreplident = 'f')
            AND EXISTS (SELECT FROM pg_attribute
                WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped))
    FROM twinlog.relations('{r}') AS r (oid)
    JOIN pg_class AS c USING (oid)
    LEFT JOIN pg_index AS i ON i.indrelid = c.oid AND i.indisvalid AND i.indimmediate
        AND NOT i.indisexclusion
        AND CASE c.relreplident WHEN 'i' THEN i.indisreplident WHEN 'n' THEN false ELSE i.indisprimary END
        AND NOT EXISTS (SELECT FROM pg_attribute
            WHERE attrelid = c.oid AND attgenerated <> '' AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1]))
    WHERE among IS NULL OR c.oid = ANY (among)
$$;

-- The identity that twinlog has replaced on a table: relreplident, and then any index's name.
CREATE OR REPLACE FUNCTION twinlog.original_identity(relid oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT original FROM twinlog.altered WHERE (what, relation) = ('replica identity', relid)
$$;

-- Records that, or with NULL forgets it. The key is the oid, since another table may take the name.
CREATE OR REPLACE FUNCTION twinlog.note_identity(relid oid, earlier text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM twinlog.altered WHERE what = 'replica identity' AND (relation = relid OR name = relid::text);
    INSERT INTO twinlog.altered SELECT 'replica identity', relid, earlier, relid WHERE earlier IS NOT NULL;
$$;

-- Without an identity, the application's own UPDATE and DELETE would fail on a published table.
-- Backups replay this like any other statement.
CREATE OR REPLACE FUNCTION twinlog.give_identity(relid oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET twinlog.internal = off AS $$
BEGIN
    PERFORM twinlog.note_identity(relid, concat(relreplident, (
        SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = relid AND indisreplident)))
    FROM pg_class WHERE oid = relid;
    EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', relid::regclass);
END $$;

CREATE OR REPLACE FUNCTION twinlog.keep_updatable() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unfit record;
BEGIN
    -- One at a time, because each statement here comes back to this function.
    LOOP
        SELECT t.*, p.pubname INTO unfit
        FROM twinlog.tables() AS t
        JOIN pg_publication_rel AS member ON member.prrelid = t.relid
        JOIN pg_publication AS p ON p.oid = member.prpubid
        WHERE p.pubname LIKE 'twinlog\_%' AND p.pubupdate AND (t.lacks_identity OR NOT t.is_publishable);
        EXIT WHEN NOT FOUND;
        IF unfit.is_publishable THEN
            PERFORM twinlog.give_identity(unfit.relid);
        ELSE
            EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', unfit.pubname, unfit.relid::regclass);
            DELETE FROM twinlog.known WHERE relid = unfit.relid;
        END IF;
    END LOOP;
END $$;

-- Every object that stands by itself, by the words that drop it.
CREATE OR REPLACE FUNCTION twinlog.objects() RETURNS TABLE (classid oid, objid oid, name text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT o.classid, o.objid,
        replace(replace(replace(named.type, '-', ' '), ' object', ''), 'aggregate', 'routine') || ' ' || named.identity
    FROM (
        SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND deptype = 'n'
        UNION SELECT tableoid, oid FROM pg_extension
        UNION SELECT tableoid, oid FROM pg_event_trigger
        UNION SELECT tableoid, oid FROM pg_publication
        UNION SELECT tableoid, oid FROM pg_foreign_data_wrapper
        UNION SELECT tableoid, oid FROM pg_foreign_server
        UNION SELECT tableoid, oid FROM pg_cast
        UNION SELECT tableoid, oid FROM pg_language
        UNION SELECT tableoid, oid FROM pg_am
        UNION SELECT tableoid, oid FROM pg_namespace
        WHERE nspname NOT IN ('public', 'twinlog') AND nspname NOT LIKE 'pg\_%'
    ) AS o (classid, objid), pg_identify_object(o.classid, o.objid, 0) AS named
    WHERE o.objid >= 16384 AND named.identity IS NOT NULL
        AND coalesce(named.schema, '') !~ '^(twinlog$|pg_temp|pg_toast)'
        AND NOT EXISTS (SELECT FROM pg_depend AS d
            WHERE (d.classid, d.objid, d.objsubid) = (o.classid, o.objid, 0) AND d.deptype IN ('i', 'e'))
$$;

-- Drops the named objects. It fails rather than take anything else with them.
CREATE OR REPLACE FUNCTION twinlog.drop_objects(names text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    doomed record;
    lost text;
BEGIN
    CREATE TEMP TABLE twinlog_found ON COMMIT DROP AS
    SELECT o.*, o.name IN (SELECT unnest(names)) AS is_named,
        ARRAY(SELECT attnum FROM pg_attribute WHERE o.classid = 'pg_class'::regclass
            AND attrelid = o.objid AND NOT attisdropped ORDER BY 1) AS columns
    FROM twinlog.objects() AS o;
    FOR doomed IN SELECT * FROM twinlog_found WHERE is_named ORDER BY name LIKE 'schema %' LOOP
        CONTINUE WHEN (pg_identify_object(doomed.classid, doomed.objid, 0)).identity IS NULL;
        IF doomed.name NOT LIKE 'schema %' THEN
            EXECUTE format('DROP %s CASCADE', doomed.name);
        ELSIF NOT EXISTS (SELECT FROM pg_depend
                WHERE (refclassid, refobjid, deptype) = (doomed.classid, doomed.objid, 'n')) THEN
            EXECUTE format('DROP %s', doomed.name);
        END IF;
    END LOOP;
    SELECT name INTO lost FROM twinlog_found AS o
    WHERE NOT is_named AND ((pg_identify_object(classid, objid, 0)).identity IS NULL
        OR EXISTS (SELECT FROM pg_attribute
            WHERE attrelid = o.objid AND attnum = ANY (columns) AND attisdropped));
    IF FOUND THEN
        RAISE 'the % did not come from the primary, and depends on what must be replaced', lost
            USING HINT = 'drop it on the backup, after SET twinlog.unfenced = on';
    END IF;
END $$;
