-- What a node that takes no writes refuses them with.

-- Any role can set a variable, so it counts only for a superuser.
CREATE OR REPLACE FUNCTION twinlog.is_set(variable text) RETURNS boolean
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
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

-- A session may make itself writable again, so statement triggers stop DML, COPY and TRUNCATE, also a
-- superuser's. Each partition needs its own. This gives one to the `most` of the tables that lack it, or to all.
CREATE OR REPLACE FUNCTION twinlog.fence_tables(among oid[], most int) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unfenced regclass;
BEGIN
    FOR unfenced IN SELECT r FROM twinlog.relations('{r,p}', among) AS r WHERE NOT EXISTS (
        SELECT FROM pg_trigger WHERE tgrelid = r AND tgname = 'twinlog_fence' AND tgenabled = 'A'
            AND tgfoid = 'twinlog.fence_rows'::regproc) LIMIT most
    LOOP
        UPDATE pg_trigger SET tgisinternal = false WHERE (tgrelid, tgname) = (unfenced, 'twinlog_fence');
        EXECUTE format('CREATE OR REPLACE TRIGGER twinlog_fence BEFORE INSERT OR UPDATE OR DELETE '
            'OR TRUNCATE ON %s FOR EACH STATEMENT EXECUTE FUNCTION twinlog.fence_rows()', unfenced);
        EXECUTE format('ALTER TABLE ONLY %s ENABLE ALWAYS TRIGGER twinlog_fence', unfenced);
    END LOOP;
    -- pg_dump leaves out an internal trigger.
    UPDATE pg_trigger SET tgisinternal = true WHERE tgname = 'twinlog_fence' AND NOT tgisinternal;
END $$;

-- The same, for the tables that this transaction has made or altered.
CREATE OR REPLACE FUNCTION twinlog.fence_changed_tables() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.fence_tables(ARRAY(SELECT DISTINCT relation FROM pg_locks
        WHERE (pid, locktype) = (pg_backend_pid(), 'relation') AND mode IN ('ShareRowExclusiveLock', 'AccessExclusiveLock')), NULL),
        twinlog.fence_large_objects(true)
$$;

CREATE OR REPLACE FUNCTION twinlog.fence_ddl() RETURNS event_trigger
LANGUAGE plpgsql AS $$ BEGIN PERFORM twinlog.require_unfenced(); END $$;

-- The settings of a role in a database as their user has made them, without the fence's. 0 stands for all.
CREATE OR REPLACE FUNCTION twinlog.settings_of(database oid, role oid) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT nullif(array_remove(setconfig, twinlog.read_only_setting()), '{}')
    FROM pg_db_role_setting WHERE (setdatabase, setrole) = (database, role)
$$;

-- It stands last in a list of settings, where it overrides the user's own. Its spelling tells the two apart.
CREATE OR REPLACE FUNCTION twinlog.read_only_setting() RETURNS text
LANGUAGE sql IMMUTABLE RETURN 'default_transaction_read_only=yEs';

CREATE OR REPLACE FUNCTION twinlog.this_database() RETURNS oid
LANGUAGE sql STABLE RETURN (SELECT oid FROM pg_database WHERE datname = current_database());

-- Stores a list of settings exactly as it is given, which no ALTER statement can.
CREATE OR REPLACE FUNCTION twinlog.put_settings(database oid, role oid, settings text[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM pg_db_role_setting WHERE (setdatabase, setrole) = (database, role);
    INSERT INTO pg_db_role_setting SELECT database, role, settings WHERE settings <> '{}';
$$;

-- Makes new sessions read-only, or no longer. That stops what fires no trigger, such as nextval,
-- and it is how a client with target_session_attrs tells the nodes apart.
CREATE OR REPLACE FUNCTION twinlog.set_read_only(is_wanted boolean) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.put_settings(database, role, wanted)
    FROM twinlog.this_database() AS database
    -- A role's own setting would override the database's.
    CROSS JOIN LATERAL (
        SELECT 0::oid UNION SELECT setrole FROM pg_db_role_setting, unnest(setconfig) AS setting
        WHERE setdatabase IN (0, database) AND starts_with(setting, 'default_transaction_read_only=')
    ) AS roles (role)
    CROSS JOIN LATERAL (
        SELECT twinlog.settings_of(database, role) || CASE WHEN is_wanted THEN ARRAY[twinlog.read_only_setting()] END
    ) AS settings (wanted)
    WHERE wanted IS DISTINCT FROM (SELECT setconfig FROM pg_db_role_setting WHERE (setdatabase, setrole) = (database, role))
$$;

-- No trigger stops a new large object, and in version 15 not even a read-only session does. So the right
-- to make one goes. Recorded as the function's initial rights, that change is in no dump.
CREATE OR REPLACE FUNCTION twinlog.fence_large_objects(is_wanted boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    makers CONSTANT oid[] := '{lo_creat,lo_create,lo_from_bytea}'::regproc[];
    rights CONSTANT aclitem[] := ARRAY[makeaclitem(10, 10, 'EXECUTE', false)];
BEGIN
    IF is_wanted THEN
        INSERT INTO pg_init_privs SELECT oid, tableoid, 0, 'i', rights FROM pg_proc WHERE oid = ANY (makers) AND proacl IS NULL;
        UPDATE pg_proc SET proacl = rights WHERE oid = ANY (makers) AND proacl IS NULL;
    ELSE
        UPDATE pg_proc SET proacl = NULL WHERE oid = ANY (makers) AND proacl = rights AND oid IN (SELECT objoid FROM pg_init_privs);
        DELETE FROM pg_init_privs WHERE classoid = 'pg_proc'::regclass AND objoid = ANY (makers);
    END IF;
END $$;
