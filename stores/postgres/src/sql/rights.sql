-- Default privileges may have given others rights to twinlog's tables, or none to its functions.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT DISTINCT oid::regclass AS name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS grantee
        FROM pg_class, aclexplode(nullif(relacl, '{}'))
        WHERE grantee <> relowner AND (relnamespace = 'twinlog'::regnamespace AND relname <> 'progress'
            OR relnamespace = 'information_schema'::regnamespace AND relname LIKE 'twinlog\_%')
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', given.name, given.grantee);
    END LOOP;
    FOR given IN
        SELECT DISTINCT grantee::regrole FROM pg_namespace, aclexplode(nspacl)
        WHERE nspname = 'twinlog' AND grantee NOT IN (0, nspowner)
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA twinlog FROM %s CASCADE', given.grantee);
    END LOOP;
    -- A user who could make a cast from it would have a function called in place of a type's input.
    FOR given IN
        SELECT DISTINCT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS grantee
        FROM pg_type, aclexplode(coalesce(typacl, acldefault('T', typowner)))
        WHERE oid = 'twinlog.literal'::regtype AND grantee <> typowner
    LOOP
        EXECUTE format('REVOKE ALL ON TYPE twinlog.literal FROM %s CASCADE', given.grantee);
    END LOOP;
END $$;
REVOKE CREATE ON SCHEMA twinlog FROM PUBLIC;
GRANT SELECT ON twinlog.progress TO PUBLIC;
GRANT EXECUTE ON FUNCTION twinlog.settings, twinlog.is_set, twinlog.require_unfenced, twinlog.run, twinlog.role,
    twinlog.applied, twinlog.notes, twinlog.noted, twinlog.tables_set_unlogged TO PUBLIC;
