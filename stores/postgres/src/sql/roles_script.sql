-- The statements that make the roles $1 on another server. Each that is missing is made first, and so is told from
-- one that was there by a setting of the session.
WITH roles AS (
    SELECT key::bigint AS id, value AS role, value ->> 'name' AS name, 'twinlog.made_' || key AS made
    FROM jsonb_each($1::jsonb -> 'roles') WHERE key <> '0' AND NOT starts_with(value ->> 'name', 'pg_')
)
SELECT 'DO ' || quote_literal('BEGIN IF ' || condition || ' THEN ' || statements || ' END IF; END') || ';' FROM (
    SELECT 1, id, format('NOT EXISTS (SELECT FROM pg_catalog.pg_roles WHERE rolname = %L)', name),
        format('CREATE ROLE %1$I %2$s PASSWORD %3$L%4$s; COMMENT ON ROLE %1$I IS %5$L; SET %6$s = on;', name,
            substring(role ->> 'options' FROM '^[A-Z ]+-?[0-9]+$'), role ->> 'password',
            ' VALID UNTIL ' || quote_literal(role ->> 'valid_until'), role ->> 'comment', made)
    FROM roles
    UNION ALL
    -- No statement takes a list, such as a search path, as it is stored.
    SELECT 2, id, format('current_setting(%L, true) = ''on''', made),
        format(CASE WHEN key !~ '^(search_path|temp_tablespaces|(local|session)_preload_libraries)$' THEN 'ALTER ROLE %3$I SET %4$s = %2$L;'
            ELSE 'PERFORM set_config(%1$L, %2$L, true); ALTER ROLE %3$I SET %4$s FROM CURRENT;' END,
            key, substr(setting, length(key) + 2), name, substring(key FROM '^[A-Za-z0-9_.]+$'))
    FROM roles, jsonb_array_elements_text(nullif(role -> 'settings', 'null')) AS setting, split_part(setting, '=', 1) AS key
    UNION ALL
    SELECT 3, id, format('current_setting(%L, true) = ''on''', made),
        format('GRANT %I TO %I%s;', m.role, name, CASE
            WHEN set IS NOT NULL THEN format(' WITH ADMIN %s, INHERIT %s, SET %s', admin::text, inherit::text, set::text)
            WHEN admin THEN ' WITH ADMIN OPTION' END)
    FROM roles, jsonb_to_recordset(roles.role -> 'memberships') AS m (role text, admin boolean, inherit boolean, set boolean)
) AS steps (step, id, condition, statements)
ORDER BY step, id
