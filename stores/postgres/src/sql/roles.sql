-- No trigger tells of a change to a role, so all roles are sent whenever any has changed.
CREATE OR REPLACE FUNCTION twinlog.roles() RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
    SELECT json_build_object(
        'server', (SELECT system_identifier FROM pg_control_system()) || ' ' || pg_postmaster_start_time(),
        'roles', json_object_agg(r.oid, json_build_object(
            'name', rolname,
            'options', format('%sSUPERUSER %sINHERIT %sCREATEROLE %sCREATEDB %sLOGIN %sREPLICATION %sBYPASSRLS',
                VARIADIC ARRAY(SELECT CASE WHEN has THEN '' ELSE 'NO' END FROM unnest(ARRAY[
                    rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls]) AS has))
                || ' CONNECTION LIMIT ' || rolconnlimit,
            'password', rolpassword,
            'valid_until', rolvaliduntil::text,
            'comment', shobj_description(r.oid, 'pg_authid'),
            'settings', (SELECT setconfig FROM pg_db_role_setting WHERE (setdatabase, setrole) = (0, r.oid)),
            'settings_here', (SELECT setconfig FROM pg_db_role_setting JOIN pg_database AS d ON d.oid = setdatabase
                              WHERE setrole = r.oid AND datname = current_database()),
            -- Version 16 has added two options.
            'member_of', (SELECT json_object_agg(roleid, options ORDER BY roleid) FROM (
                SELECT roleid, json_build_array(bool_or(admin_option), bool_or((to_jsonb(m) ->> 'inherit_option')::boolean),
                    bool_or((to_jsonb(m) ->> 'set_option')::boolean), pg_get_userbyid(roleid))
                FROM pg_auth_members AS m WHERE member = r.oid GROUP BY roleid) AS memberships (roleid, options))
        ) ORDER BY r.oid))
    FROM pg_authid AS r WHERE rolname NOT LIKE 'pg\_%'
$$;

-- A statement that fails is left out, since the tables must not wait for it. Returns its error.
CREATE OR REPLACE FUNCTION twinlog.try(statement text) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE statement;
EXCEPTION WHEN OTHERS THEN
    RETURN NEXT SQLERRM;
END $$;

-- `target` is a role, or a role in a database, as SQL writes it.
CREATE OR REPLACE FUNCTION twinlog.follow_settings(target text, settings jsonb) RETURNS SETOF text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.try(statement) FROM (
        SELECT format('ALTER ROLE %s RESET ALL', target)
        UNION ALL
        SELECT format('ALTER ROLE %s SET %I = %s', target, name, CASE
            -- Each item of these lists is stored in quotes of its own.
            WHEN name IN ('search_path', 'temp_tablespaces', 'session_preload_libraries', 'local_preload_libraries') THEN
                (SELECT string_agg(quote_literal(coalesce(replace(item[1], '""', '"'), item[2])), ', ')
                 FROM regexp_matches(given, '"((?:[^"]|"")*)"|([^", ]+)', 'g') AS item)
            ELSE quote_literal(given) END)
        FROM jsonb_array_elements_text(nullif(settings, 'null')) AS s (setting),
            split_part(setting, '=', 1) AS name, substr(setting, length(name) + 2) AS given
    ) AS statements (statement)
$$;

-- On a backup: makes the changes since the roles were last sent, and returns what failed. Roles
-- that the primary never had are left alone, and so is the one that twinlog connects as. Unless
-- they are `is_current`, the roles may be from before others were made, so none is dropped.
CREATE OR REPLACE FUNCTION twinlog.follow_roles(sent jsonb, is_current boolean) RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
DECLARE
    known jsonb := (SELECT roles FROM twinlog.node FOR UPDATE);
    each record;
    granted record;
    remaining jsonb;
BEGIN
    -- A first copy has made the roles, and two databases of one server have the same.
    IF known IS NULL OR sent ->> 'server' = twinlog.roles() ->> 'server' THEN
        UPDATE twinlog.node SET roles = sent -> 'roles';
        RETURN;
    END IF;
    sent := sent -> 'roles';
    -- One that was dropped and made anew goes on from what it was here.
    FOR each IN SELECT old.key AS before, new.key AS after, old.value FROM jsonb_each(known) AS old, jsonb_each(sent) AS new
        WHERE NOT sent ? old.key AND NOT known ? new.key AND old.value -> 'name' = new.value -> 'name'
    LOOP
        known := known - each.before || jsonb_build_object(each.after, each.value);
    END LOOP;
    remaining := CASE WHEN is_current THEN '{}' ELSE known END;
    FOR each IN SELECT key, value, value ->> 'name' AS name FROM jsonb_each(known) WHERE NOT sent ? key LOOP
        -- Another may have taken its name.
        CONTINUE WHEN each.name = session_user OR NOT is_current
            OR EXISTS (SELECT FROM jsonb_each(sent) WHERE value ->> 'name' = each.name);
        RETURN QUERY SELECT twinlog.try(format('DROP ROLE IF EXISTS %I', each.name));
        IF FOUND THEN
            -- Something here still depends on it. It is tried again at the next change.
            PERFORM twinlog.try(format('ALTER ROLE %I NOLOGIN', each.name));
            remaining := remaining || jsonb_build_object(each.key, each.value);
        END IF;
    END LOOP;

    FOR each IN SELECT value AS new, known -> key AS old, value ->> 'name' AS name FROM jsonb_each(sent)
        WHERE value IS DISTINCT FROM known -> key AND session_user NOT IN (value ->> 'name', coalesce(known -> key ->> 'name', ''))
    LOOP
        IF each.old ->> 'name' <> each.name AND to_regrole(quote_ident(each.name)) IS NULL THEN
            RETURN QUERY SELECT twinlog.try(format('ALTER ROLE %I RENAME TO %I', each.old ->> 'name', each.name));
        END IF;
        RETURN QUERY SELECT twinlog.try(format('%s ROLE %I %s PASSWORD %L %s; COMMENT ON ROLE %2$I IS %6$L',
            CASE WHEN to_regrole(quote_ident(each.name)) IS NULL THEN 'CREATE' ELSE 'ALTER' END, each.name,
            substring(each.new ->> 'options' FROM '^[A-Z ]+-?\d+$'), each.new ->> 'password',
            'VALID UNTIL ' || quote_literal(each.new ->> 'valid_until'), each.new ->> 'comment'));
        -- No statement takes an expiry away.
        UPDATE pg_authid SET rolvaliduntil = NULL
        WHERE rolname = each.name AND rolvaliduntil IS NOT NULL AND each.new ->> 'valid_until' IS NULL;
        RETURN QUERY SELECT twinlog.follow_settings(quote_ident(each.name), each.new -> 'settings');
        RETURN QUERY SELECT twinlog.follow_settings(format('%I IN DATABASE %I', each.name, current_database()), each.new -> 'settings_here');
    END LOOP;

    -- Only now do all roles exist. Memberships go first, so that none makes a circle meanwhile.
    FOR granted IN
        SELECT member.value ->> 'name' AS member, new.value AS options,
            coalesce(sent -> roleid ->> 'name', new.value ->> 3, previous ->> 3) AS role
        FROM jsonb_each(sent) AS member,
            LATERAL (SELECT coalesce(nullif(known -> member.key -> 'member_of', 'null'), '{}'),
                coalesce(nullif(member.value -> 'member_of', 'null'), '{}')) AS lists (before, after),
            LATERAL (SELECT key, old.value, new.value FROM jsonb_each(before) AS old FULL JOIN jsonb_each(after) AS new USING (key))
                AS new (roleid, previous, value)
        WHERE previous - 3 IS DISTINCT FROM new.value - 3
        ORDER BY new.value IS NOT NULL
    LOOP
        CONTINUE WHEN to_regrole(quote_ident(granted.role)) IS NULL AND granted.options IS NULL;
        RETURN QUERY SELECT twinlog.try(format('REVOKE %I FROM %I CASCADE;', granted.role, granted.member) || CASE
            WHEN granted.options IS NULL THEN ''
            WHEN granted.options ->> 1 IS NOT NULL AND current_setting('server_version_num')::int >= 160000 THEN
                format('GRANT %I TO %I WITH ADMIN %s, INHERIT %s, SET %s', granted.role, granted.member,
                    (granted.options -> 0)::boolean::text, (granted.options -> 1)::boolean::text, (granted.options -> 2)::boolean::text)
            -- An older server could only give more than the primary has.
            WHEN granted.options ->> 2 = 'false' THEN ''
            ELSE format('GRANT %I TO %I %s', granted.role, granted.member,
                CASE WHEN (granted.options -> 0)::boolean THEN 'WITH ADMIN OPTION' END)
        END);
    END LOOP;
    UPDATE twinlog.node SET roles = remaining || sent;
END $$;

-- Another server has other oids for the same roles. This pairs them by name with those that are
-- here, as they are here or else as they were sent, so that follow_roles can go on from there.
CREATE OR REPLACE FUNCTION twinlog.rebase_roles(sent jsonb, as_here boolean) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH theirs AS (SELECT key, value, value ->> 'name' AS name FROM jsonb_each(sent -> 'roles'))
    UPDATE twinlog.node SET roles = (
        SELECT coalesce(jsonb_object_agg(theirs.key, CASE WHEN NOT as_here THEN theirs.value ELSE
            own.value || jsonb_build_object('member_of', (
                SELECT jsonb_object_agg(coalesce(granted.key, m.key), m.value)
                FROM jsonb_each(nullif(own.value -> 'member_of', 'null')) AS m
                LEFT JOIN theirs AS granted ON granted.name = m.value ->> 3
                WHERE granted.key IS NOT NULL OR m.key::bigint < 16384)) END), '{}')
        FROM jsonb_each(twinlog.roles()::jsonb -> 'roles') AS own JOIN theirs ON name = own.value ->> 'name')
$$;
