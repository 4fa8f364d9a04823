-- What twinlog records in a database in both roles.
--
-- A publication FOR ALL TABLES takes in every permanent table, and its subscribers stop at one that
-- they lack. So these records are in no table of twinlog's. They are labels on its schema, which are
-- as durable as rows. Their sub-id is one that no schema has, so that no dump looks for them.
CREATE SCHEMA IF NOT EXISTS twinlog;
GRANT USAGE ON SCHEMA twinlog TO PUBLIC;

CREATE OR REPLACE FUNCTION twinlog.notes(kind text) RETURNS TABLE (name text, value jsonb)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT substr(provider, length(kind) + 2), label::jsonb FROM pg_seclabel
    WHERE (objoid, classoid, objsubid) = ('twinlog'::regnamespace, 'pg_namespace'::regclass, 1)
        AND starts_with(provider, kind || ':')
$$;

-- A plan that was made for a few labels may have to serve while thousands are added.
CREATE OR REPLACE FUNCTION twinlog.noted(kind text, name text) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT label::jsonb FROM pg_seclabel
    WHERE (objoid, classoid, objsubid) = ('twinlog'::regnamespace, 'pg_namespace'::regclass, 1)
        AND provider = (kind || ':' || name) COLLATE "C"
$$;

-- Records a value, or with NULL forgets it.
CREATE OR REPLACE FUNCTION twinlog.note(kind text, name text, value jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF value IS DISTINCT FROM twinlog.noted(kind, name) THEN
        DELETE FROM pg_seclabel
        WHERE (objoid, classoid, objsubid) = ('twinlog'::regnamespace, 'pg_namespace'::regclass, 1)
            AND provider = (kind || ':' || name) COLLATE "C";
        INSERT INTO pg_seclabel
        SELECT 'twinlog'::regnamespace, 'pg_namespace'::regclass, 1, kind || ':' || name, value WHERE value IS NOT NULL;
    END IF;
END $$;

-- Every new table is journaled to the default group, whatever its name.
CREATE OR REPLACE VIEW twinlog.groups AS
SELECT name, value #>> '{}' AS publication, twinlog.noted('default group', name) IS NOT NULL AS is_default
FROM twinlog.notes('group');

-- The tables that are not new. One that a group has had, and no publication has, is ended, unless
-- it is only suspended. One that was journaled as it was made has that group, and the oid of that membership.
CREATE OR REPLACE VIEW twinlog.known AS
SELECT name::oid AS relid, value ->> 'group' AS group_name, value ? 'is_suspended' AS is_suspended,
    value ->> 'born_in' AS born_in, (value ->> 'born_token')::oid AS born_token
FROM twinlog.notes('table');

-- What twinlog has changed outside this schema, and how it was before. A setting is this server's.
-- The replica identities are the same on every node, since the schema is.
CREATE OR REPLACE VIEW twinlog.altered AS
SELECT what, name, value #>> '{}' AS original,
    CASE what WHEN 'replica identity' THEN name::oid::regclass END AS relation
FROM unnest(ARRAY['setting', 'replica identity']) AS what, twinlog.notes(what);

-- The commit counter. The primary raises it after commits. A database that is restored from earlier has a lower value.
CREATE SEQUENCE IF NOT EXISTS twinlog.tally MINVALUE 0 START 0;
