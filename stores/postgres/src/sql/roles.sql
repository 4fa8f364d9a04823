-- The roles, and the database's own properties. No trigger tells of a change to either, so all of
-- this is sent whenever any of it has changed.

-- The server's first role has another name on each server, so as a grantor it is NULL. Before
-- version 16 a membership has no grantor that matters, and no options but the first.
CREATE OR REPLACE FUNCTION twinlog.memberships(member_oid oid) RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(json_agg(json_build_object(
        'role', pg_get_userbyid(roleid),
        'grantor', CASE WHEN options ? 'set_option' THEN pg_get_userbyid(nullif(grantor, 10)) END,
        'admin', admin_option, 'inherit', options -> 'inherit_option', 'set', options -> 'set_option') ORDER BY roleid, grantor), '[]')
    FROM pg_auth_members AS m, to_jsonb(m) AS options WHERE member = member_oid
$$;

CREATE OR REPLACE FUNCTION twinlog.database() RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT json_build_object(
        'owner', pg_get_userbyid(datdba),
        'connection_limit', datconnlimit,
        'comment', shobj_description(d.oid, 'pg_database'),
        -- Those for all databases decide how a session behaves here too.
        'settings', ARRAY(SELECT setting FROM unnest(twinlog.settings_of(0, 0)) AS setting WHERE NOT EXISTS (
                SELECT FROM unnest(twinlog.settings_of(d.oid, 0)) AS own WHERE split_part(own, '=', 1) = split_part(setting, '=', 1)))
            || twinlog.settings_of(d.oid, 0),
        'grants', ARRAY(SELECT json_build_object('privilege', privilege_type, 'grantee', pg_get_userbyid(nullif(grantee, 0)),
                'grantor', pg_get_userbyid(grantor), 'is_grantable', is_grantable)
            FROM aclexplode(nullif(coalesce(datacl, acldefault('d', datdba)), '{}'))))
    FROM pg_database AS d WHERE datname = current_database()
$$;

CREATE OR REPLACE FUNCTION twinlog.roles() RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO, MDY' AS $$
    SELECT json_build_object(
        'server', (SELECT system_identifier FROM pg_control_system()) || ' ' || pg_postmaster_start_time(),
        'database', twinlog.database(),
        'roles', json_object_agg(r.oid, json_build_object(
            'name', rolname,
            'options', format('%sSUPERUSER %sINHERIT %sCREATEROLE %sCREATEDB %sLOGIN %sREPLICATION %sBYPASSRLS',
                VARIADIC ARRAY(SELECT CASE WHEN has THEN '' ELSE 'NO' END FROM unnest(ARRAY[
                    rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls]) AS has))
                || ' CONNECTION LIMIT ' || rolconnlimit,
            'password', rolpassword,
            'valid_until', rolvaliduntil::text,
            'comment', shobj_description(r.oid, 'pg_authid'),
            'settings', twinlog.settings_of(0, nullif(r.oid, 0)),
            'settings_here', twinlog.settings_of(twinlog.this_database(), nullif(r.oid, 0)),
            'memberships', twinlog.memberships(r.oid),
            'parameters', ARRAY(SELECT json_build_array(privilege_type, parname, is_grantable)
                FROM pg_parameter_acl, aclexplode(paracl) WHERE grantee = r.oid AND NOT rolsuper ORDER BY parname, privilege_type)
        ) ORDER BY r.oid))
    FROM (
        SELECT oid, rolname, rolsuper, rolinherit, rolcreaterole, rolcreatedb, rolcanlogin, rolreplication, rolbypassrls,
            rolconnlimit, rolpassword, rolvaliduntil
        FROM pg_authid
        WHERE NOT starts_with(rolname, 'pg_')
            OR oid IN (SELECT member FROM pg_auth_members UNION SELECT (aclexplode(paracl)).grantee FROM pg_parameter_acl)
        UNION ALL
        -- It can have rights to parameters.
        SELECT 0, 'public', false, false, false, false, false, false, false, -1, NULL, NULL
    ) AS r
$$;
