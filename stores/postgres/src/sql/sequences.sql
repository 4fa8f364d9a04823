-- Each sequence, with the table that it belongs to or 0.
CREATE OR REPLACE VIEW twinlog.owned_sequences AS
SELECT seqrelid AS id, coalesce((SELECT min(refobjid) FROM pg_depend
    WHERE (classid, objid, refclassid) = ('pg_class'::regclass, c.oid, 'pg_class'::regclass)), 0) AS owner
FROM pg_sequence JOIN pg_class AS c ON c.oid = seqrelid
WHERE relpersistence <> 't' AND relnamespace <> (SELECT oid FROM pg_namespace WHERE nspname = 'twinlog');

-- Each stays locked until the transaction ends, so this reads only the `most` that follow `after`.
-- One that cannot be read has no value.
CREATE OR REPLACE FUNCTION twinlog.sequences(skip_locked boolean, after oid, most int) RETURNS SETOF json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '100ms' AS $$
DECLARE
    each record;
BEGIN
    IF skip_locked THEN
        SET LOCAL lock_timeout = '1ms';
    END IF;
    FOR each IN SELECT * FROM twinlog.owned_sequences WHERE id > after ORDER BY id LIMIT most LOOP
        BEGIN
            RETURN QUERY EXECUTE format(
                'SELECT json_build_array(%s, %s, last_value, is_called) FROM %s', each.id, each.owner, each.id::regclass);
        EXCEPTION
            -- It has just been dropped or renamed.
            WHEN undefined_table OR syntax_error OR invalid_schema_name THEN
                RETURN NEXT json_build_array(each.id::bigint, each.owner::bigint, NULL, true);
            WHEN lock_not_available THEN
                IF NOT skip_locked THEN RAISE; END IF;
                RETURN NEXT json_build_array(each.id::bigint, each.owner::bigint, NULL, true);
        END;
    END LOOP;
END $$;

-- Much quicker, but a sequence that has given no value yet shows none. Also returns a position
-- that every commit so far is before.
CREATE OR REPLACE FUNCTION twinlog.used_sequences(after oid, most int) RETURNS json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' AS $$
DECLARE
    now CONSTANT numeric := pg_current_wal_insert_lsn() - '0/0';
BEGIN
    RETURN json_build_array(now, ARRAY(
        SELECT json_build_array(id::bigint, owner::bigint, pg_sequence_last_value(id), true)
        FROM (SELECT * FROM twinlog.owned_sequences WHERE id > after ORDER BY id LIMIT most) AS page));
EXCEPTION WHEN OTHERS THEN
    RETURN json_build_array(now, ARRAY(SELECT twinlog.sequences(true, after, most)));
END $$;
