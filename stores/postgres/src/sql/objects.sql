-- Every object that stands by itself, by the words that drop it.
CREATE OR REPLACE FUNCTION twinlog.objects() RETURNS TABLE (classid oid, objid oid, name text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT o.classid, o.objid,
        replace(replace(replace(named.type, '-', ' '), ' object', ''), 'aggregate', 'routine') || ' ' || named.identity
    FROM (
        SELECT classid, objid FROM pg_depend
        WHERE refclassid = 'pg_namespace'::regclass AND deptype = 'n'
        UNION SELECT tableoid, oid FROM pg_extension
        UNION SELECT tableoid, oid FROM pg_event_trigger
        UNION SELECT tableoid, oid FROM pg_publication
        UNION SELECT tableoid, oid FROM pg_transform
        UNION SELECT tableoid, oid FROM pg_foreign_data_wrapper
        UNION SELECT tableoid, oid FROM pg_foreign_server
        UNION SELECT tableoid, oid FROM pg_cast
        UNION SELECT tableoid, oid FROM pg_language
        UNION SELECT tableoid, oid FROM pg_am
        UNION SELECT tableoid, oid FROM pg_namespace
        WHERE nspname NOT IN ('public', 'twinlog', 'information_schema') AND nspname NOT LIKE 'pg\_%'
    ) AS o (classid, objid), pg_identify_object(o.classid, o.objid, 0) AS named
    WHERE o.objid >= 16384 AND named.identity IS NOT NULL
        AND coalesce(named.schema, '') !~ '^(twinlog$|information_schema$|pg_temp|pg_toast)'
        AND NOT EXISTS (SELECT FROM pg_depend AS d
            WHERE (d.classid, d.objid, d.objsubid) = (o.classid, o.objid, 0) AND d.deptype IN ('i', 'e'))
$$;

-- Drops the named objects. It fails rather than take anything else with them.
CREATE OR REPLACE FUNCTION twinlog.drop_objects(names text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    doomed record;
    lost text;
BEGIN
    CREATE TEMP TABLE twinlog_found ON COMMIT DROP AS
    SELECT o.*, o.name IN (SELECT unnest(names)) AS is_named,
        ARRAY(SELECT attnum FROM pg_attribute WHERE o.classid = 'pg_class'::regclass
            AND attrelid = o.objid AND NOT attisdropped ORDER BY 1) AS columns
    FROM twinlog.objects() AS o;
    FOR doomed IN SELECT * FROM twinlog_found WHERE is_named ORDER BY name LIKE 'schema %' LOOP
        CONTINUE WHEN (pg_identify_object(doomed.classid, doomed.objid, 0)).identity IS NULL;
        IF doomed.name LIKE 'procedure %' THEN
            -- Without their modes, its arguments could also be another procedure's, output ones included.
            EXECUTE (SELECT format('DROP PROCEDURE %s.%I(%s) CASCADE', pronamespace::regnamespace, proname,
                (SELECT string_agg('IN ' || format_type(type, NULL), ', ' ORDER BY place) FROM unnest(proargtypes) WITH ORDINALITY AS a (type, place)))
                FROM pg_proc WHERE oid = doomed.objid);
        ELSIF doomed.name NOT LIKE 'schema %' THEN
            EXECUTE format('DROP %s CASCADE', doomed.name);
        ELSIF NOT EXISTS (SELECT FROM pg_depend
                WHERE (refclassid, refobjid, deptype) = (doomed.classid, doomed.objid, 'n')) THEN
            EXECUTE format('DROP %s', doomed.name);
        END IF;
    END LOOP;
    SELECT name INTO lost FROM twinlog_found AS o
    WHERE NOT is_named AND ((pg_identify_object(classid, objid, 0)).identity IS NULL
        OR EXISTS (SELECT FROM pg_attribute
            WHERE attrelid = o.objid AND attnum = ANY (columns) AND attisdropped));
    IF FOUND THEN
        RAISE 'the % did not come from the primary, and depends on what must be replaced', lost
            USING HINT = 'drop it on the backup, after SET twinlog.unfenced = on; SET transaction_read_only = off';
    END IF;
END $$;
