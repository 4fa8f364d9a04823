-- Default privileges may have given others rights to twinlog's tables, or none to its functions.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT DISTINCT oid::regclass AS name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS grantee
        FROM pg_class, aclexplode(nullif(relacl, '{}'))
        WHERE relnamespace = 'twinlog'::regnamespace AND grantee <> relowner AND relname <> 'progress'
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', given.name, given.grantee);
    END LOOP;
    FOR given IN
        SELECT DISTINCT grantee::regrole FROM pg_namespace, aclexplode(nspacl)
        WHERE nspname = 'twinlog' AND grantee NOT IN (0, nspowner)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA twinlog FROM %s CASCADE', given.grantee);
    END LOOP;
END $$;
REVOKE CREATE ON SCHEMA twinlog FROM PUBLIC;
GRANT EXECUTE ON FUNCTION twinlog.settings, twinlog.is_set, twinlog.require_unfenced TO PUBLIC;
