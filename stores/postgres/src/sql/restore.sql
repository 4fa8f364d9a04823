-- On a backup: makes the primary's objects from the entries of its dump.
--
-- Only the superuser can make them all, and PostgreSQL calls users' code as it does: a domain's checks
-- as it reads a constant, and immutable functions as it simplifies an expression. So meanwhile those
-- checks are suspended, and those functions run as their owners. No constraint is validated.

-- Gives immutable functions the search path that they expect, and has users' own run as those users.
-- A superuser's function is changed only `for_indexes`, which PostgreSQL builds as their tables' owners.
-- Returns them for release_functions.
CREATE OR REPLACE FUNCTION twinlog.confine_functions(for_indexes boolean) RETURNS pg_proc[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    mark CONSTANT text := 'twinlog.confined=on';
    functions CONSTANT pg_proc[] := ARRAY(SELECT p FROM pg_proc AS p
        JOIN pg_language AS l ON l.oid = prolang JOIN pg_roles AS r ON r.oid = proowner
        WHERE p.oid >= 16384 AND (provolatile, prokind) = ('i', 'f') AND lanname NOT IN ('c', 'internal')
            AND pronamespace <> 'twinlog'::regnamespace AND rolsuper = for_indexes AND (mark = ANY (proconfig)) IS NOT TRUE);
BEGIN
    -- A function's own settings come last, and so override these.
    UPDATE pg_proc SET prosecdef = prosecdef OR NOT for_indexes,
        proconfig = ARRAY(SELECT key || '=' || value FROM json_each_text(twinlog.settings_for(proowner))) || mark || proconfig
    WHERE oid IN (SELECT oid FROM unnest(functions));
    RETURN functions;
END $$;

CREATE OR REPLACE FUNCTION twinlog.release_functions(functions pg_proc[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE pg_proc AS p SET (prosecdef, proconfig) = (earlier.prosecdef, earlier.proconfig)
    FROM unnest(functions) AS earlier WHERE p.oid = earlier.oid
$$;

-- An enum's values are stored and hashed as their oids, so a row is in the same hash partition only if
-- they have the primary's. `wanted` has those in the enum's order. Values among `used` may be stored
-- somewhere already. If one of these would change, or another enum has one of the oids, none changes.
CREATE OR REPLACE FUNCTION twinlog.number_enum(enum regtype, wanted oid[], used oid[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    members CONSTANT pg_enum[] := ARRAY(SELECT e FROM pg_enum AS e WHERE enumtypid = enum ORDER BY enumsortorder);
BEGIN
    IF cardinality(members) = cardinality(wanted)
        AND NOT EXISTS (SELECT FROM pg_enum WHERE oid = ANY (wanted) AND enumtypid <> enum)
        AND NOT EXISTS (SELECT FROM unnest(members) WITH ORDINALITY WHERE oid = ANY (used) AND oid <> wanted[ordinality])
    THEN
        DELETE FROM pg_enum WHERE enumtypid = enum AND (oid = ANY (used)) IS NOT TRUE;
        INSERT INTO pg_enum SELECT wanted[ordinality], enumtypid, enumsortorder, enumlabel
        FROM unnest(members) WITH ORDINALITY WHERE (oid = ANY (used)) IS NOT TRUE;
    END IF;
END $$;

-- A dump gives an inheritance child its parents' columns first, wherever it has them. So the child
-- first inherits from this table too, which has all its columns in their order.
CREATE OR REPLACE FUNCTION twinlog.make_scaffold(columns text, parents regclass[], generated name[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('CREATE TABLE twinlog.scaffold (%s)', columns);
    -- From version 16 on, a child's column can be generated only if its parent's is.
    UPDATE pg_attribute SET attgenerated = 's'
    WHERE attrelid = 'twinlog.scaffold'::text::regclass AND attname = ANY (generated) AND current_setting('server_version_num')::int >= 160000;
    UPDATE pg_attribute AS own SET (attstorage, attgenerated) = (inherited.attstorage, inherited.attgenerated)
    FROM pg_attribute AS inherited
    WHERE own.attrelid = 'twinlog.scaffold'::text::regclass AND own.attnum > 0
        AND inherited.attrelid = ANY (parents) AND inherited.attname = own.attname;
END $$;

-- Adds a constraint that the primary has as valid, and looks at no row. `statement` adds it as NOT VALID.
-- Before version 18 a partitioned table takes no such foreign key. It adopts its partitions' instead.
CREATE OR REPLACE FUNCTION twinlog.add_constraint(statement text, partitioned regclass, clause text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    added CONSTANT name := (parse_ident(substring(clause FROM 'CONSTRAINT (.*)'), false))[1];
    invalid CONSTANT oid[] := ARRAY(SELECT oid FROM pg_constraint WHERE conname = added AND NOT convalidated);
    is_adopted CONSTANT boolean := partitioned IS NOT NULL AND current_setting('server_version_num')::int < 180000;
BEGIN
    PERFORM twinlog.run_each(CASE WHEN is_adopted
        THEN ARRAY(SELECT format('ALTER TABLE ONLY %s %s NOT VALID', relid, clause) FROM pg_partition_tree(partitioned) WHERE isleaf)
        ELSE ARRAY[statement || ' NOT VALID'] END);
    -- A foreign key has a part for each partition at either end, which may have another name.
    UPDATE pg_constraint SET convalidated = true WHERE oid = ANY (ARRAY(
        WITH RECURSIVE parts (oid) AS (
            SELECT oid FROM pg_constraint WHERE conname = added AND NOT convalidated AND oid <> ALL (invalid)
            UNION ALL
            SELECT unnest(ARRAY(SELECT oid FROM pg_constraint WHERE conparentid = parts.oid)) FROM parts)
        TABLE parts));
    IF is_adopted THEN
        EXECUTE statement;
    END IF;
END $$;

-- Each step is some statements, in the database's encoding, with the kind of object that they make.
CREATE OR REPLACE FUNCTION twinlog.restore(kinds text[], steps bytea[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET check_function_bodies = off
SET default_tablespace = '' SET default_table_access_method = heap SET default_toast_compression = pglz AS $$
DECLARE
    checks pg_constraint[] := twinlog.suspend_checks(NULL);
    of_users pg_proc[] := twinlog.confine_functions(false);
    of_superusers pg_proc[];
    has_new_code boolean := false;
    kind text;
BEGIN
    FOR place IN 1 .. cardinality(kinds) LOOP
        kind := kinds[place];
        -- Making a function calls none, and there may be thousands in a row.
        IF has_new_code AND kind NOT IN ('FUNCTION', 'COMMENT') THEN
            of_users := of_users || twinlog.confine_functions(false);
            has_new_code := false;
        END IF;
        IF kind NOT IN ('INDEX', 'CONSTRAINT', 'COMMENT') THEN
            PERFORM twinlog.release_functions(of_superusers) WHERE of_superusers IS NOT NULL;
            of_superusers := NULL;
        ELSIF of_superusers IS NULL AND kind <> 'COMMENT' THEN
            of_superusers := twinlog.confine_functions(true);
        END IF;
        EXECUTE convert_from(steps[place], getdatabaseencoding());
        has_new_code := has_new_code OR kind = 'FUNCTION';
        IF kind IN ('DOMAIN', 'CHECK CONSTRAINT') THEN
            checks := checks || twinlog.suspend_checks(NULL);
        END IF;
    END LOOP;
    PERFORM twinlog.release_functions(of_users || of_superusers), twinlog.resume_checks(checks);
END $$;
