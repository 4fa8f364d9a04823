-- A dump takes the rights of a new database for granted. These outlive the objects that were dropped.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT format('ALTER DEFAULT PRIVILEGES FOR ROLE %s ', defaclrole::regrole)
                || coalesce('IN SCHEMA ' || nullif(defaclnamespace, 0)::regnamespace, '') AS prefix,
            CASE defaclobjtype WHEN 'r' THEN 'TABLES' WHEN 'S' THEN 'SEQUENCES' WHEN 'f' THEN 'FUNCTIONS'
                WHEN 'T' THEN 'TYPES' WHEN 'n' THEN 'SCHEMAS' ELSE 'LARGE OBJECTS' END AS kind,
            (SELECT string_agg(DISTINCT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), ', ')
                FROM aclexplode(nullif(defaclacl, '{}'))) AS grantees,
            defaclrole::regrole || CASE WHEN defaclobjtype IN ('f', 'T') THEN ', PUBLIC' ELSE '' END AS usual,
            defaclnamespace = 0 AS is_global
        FROM pg_default_acl
    LOOP
        EXECUTE format('%s REVOKE ALL ON %s FROM %s', given.prefix, given.kind, coalesce(given.grantees, 'PUBLIC'));
        IF given.is_global THEN
            EXECUTE format('%s GRANT ALL ON %s TO %s', given.prefix, given.kind, given.usual);
        END IF;
    END LOOP;

    -- Built-in objects get back the rights that initdb gave them.
    FOR given IN
        SELECT DISTINCT refobjid::regrole AS grantee, named.identity,
            CASE classid WHEN 'pg_class'::regclass THEN 'TABLE' WHEN 'pg_proc'::regclass THEN 'ROUTINE' ELSE named.type END AS kind
        FROM pg_shdepend, pg_identify_object(classid, objid, 0) AS named
        WHERE (dbid, deptype) = (twinlog.this_database(), 'a') AND objid < 16384
    LOOP
        EXECUTE format('REVOKE ALL ON %s %s FROM %s CASCADE', given.kind, given.identity, given.grantee);
    END LOOP;
    FOR given IN SELECT * FROM (VALUES
        ('pg_class', 'relacl', 'relnamespace = 11'), ('pg_proc', 'proacl', 'pronamespace = 11'), ('pg_type', 'typacl', 'typnamespace = 11'),
        ('pg_namespace', 'nspacl', 'oid = 11'), ('pg_language', 'lanacl', 'true')) AS catalogs (name, rights, is_built_in)
    LOOP
        EXECUTE format('UPDATE %1$s AS o SET %2$s = %4$s WHERE oid < 16384 AND %3$s AND %2$s IS DISTINCT FROM %4$s',
            given.name, given.rights, given.is_built_in,
            '(SELECT initprivs FROM pg_init_privs WHERE (objoid, classoid, objsubid) = (o.oid, o.tableoid, 0))');
    END LOOP;

    IF to_regnamespace('public') IS NULL THEN
        CREATE SCHEMA public;
    END IF;
    ALTER SCHEMA public OWNER TO pg_database_owner;
    FOR given IN
        SELECT DISTINCT oid::regnamespace AS name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC') AS grantee
        FROM pg_namespace, aclexplode(nullif(nspacl, '{}'))
        WHERE grantee <> nspowner
            AND (nspname = 'public' OR 'schema ' || oid::regnamespace IN (SELECT unnest(objects) FROM information_schema.twinlog_node))
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA %s FROM %s CASCADE', given.name, given.grantee);
    END LOOP;
    GRANT USAGE ON SCHEMA public TO PUBLIC;
    COMMENT ON SCHEMA public IS 'standard public schema';
END $$;
