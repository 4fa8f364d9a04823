-- Runs statements that may call a user's code, with no more than that user's rights.

-- A cast through this type is always the other type's own input or output, and never a cast that a user has made.
DO $$
BEGIN
    IF to_regtype('twinlog.literal') IS NULL THEN
        CREATE TYPE twinlog.literal;
        CREATE FUNCTION twinlog.literal_in(cstring) RETURNS twinlog.literal LANGUAGE internal IMMUTABLE STRICT AS 'textin';
        CREATE FUNCTION twinlog.literal_out(twinlog.literal) RETURNS cstring LANGUAGE internal IMMUTABLE STRICT AS 'textout';
        CREATE TYPE twinlog.literal (INPUT = twinlog.literal_in, OUTPUT = twinlog.literal_out, LIKE = text, CATEGORY = 'S');
    END IF;
END $$;

-- The search path or the time zone that this session began with. Resetting one is much quicker than reading pg_settings.
CREATE OR REPLACE FUNCTION twinlog.initial_setting(name text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' RETURN set_config(name, NULL, true);

-- A setting as a session of that role would have it in this database.
CREATE OR REPLACE FUNCTION twinlog.setting_for(role oid, wanted text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(
        (SELECT substr(setting, length(wanted) + 2) FROM pg_db_role_setting, unnest(setconfig) AS setting
         WHERE setdatabase IN (0, twinlog.this_database()) AND setrole IN (0, role) AND starts_with(setting, wanted || '=')
         ORDER BY setrole DESC, setdatabase DESC LIMIT 1),
        twinlog.initial_setting(wanted))
$$;

-- What a role's code expects. Built-in names come first, so that twinlog's own statements keep their meaning.
CREATE OR REPLACE FUNCTION twinlog.settings_for(role oid) RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT json_build_object(
        'search_path', concat_ws(', ', 'pg_catalog', nullif(twinlog.setting_for(role, 'search_path'), ''), 'pg_temp'),
        'TimeZone', twinlog.setting_for(role, 'TimeZone'))
$$;

-- The role that runs a relation's code. That is its owner, unless a superuser owns it and it calls an
-- ordinary user's function, itself or through a column's type. Then it is that user.
CREATE OR REPLACE FUNCTION twinlog.role_for(relation regclass) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner record;
BEGIN
    SELECT r.oid, rolsuper INTO STRICT owner FROM pg_class AS c JOIN pg_roles AS r ON r.oid = relowner WHERE c.oid = relation;
    IF NOT owner.rolsuper OR NOT EXISTS (SELECT FROM pg_proc AS p JOIN pg_roles AS r ON r.oid = proowner WHERE p.oid >= 16384 AND NOT rolsuper) THEN
        RETURN owner.oid;
    END IF;
    RETURN coalesce((
        WITH RECURSIVE needed (classid, objid) AS (
            SELECT 'pg_class'::regclass::oid, relation::oid
            UNION
            SELECT next.* FROM needed, LATERAL (
                SELECT refclassid, refobjid FROM pg_depend AS d
                WHERE (d.classid, d.objid) = (needed.classid, needed.objid) AND refobjid >= 16384
                    -- A foreign key is not checked.
                    AND (deptype <> 'n' OR refclassid <> 'pg_class'::regclass)
                UNION ALL
                -- Its parts: indexes, checks, generated columns, statistics, and a composite type's columns.
                SELECT d.classid, d.objid FROM pg_depend AS d
                WHERE (refclassid, refobjid) = (needed.classid, needed.objid) AND deptype IN ('a', 'i')
                    AND d.classid = ANY ('{pg_class,pg_constraint,pg_attrdef,pg_statistic_ext}'::regclass[])
                    AND NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = d.objid AND inhparent = needed.objid)
            ) AS next
        )
        SELECT min(proowner) FROM needed JOIN pg_proc AS p ON (classid, objid) = (p.tableoid, p.oid)
        JOIN pg_roles AS r ON r.oid = proowner WHERE NOT rolsuper
    ), owner.oid);
END $$;

-- False if PostgreSQL would run a user's code as the superuser in an ANALYZE or a TRUNCATE, which it does as the owner.
CREATE OR REPLACE FUNCTION twinlog.is_safe_as_owner(relation regclass) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT relowner = twinlog.role_for(relation) FROM pg_class WHERE oid = relation
$$;

-- Returns the statement's count of rows. It has `arguments` as $1.
CREATE OR REPLACE FUNCTION twinlog.run(statement text, settings json, arguments bytea[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    affected bigint;
BEGIN
    PERFORM pg_catalog.set_config(key, value, true) FROM pg_catalog.json_each_text(settings);
    EXECUTE statement USING arguments;
    GET DIAGNOSTICS affected = ROW_COUNT;
    -- Triggers that are left for the commit would run as the superuser.
    SET CONSTRAINTS ALL IMMEDIATE;
    RETURN affected;
END $$;

-- Nothing that a role's code has left in this session may last, but the cursor that `statement` may have declared.
CREATE OR REPLACE FUNCTION twinlog.reset_session(settings json, encoding text, statement text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    cursor text;
BEGIN
    PERFORM set_config(key, value, false) FROM json_each_text(settings);
    PERFORM set_config('client_encoding', encoding, false), set_config('row_security', 'off', false),
        set_config('statement_timeout', '0', false), set_config('twinlog.unfenced', 'on', false),
        set_config('twinlog.internal', 'on', false);
    FOREACH cursor IN ARRAY ARRAY(SELECT name FROM pg_cursors AS c WHERE name <> '' AND c.statement <> reset_session.statement) LOOP
        EXECUTE format('CLOSE %I', cursor);
    END LOOP;
END $$;

-- On a backup: fails if one trigger has put off another until the commit, where it would run as the superuser.
CREATE OR REPLACE FUNCTION twinlog.require_nothing_deferred() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    deferring record;
BEGIN
    FOR deferring IN SELECT DISTINCT tgrelid::regclass, relowner::regrole FROM pg_trigger JOIN pg_class AS c ON c.oid = tgrelid
        -- The first condition has an index, which passes over every table's fence.
        WHERE tgconstraint > 0 AND tgdeferrable AND tgenabled IN ('A', 'R') AND NOT pg_is_other_temp_schema(relnamespace)
            AND pg_current_xact_id_if_assigned() IS NOT NULL AND twinlog.role() = 'backup'
    LOOP
        -- This changes nothing.
        EXECUTE format('ALTER TABLE %s OWNER TO %s', deferring.tgrelid, deferring.relowner);
    END LOOP;
END $$;

-- A role's code could undo a SET ROLE, but cannot leave a SECURITY DEFINER function.
CREATE OR REPLACE FUNCTION twinlog.define_runner(name text, role regrole) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE OR REPLACE FUNCTION pg_temp.%I(statement text, settings json, arguments bytea[]) RETURNS bigint '
        'LANGUAGE plpgsql SECURITY DEFINER AS ''BEGIN RETURN twinlog.run(statement, settings, arguments); END''; '
        'ALTER FUNCTION pg_temp.%1$I(text, json, bytea[]) OWNER TO %s', name, role);
END $$;

-- The role's code could alter its runner, so that is defined anew for each use. A new one each time would take a lock each.
CREATE OR REPLACE FUNCTION twinlog.run_as(role text, statement text, settings json, arguments bytea[]) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own CONSTANT json := twinlog.settings();
    encoding CONSTANT text := current_setting('client_encoding');
    is_other CONSTANT boolean := role <> current_user;
    affected bigint;
BEGIN
    IF is_other THEN
        PERFORM twinlog.define_runner('twinlog_as', quote_ident(role)::regrole);
        affected := pg_temp.twinlog_as(statement, settings, arguments);
    ELSE
        affected := twinlog.run(statement, settings, arguments);
    END IF;
    PERFORM twinlog.reset_session(own, encoding, statement);
    IF is_other THEN
        ALTER FUNCTION pg_temp.twinlog_as(text, json, bytea[]) SECURITY INVOKER;
        ALTER FUNCTION pg_temp.twinlog_as(text, json, bytea[]) OWNER TO CURRENT_USER;
        -- A table with an open cursor cannot be altered, so that check is made when the cursor is closed.
        IF NOT starts_with(statement, 'DECLARE twinlog_rows ') THEN
            PERFORM twinlog.require_nothing_deferred();
        END IF;
    END IF;
    RETURN affected;
END $$;
