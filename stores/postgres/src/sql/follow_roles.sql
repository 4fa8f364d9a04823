-- On a backup: makes the roles and the database's properties what twinlog.roles() gave on the primary.
--
-- Roles belong to the whole server. One that the primary never had is left alone, and so is the one that
-- twinlog connects as. One that was here before, and differs, is kept as it is until it changes on the primary.

-- Returns the statement's error, if it fails.
CREATE OR REPLACE FUNCTION twinlog.try(statement text) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE statement;
EXCEPTION WHEN OTHERS THEN
    RETURN NEXT SQLERRM;
END $$;

-- Stands for what a role is across the server. A password cannot be told from it without the token.
CREATE OR REPLACE FUNCTION twinlog.role_digest(role jsonb) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT encode(sha256(textsend(concat((SELECT token FROM information_schema.twinlog_node),
        role - '{name,settings_here,memberships,member_of,parameters}'::text[]))), 'base64')
$$;

-- Another server has other oids for the same roles. This pairs them by name with those that are here.
CREATE OR REPLACE FUNCTION twinlog.rebase_roles(sent jsonb, keeps_own boolean) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE information_schema.twinlog_node SET roles = (
        SELECT coalesce(jsonb_object_agg(theirs.key, jsonb_build_object('name', theirs.value -> 'name', 'kept_while',
            CASE WHEN keeps_own THEN nullif(twinlog.role_digest(theirs.value), twinlog.role_digest(own.value)) END)), '{}')
        FROM jsonb_each(twinlog.roles()::jsonb -> 'roles') AS own
        JOIN jsonb_each(sent -> 'roles') AS theirs ON theirs.value -> 'name' = own.value -> 'name')
$$;

-- As twinlog.memberships() would give them on this server. An older one leaves out what would give more than the primary has.
CREATE OR REPLACE FUNCTION twinlog.wanted_memberships(role jsonb)
RETURNS TABLE (granted text, grantor text, admin boolean, inherit boolean, set boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT m.role, CASE WHEN has_options THEN grantor END, bool_or(admin), bool_or(inherit) FILTER (WHERE has_options), bool_or(set) FILTER (WHERE has_options)
    FROM (
        SELECT * FROM jsonb_to_recordset(role -> 'memberships') AS m (role text, grantor text, admin boolean, inherit boolean, set boolean)
        UNION ALL
        -- As format 1 has journaled them.
        SELECT value ->> 3, NULL, (value ->> 0)::boolean, (value ->> 1)::boolean, (value ->> 2)::boolean
        FROM jsonb_each(nullif(role -> 'member_of', 'null'))
    ) AS m CROSS JOIN (SELECT current_setting('server_version_num')::int >= 160000) AS server (has_options)
    WHERE has_options OR set IS NOT FALSE
    GROUP BY 1, 2
$$;

-- How this server differs, and the statement that repairs each difference. It shows no password.
CREATE OR REPLACE FUNCTION twinlog.role_differences(sent jsonb) RETURNS TABLE (object text, difference text, statement text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
    WITH here AS MATERIALIZED (
        SELECT twinlog.roles()::jsonb AS state, twinlog.this_database() AS database, quote_ident(current_database()) AS database_name
    ), pairs AS MATERIALIZED (
        SELECT theirs.value ->> 'name' AS name, own.key::oid AS oid, theirs.value AS wanted, own.value AS present,
            -- Two databases of one server have the same roles.
            sent -> 'server' <> state -> 'server' AS is_apart,
            theirs.value ->> 'name' <> session_user AND twinlog.role_digest(theirs.value)
                IS DISTINCT FROM (SELECT roles -> theirs.key ->> 'kept_while' FROM information_schema.twinlog_node) AS is_followed
        FROM here CROSS JOIN LATERAL (
            SELECT * FROM jsonb_each(sent -> 'roles')
            UNION ALL
            -- A built-in role is sent only if it has been given something.
            SELECT key, value || '{"memberships": [], "parameters": []}' FROM jsonb_each(state -> 'roles')
            WHERE starts_with(value ->> 'name', 'pg_') AND sent ? 'database' AND NOT sent -> 'roles' ? key
        ) AS theirs
        LEFT JOIN jsonb_each(state -> 'roles') AS own ON own.value -> 'name' = theirs.value -> 'name'
    ), wanted AS MATERIALIZED (
        SELECT name, m.* FROM pairs, twinlog.wanted_memberships(wanted) AS m WHERE is_apart
    ), present AS MATERIALIZED (
        SELECT name, is_followed OR name = session_user AS may_lose, m.* FROM pairs, twinlog.wanted_memberships(present) AS m WHERE is_apart
    ), grants AS MATERIALIZED (
        SELECT g.*, bool_or(is_wanted) AS is_wanted FROM here,
            LATERAL (VALUES (true, sent -> 'database' -> 'grants'), (false, state -> 'database' -> 'grants')) AS sides (is_wanted, list),
            jsonb_to_recordset(list) AS g (privilege text, grantee text, grantor text, is_grantable boolean)
        WHERE sent ? 'database' AND privilege IN ('CREATE', 'CONNECT', 'TEMPORARY')
        GROUP BY 1, 2, 3, 4 HAVING count(*) = 1
    )
    SELECT object, difference, statement FROM (
        SELECT 1, 'roles', format('the role %I %s', name, CASE WHEN present IS NULL THEN 'is missing' ELSE 'has other options or another password' END),
            -- No statement takes an expiry away.
            format('%s ROLE %I %s PASSWORD %L; COMMENT ON ROLE %2$I IS %5$L; UPDATE pg_authid SET rolvaliduntil = %6$L WHERE rolname = %2$L; '
                'SELECT twinlog.put_settings(0, oid, %7$L) FROM pg_roles WHERE rolname = %2$L',
                CASE WHEN present IS NULL THEN 'CREATE' ELSE 'ALTER' END, name, substring(wanted ->> 'options' FROM '^[A-Z ]+-?[0-9]+$'),
                wanted ->> 'password', wanted ->> 'comment', wanted ->> 'valid_until',
                ARRAY(SELECT jsonb_array_elements_text(nullif(wanted -> 'settings', 'null'))))
        FROM pairs WHERE is_apart AND is_followed AND NOT starts_with(name, 'pg_') AND (present IS NULL OR twinlog.role_digest(wanted) <> twinlog.role_digest(present))
        UNION ALL
        SELECT 2, 'roles', format('%I is a member of %I', name, granted),
            format('REVOKE %I FROM %I %s CASCADE', granted, name, 'GRANTED BY ' || quote_ident(grantor))
        FROM present WHERE may_lose AND (starts_with(granted, 'pg_') OR granted IN (SELECT name FROM pairs))
            AND NOT EXISTS (SELECT FROM wanted WHERE (wanted.name, wanted.granted, wanted.grantor) IS NOT DISTINCT FROM (present.name, present.granted, present.grantor)
                AND (wanted.admin OR NOT present.admin))
        UNION ALL
        SELECT 3, 'roles', format('%I lacks its membership in %I', name, granted),
            format('GRANT %I TO %I %s %s', granted, name,
                CASE WHEN set IS NOT NULL THEN format('WITH ADMIN %s, INHERIT %s, SET %s', admin::text, inherit::text, set::text)
                    WHEN admin THEN 'WITH ADMIN OPTION' END,
                'GRANTED BY ' || quote_ident(grantor))
        FROM wanted WHERE NOT EXISTS (SELECT FROM present
            WHERE (wanted.name, wanted.granted, wanted.grantor) IS NOT DISTINCT FROM (present.name, present.granted, present.grantor)
                AND (present.admin OR NOT wanted.admin) AND (wanted.set IS NULL OR (wanted.inherit, wanted.set) = (present.inherit, present.set)))
        UNION ALL
        SELECT CASE WHEN is_wanted THEN 3 ELSE 2 END, 'roles', format('%I has other rights to the parameter %I', name, given ->> 1),
            format(CASE WHEN is_wanted THEN 'GRANT %s ON PARAMETER %I TO %I %s' ELSE 'REVOKE %s ON PARAMETER %I FROM %I CASCADE' END,
                CASE given ->> 0 WHEN 'SET' THEN 'SET' ELSE 'ALTER SYSTEM' END, given ->> 1, name, CASE WHEN (given -> 2)::boolean THEN 'WITH GRANT OPTION' END)
        FROM pairs, LATERAL (VALUES (true, wanted, present), (false, present, wanted)) AS sides (is_wanted, one, other),
            jsonb_array_elements(one -> 'parameters') AS given
        WHERE is_apart AND is_followed AND NOT coalesce(other, '{"parameters": []}') -> 'parameters' @> jsonb_build_array(given)
        UNION ALL
        SELECT 4, 'database', format('the settings of %I in it are %s, and on the primary %s', name, present -> 'settings_here', wanted -> 'settings_here'),
            format('SELECT twinlog.put_settings(%s, %s, %L)', database, oid, ARRAY(SELECT jsonb_array_elements_text(nullif(wanted -> 'settings_here', 'null'))))
        FROM pairs, here WHERE name <> session_user AND wanted -> 'settings_here' <> present -> 'settings_here'
        UNION ALL
        SELECT 4, 'database', format('its %s: %s, and on the primary %s', replace(key, '_', ' '), own, value), CASE key
            WHEN 'owner' THEN format('ALTER DATABASE %s OWNER TO %I', database_name, value #>> '{}')
            WHEN 'connection_limit' THEN format('ALTER DATABASE %s CONNECTION LIMIT %s', database_name, value::int)
            WHEN 'comment' THEN format('COMMENT ON DATABASE %s IS %L', database_name, value #>> '{}')
            ELSE format('SELECT twinlog.put_settings(%s, 0, %L)', database, ARRAY(SELECT jsonb_array_elements_text(value))) END
        FROM here, jsonb_each((sent -> 'database') - 'grants'),
            LATERAL (SELECT CASE key WHEN 'settings' THEN to_jsonb(coalesce(twinlog.settings_of(database, 0), '{}')) ELSE state -> 'database' -> key END) AS o (own)
        WHERE value <> own
        UNION ALL
        SELECT CASE WHEN is_wanted THEN 6 ELSE 5 END, 'database',
            format('%s %s the right %s', coalesce(quote_ident(grantee), 'PUBLIC'), CASE WHEN is_wanted THEN 'lacks' ELSE 'has' END, privilege),
            format('SET LOCAL ROLE %I; %s; RESET ROLE', grantor,
                format(CASE WHEN is_wanted THEN 'GRANT %s ON DATABASE %s TO %s %s' ELSE 'REVOKE %s ON DATABASE %s FROM %s CASCADE' END,
                    privilege, database_name, coalesce(quote_ident(grantee), 'PUBLIC'), CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END))
        FROM grants, here
    ) AS found (step, object, difference, statement)
    ORDER BY step
$$;

-- Gives the `known` roles the names that they have among `theirs`, and returns them as they are then. They
-- may have traded names, so each goes by a spare one first. So does a dropped one whose name is wanted.
CREATE OR REPLACE FUNCTION twinlog.rename_roles(known jsonb, theirs jsonb) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted CONSTANT text[] := ARRAY(SELECT theirs -> key ->> 'name' FROM jsonb_each(known) WHERE theirs -> key -> 'name' <> value -> 'name');
    each record;
BEGIN
    FOR is_spare IN REVERSE 1 .. 0 LOOP
        FOR each IN SELECT key, name, CASE is_spare WHEN 1 THEN 'twinlog_renamed_' || key ELSE new_name END AS next
            FROM jsonb_each(known), jsonb_extract_path_text(value, 'name') AS name, jsonb_extract_path_text(theirs, key, 'name') AS new_name
            WHERE coalesce(name <> new_name, is_spare = 1 AND name = ANY (wanted)) AND name <> session_user
        LOOP
            IF NOT EXISTS (SELECT FROM twinlog.try(format('ALTER ROLE %I RENAME TO %I', each.name, each.next))) THEN
                known := jsonb_set(known, ARRAY[each.key, 'name'], to_jsonb(each.next));
            END IF;
        END LOOP;
    END LOOP;
    RETURN known;
END $$;

-- Returns what failed, which is left out, since the tables must not wait for it. Unless they are
-- `is_current`, the roles may be from before others were made, so none is dropped.
CREATE OR REPLACE FUNCTION twinlog.follow_roles(sent jsonb, is_current boolean) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    known jsonb := (SELECT roles FROM information_schema.twinlog_node FOR UPDATE);
    theirs CONSTANT jsonb := sent -> 'roles';
    each record;
    remaining jsonb := '{}';
    statements text[];
    earlier text[];
    failures text[];
BEGIN
    IF known IS NULL THEN
        PERFORM twinlog.rebase_roles(sent, true);
        known := (SELECT roles FROM information_schema.twinlog_node);
    END IF;
    IF sent ->> 'server' <> twinlog.roles() ->> 'server' THEN
        known := twinlog.rename_roles(known, theirs);
        -- One that was dropped and made anew goes on from what it was here.
        SELECT coalesce(jsonb_object_agg(key, value), '{}') INTO remaining FROM jsonb_each(known)
        WHERE value ->> 'name' NOT IN (SELECT value ->> 'name' FROM jsonb_each(theirs) UNION ALL SELECT session_user)
            AND NOT starts_with(value ->> 'name', 'pg_') AND key <> '0';
    END IF;

    -- One statement can need another's effect, as a grant needs its grantor's own.
    FOR round IN 1 .. 20 LOOP
        statements := ARRAY(SELECT statement FROM twinlog.role_differences(sent));
        EXIT WHEN statements = '{}' OR statements = earlier;
        failures := ARRAY(SELECT twinlog.try(statement) FROM unnest(statements) AS statement);
        earlier := statements;
    END LOOP;
    RETURN QUERY SELECT unnest(failures) WHERE statements <> '{}';

    -- Only now has the database let go of them.
    FOR each IN SELECT key, value ->> 'name' AS name FROM jsonb_each(remaining) WHERE is_current LOOP
        RETURN QUERY SELECT twinlog.try(format('DROP ROLE IF EXISTS %I', each.name));
        IF FOUND THEN
            -- Something here still depends on it. It is tried again the next time.
            PERFORM twinlog.try(format('ALTER ROLE %I NOLOGIN', each.name));
        ELSE
            remaining := remaining - each.key;
        END IF;
    END LOOP;
    UPDATE information_schema.twinlog_node SET roles = remaining || (
        SELECT jsonb_object_agg(key, jsonb_build_object('name', value -> 'name', 'kept_while',
            CASE WHEN known -> key ->> 'kept_while' = twinlog.role_digest(value) THEN known -> key -> 'kept_while' END))
        FROM jsonb_each(theirs));
    PERFORM twinlog.set_read_only(true);
END $$;
