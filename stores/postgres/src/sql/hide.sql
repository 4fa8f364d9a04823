-- pg_dump leaves out what belongs to an extension, and every database has plpgsql. This adds those of
-- twinlog's objects that the current transaction has made or replaced, and so none that a user has put beside them.
DO $$
DECLARE
    own record;
BEGIN
    FOR own IN SELECT named.type, named.identity
        FROM (
            SELECT tableoid, oid FROM pg_namespace WHERE nspname = 'twinlog'
            UNION ALL SELECT tableoid, oid FROM pg_proc WHERE pronamespace = 'twinlog'::regnamespace AND age(xmin) <= 0
            UNION ALL SELECT tableoid, oid FROM pg_type
            WHERE typnamespace = 'twinlog'::regnamespace AND typname IN ('literal', 'anything')
            UNION ALL SELECT tableoid, oid FROM pg_class WHERE relnamespace = 'twinlog'::regnamespace
                AND relname IN ('altered', 'applied', 'groups', 'known', 'nested_count', 'node', 'owned_sequences', 'progress', 'tally', 'top_count')
        ) AS o (classid, objid), pg_identify_object(classid, objid, 0) AS named
        WHERE NOT EXISTS (SELECT FROM pg_depend AS d WHERE (d.classid, d.objid, d.deptype) = (o.classid, o.objid, 'e'))
    LOOP
        EXECUTE format('ALTER EXTENSION plpgsql ADD %s %s', own.type, own.identity);
    END LOOP;
END $$;

-- A function is recorded as needing any transform for its types, though none of these uses one. Dropping that must not take them along.
DELETE FROM pg_depend WHERE (classid, refclassid) = ('pg_proc'::regclass, 'pg_transform'::regclass)
    AND objid IN (SELECT oid FROM pg_proc WHERE pronamespace = 'twinlog'::regnamespace);

-- A dump has an object's rights unless they are its initial ones. That of pg_upgrade also has initial
-- rights that an extension has given, so these are recorded as initdb's are.
DELETE FROM pg_init_privs WHERE objoid >= 16384 AND ((classoid, objoid) = ('pg_namespace'::regclass, 'twinlog'::regnamespace)
    OR (pg_identify_object(classoid, objoid, 0)).schema = 'twinlog');
INSERT INTO pg_init_privs SELECT oid, catalog, 0, 'i', rights FROM (
    SELECT oid, tableoid, nspacl FROM pg_namespace WHERE nspname = 'twinlog'
    UNION ALL SELECT oid, tableoid, proacl FROM pg_proc WHERE pronamespace = 'twinlog'::regnamespace
    UNION ALL SELECT oid, tableoid, typacl FROM pg_type WHERE typnamespace = 'twinlog'::regnamespace
    UNION ALL SELECT oid, tableoid, relacl FROM pg_class WHERE relnamespace = 'twinlog'::regnamespace
) AS own (oid, catalog, rights)
WHERE rights IS NOT NULL AND (catalog, oid) IN (SELECT classid, objid FROM pg_depend WHERE deptype = 'e');
