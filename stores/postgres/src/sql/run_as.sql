-- On a backup: runs a statement with no more than a role's rights, and returns its count of rows.
-- The role's code could undo a SET ROLE, but cannot leave a SECURITY DEFINER function. It could
-- alter that function, so it is defined anew for each use. A new one each time would take a lock each.
CREATE OR REPLACE FUNCTION twinlog.run_as(role text, statement text, settings json, arguments text[]) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    own CONSTANT json := twinlog.settings();
    deferring record;
    encoding CONSTANT text := current_setting('client_encoding');
    affected bigint;
BEGIN
    CREATE OR REPLACE FUNCTION pg_temp.twinlog_as(statement text, settings json, arguments text[]) RETURNS bigint
    LANGUAGE plpgsql SECURITY DEFINER AS $as$
    DECLARE
        affected bigint;
    BEGIN
        PERFORM pg_catalog.set_config(key, value, true) FROM pg_catalog.json_each_text(settings);
        EXECUTE statement USING arguments;
        GET DIAGNOSTICS affected = ROW_COUNT;
        -- Triggers that are left for the commit would run as the superuser.
        SET CONSTRAINTS ALL IMMEDIATE;
        RETURN affected;
    END $as$;
    EXECUTE format('ALTER FUNCTION pg_temp.twinlog_as(text, json, text[]) OWNER TO %I', role);
    affected := pg_temp.twinlog_as(statement, settings, arguments);

    -- Nothing that the role's code has left in this session may last.
    PERFORM pg_catalog.set_config(key, value, false) FROM pg_catalog.json_each_text(own);
    PERFORM pg_catalog.set_config('client_encoding', encoding, false), pg_catalog.set_config('row_security', 'off', false),
        pg_catalog.set_config('statement_timeout', '0', false), pg_catalog.set_config('twinlog.unfenced', 'on', false),
        pg_catalog.set_config('twinlog.internal', 'on', false);
    EXECUTE 'CLOSE ALL';
    -- This changes nothing, but fails if one trigger has put off another.
    FOR deferring IN SELECT DISTINCT tgrelid::regclass, relowner::regrole FROM pg_trigger JOIN pg_class AS c ON c.oid = tgrelid
        WHERE tgdeferrable AND tgenabled IN ('A', 'R') AND NOT pg_is_other_temp_schema(relnamespace)
    LOOP
        EXECUTE format('ALTER TABLE %s OWNER TO %s', deferring.tgrelid, deferring.relowner);
    END LOOP;
    ALTER FUNCTION pg_temp.twinlog_as(text, json, text[]) SECURITY INVOKER;
    ALTER FUNCTION pg_temp.twinlog_as(text, json, text[]) OWNER TO CURRENT_USER;
    RETURN affected;
END $$;

-- As a table's owner, whom neither its own policies nor a right that it has given up may stop.
CREATE OR REPLACE FUNCTION twinlog.run_as_owner(relation regclass, statement text, arguments text[]) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    facts record;
    lacking text;
    affected bigint;
BEGIN
    SELECT relowner, pg_get_userbyid(relowner) AS owner, relrowsecurity AND relforcerowsecurity AS is_forced
    INTO facts FROM pg_class WHERE oid = relation;
    SELECT string_agg(name, ', ') INTO lacking FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS name
    WHERE NOT has_table_privilege(facts.relowner, relation, name);
    IF facts.is_forced THEN
        EXECUTE format('ALTER TABLE ONLY %s NO FORCE ROW LEVEL SECURITY', relation);
    END IF;
    IF lacking IS NOT NULL THEN
        EXECUTE format('GRANT %s ON %s TO %I', lacking, relation, facts.owner);
    END IF;
    affected := twinlog.run_as(facts.owner, statement, '{}', arguments);
    IF lacking IS NOT NULL THEN
        EXECUTE format('REVOKE %s ON %s FROM %I', lacking, relation, facts.owner);
    END IF;
    IF facts.is_forced THEN
        EXECUTE format('ALTER TABLE ONLY %s FORCE ROW LEVEL SECURITY', relation);
    END IF;
    RETURN affected;
END $$;
