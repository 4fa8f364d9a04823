-- The statements that give the language sql its rights, unless those are the usual ones. No dump has them.
SELECT to_json(ARRAY(
    SELECT 'REVOKE USAGE ON LANGUAGE sql FROM PUBLIC' WHERE NOT has_language_privilege('public', 'sql', 'USAGE')
    UNION
    SELECT format('GRANT USAGE ON LANGUAGE sql TO %s%s', grantee::regrole, CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
    FROM pg_language, aclexplode(lanacl) WHERE lanname = 'sql' AND grantee NOT IN (0, lanowner)
    ORDER BY 1))
