-- Puts each DDL statement into the stream, in its place among the rows of its own transaction.
-- Nothing here may make that statement fail, or run any of its user's code.

-- Only their currval is used: no other state of a session outlasts a rollback.
CREATE UNLOGGED SEQUENCE IF NOT EXISTS twinlog.top_count MINVALUE 0;
CREATE UNLOGGED SEQUENCE IF NOT EXISTS twinlog.nested_count MINVALUE 0;

-- As the stream counts time.
CREATE OR REPLACE FUNCTION twinlog.microseconds(moment timestamptz) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN ((extract(epoch FROM moment) - 946684800) * 1000000)::bigint;

-- A query can hold many statements. This says how many have fired before, in this run of it.
CREATE OR REPLACE FUNCTION twinlog.count_statement(counter regclass, source text) RETURNS int
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    run CONSTANT bigint := hashtextextended(concat(extract(epoch FROM statement_timestamp()), source), 0) & ((1::bigint << 38) - 1);
    state bigint;
BEGIN
    BEGIN
        state := currval(counter);
    EXCEPTION WHEN object_not_in_prerequisite_state THEN
        state := NULL;
    END;
    RETURN setval(counter, CASE WHEN state >> 24 = run THEN state + 1 ELSE run << 24 END) & ((1 << 24) - 1);
END $$;

-- The settings that a statement's meaning depends on. It runs under the user's search path.
CREATE OR REPLACE FUNCTION twinlog.settings() RETURNS json
LANGUAGE sql STABLE
RETURN (SELECT json_object_agg(name, current_setting(name)) FROM unnest(ARRAY[
    'search_path', 'DateStyle', 'IntervalStyle', 'TimeZone', 'lc_monetary', 'xmloption', 'array_nulls',
    'standard_conforming_strings', 'transform_null_equals', 'extra_float_digits', 'bytea_output',
    'default_table_access_method', 'default_tablespace', 'default_toast_compression', 'default_text_search_config']) AS name);

-- It runs as the user, just before note_ddl, which could not tell who that is. So whatever the
-- user has put into the variable is overwritten.
CREATE OR REPLACE FUNCTION twinlog.note_caller() RETURNS event_trigger
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.set_config('twinlog.role', current_user::pg_catalog.text, true),
        pg_catalog.set_config('twinlog.settings', twinlog.settings()::pg_catalog.text, true);
END $$;

-- What a backup's relation must be like after a statement. All versions agree on it.
CREATE OR REPLACE FUNCTION twinlog.shape(relation oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET standard_conforming_strings = on AS $$
    SELECT encode(sha256(convert_to(concat_ws(' ', relkind, relpersistence, relowner::regrole, relispartition,
        -- A bound may be an expression such as now(), which each server works out for itself.
        pg_get_expr(relpartbound, 0),
        ARRAY(SELECT pg_get_expr(part.relpartbound, 0) COLLATE "C"
              FROM pg_inherits JOIN pg_class AS part ON part.oid = inhrelid
              WHERE inhparent = relation AND part.relispartition ORDER BY 1),
        ARRAY(SELECT ROW(attname, format_type(atttypid, atttypmod), attnotnull, atthasdef, attidentity, attgenerated)
              FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        -- Versions differ in the constraints that they make for NOT NULL and for partitions.
        ARRAY(SELECT conname FROM pg_constraint
              WHERE conrelid = relation AND contype <> 'n' AND conparentid = 0 ORDER BY 1),
        ARRAY(SELECT indexrelid::regclass::text COLLATE "C" FROM pg_index
              WHERE indrelid = relation AND (indisvalid OR relkind = 'p') ORDER BY 1)
    ), getdatabaseencoding())), 'base64')
    FROM pg_class WHERE oid = relation
$$;

-- The relations that the current statement has named, with those that come with them.
CREATE OR REPLACE FUNCTION twinlog.affected(rewritten oid[]) RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE named (oid) AS (
        SELECT coalesce(indrelid, conrelid, member.objid, command.objid)
        FROM pg_event_trigger_ddl_commands() AS command
        LEFT JOIN pg_index ON (classid, objid) = ('pg_class'::regclass, indexrelid)
        LEFT JOIN pg_constraint AS k ON (classid, objid) = ('pg_constraint'::regclass, k.oid)
        LEFT JOIN pg_depend AS member ON command.classid = 'pg_extension'::regclass
            AND (refclassid, refobjid, member.classid) = (command.classid, command.objid, 'pg_class'::regclass)
        WHERE command.classid IN ('pg_class'::regclass, 'pg_constraint'::regclass, 'pg_extension'::regclass)
        UNION SELECT unnest(rewritten)
    ), family (oid) AS (
        TABLE named UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = oid
    )
    SELECT coalesce(json_agg(json_build_object(
        'id', c.oid::bigint,
        'sql_name', c.oid::regclass,
        'shape', twinlog.shape(c.oid),
        'is_sequence', relkind = 'S',
        'is_rewritten', c.oid = ANY (rewritten),
        'original_identity', twinlog.original_identity(c.oid),
        'missing_values', coalesce(missing, '{}'))), '[]')
    FROM family
    JOIN pg_class AS c USING (oid)
    CROSS JOIN LATERAL (SELECT json_object_agg(quote_ident(attname), attmissingval::text)
                        FROM pg_attribute WHERE attrelid = c.oid AND atthasmissing) AS columns (missing)
    WHERE relpersistence <> 't' AND relkind NOT IN ('i', 'I', 't') AND (missing IS NOT NULL OR c.oid IN (TABLE named)
        OR EXISTS (SELECT FROM pg_attrdef WHERE (adrelid, adnum) = (c.oid, relnatts)))
$$;

-- twinlog's publications that journal a table which the current statement has named, or a part of which it has.
-- Where there is but one, nobody needs to know.
CREATE OR REPLACE FUNCTION twinlog.carriers() RETURNS text[]
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE family (oid) AS (
        SELECT coalesce(refobjid, command.objid) FROM pg_event_trigger_ddl_commands() AS command
        LEFT JOIN pg_depend AS d ON (d.classid, d.objid, refclassid) = (command.classid, command.objid, 'pg_class'::regclass) AND deptype IN ('a', 'i')
            AND command.object_type NOT LIKE 'table%'
        WHERE command.classid = 'pg_class'::regclass OR refobjid IS NOT NULL
        UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = oid
    )
    SELECT ARRAY(SELECT DISTINCT pubname::text FROM family JOIN pg_publication_rel ON prrelid = family.oid JOIN pg_publication AS p ON p.oid = prpubid
        WHERE starts_with(pubname, 'twinlog_') AND (SELECT count(*) > 1 FROM pg_publication WHERE starts_with(pubname, 'twinlog_')))
$$;

-- For a table that a query has made. Its rows are copied, since the query might give others.
CREATE OR REPLACE FUNCTION twinlog.create_statement(relation oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('CREATE %s TABLE %s (%s) USING %I %s %s', CASE relpersistence WHEN 'u' THEN 'UNLOGGED' END, c.oid::regclass,
        (SELECT string_agg(concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
                    'COLLATE ' || nullif(attcollation, 0)::regcollation), ', ' ORDER BY attnum)
         FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
        (SELECT amname FROM pg_am WHERE oid = relam),
        (SELECT 'WITH (' || string_agg(format('%s%I = %L', prefix, option_name, option_value), ', ') || ')'
         FROM (VALUES ('', c.reloptions), ('toast.', (SELECT reloptions FROM pg_class WHERE oid = c.reltoastrelid))) AS lists (prefix, list),
             pg_options_to_table(list)),
        (SELECT 'TABLESPACE ' || quote_ident(spcname) FROM pg_tablespace WHERE oid = reltablespace))
    FROM pg_class AS c WHERE c.oid = relation
$$;

-- A GRANT does not say what it has named, and a temporary object hides a permanent one of its name.
-- These are empty, and have the names of this session's, so that the name means one of those on a backup.
CREATE OR REPLACE FUNCTION twinlog.stand_ins() RETURNS json
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT to_json(ARRAY(
        SELECT CASE relkind WHEN 'S' THEN ARRAY[format('SEQUENCE pg_temp.%I', relname), '']
            ELSE ARRAY[format('TABLE pg_temp.%I', relname), format('(%s)', (SELECT string_agg(quote_ident(attname) || ' int', ', ')
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped))] END
        FROM pg_class AS c WHERE relnamespace = pg_my_temp_schema() AND relkind NOT IN ('i', 'I')
        UNION ALL
        SELECT ARRAY[format('DOMAIN pg_temp.%I', typname), 'AS int'] FROM pg_type
        WHERE typnamespace = pg_my_temp_schema() AND typrelid = 0 AND typcategory <> 'A'
        UNION ALL
        SELECT ARRAY[format('%s pg_temp.%I(%s)', CASE prokind WHEN 'p' THEN 'PROCEDURE' ELSE 'FUNCTION' END, proname, oidvectortypes(proargtypes)),
            CASE prokind WHEN 'p' THEN '' ELSE 'RETURNS void' END || ' LANGUAGE plpgsql AS ''BEGIN END''']
        FROM pg_proc WHERE pronamespace = pg_my_temp_schema() AND 16384 > ALL (proargtypes)))
$$;

-- The oids of the values of each enum that the current statement has named, in their order.
CREATE OR REPLACE FUNCTION twinlog.enums() RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(json_object_agg(enumtypid::regtype, oids), '{}') FROM (
        SELECT enumtypid, array_agg(oid::bigint ORDER BY enumsortorder) FROM pg_enum
        WHERE enumtypid IN (SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_type'::regclass)
        GROUP BY 1) AS named (enumtypid, oids)
$$;

-- The encoding in which rows are journaled, unless that is twinlog's own.
CREATE OR REPLACE FUNCTION twinlog.row_encoding() RETURNS text
LANGUAGE sql STABLE RETURN nullif(nullif(getdatabaseencoding()::text, 'UTF8'), 'SQL_ASCII');

-- A concurrent DETACH gives the partition a constraint, and the plain one on a backup does not.
CREATE OR REPLACE FUNCTION twinlog.detached_check() RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('ALTER TABLE %s DROP CONSTRAINT IF EXISTS %I, ADD CONSTRAINT %2$I %s',
        conrelid::regclass, conname, pg_get_constraintdef(k.oid))
    FROM pg_locks JOIN pg_constraint AS k ON conrelid = relation
    WHERE (pid, mode, contype, coninhcount) = (pg_backend_pid(), 'AccessExclusiveLock', 'c', 0)
        AND relation NOT IN (SELECT objid FROM pg_event_trigger_ddl_commands())
    ORDER BY k.oid DESC LIMIT 1
$$;

-- Journals the tables that the current statement has made, so that none of their rows is missed.
-- If that cannot be done at once, the daemon starts their journaling later, and they are copied.
CREATE OR REPLACE FUNCTION twinlog.publish_new_tables() RETURNS json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = '1ms' SET session_replication_role = replica AS $$
DECLARE
    default_group record;
    born oid[] := ARRAY(SELECT relid FROM twinlog.tables(ARRAY(
        SELECT objid FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'CREATE TABLE')) WHERE is_publishable);
BEGIN
    SELECT g.name, p.oid, pubname INTO default_group
    FROM twinlog.groups AS g JOIN pg_publication AS p ON pubname = publication WHERE is_default;
    IF NOT FOUND OR born = '{}' THEN
        RETURN NULL;
    END IF;
    EXECUTE format('ALTER PUBLICATION %I ADD TABLE %s', default_group.pubname,
        (SELECT string_agg('ONLY ' || relid::regclass, ', ') FROM unnest(born) AS relid));
    PERFORM twinlog.note('table', prrelid::text, jsonb_build_object('group', default_group.name, 'born_in', default_group.name, 'born_token', oid))
    FROM pg_publication_rel WHERE prpubid = default_group.oid AND prrelid = ANY (born);
    RETURN json_build_array(default_group.name, born::bigint[]);
EXCEPTION WHEN lock_not_available THEN
    RETURN NULL;
END $$;

-- Sends the current statement. `context` is empty unless it is nested. `carriers` had the tables that it has dropped.
CREATE OR REPLACE FUNCTION twinlog.send_statement(tag text, ordinal int, context text, rewritten oid[], dropped bigint[], carriers text[])
RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source text := coalesce(nullif(context, ''), current_query());
    run CONSTANT text := concat(extract(epoch FROM statement_timestamp()), ' ', hashtextextended(context, 0));
    caller CONSTANT text := current_setting('twinlog.role');
    settings CONSTANT json := current_setting('twinlog.settings');
    roles json := twinlog.roles();
    generated text;
    sent CONSTANT text := CASE context WHEN '' THEN 'twinlog.sent_query' ELSE 'twinlog.sent_context' END;
    born json;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE (evtname, evtenabled) = ('twinlog_caller', 'A')) THEN
        RAISE 'its own triggers have been changed';
    END IF;
    IF tag IN ('CREATE TABLE AS', 'SELECT INTO') THEN
        SELECT twinlog.create_statement(objid) INTO generated FROM pg_event_trigger_ddl_commands();
    ELSIF tag IN ('CREATE TABLE', 'CREATE SCHEMA') THEN
        born := twinlog.publish_new_tables();
    END IF;
    -- These two variables are rolled back together with the messages that they stand for.
    IF generated IS NOT NULL OR current_setting(sent, true) = run THEN
        source := NULL;
    ELSE
        PERFORM set_config(sent, run, true);
    END IF;
    IF current_setting('twinlog.sent_roles', true) = hashtextextended(roles::text, 0)::text THEN
        roles := NULL;
    ELSE
        PERFORM set_config('twinlog.sent_roles', hashtextextended(roles::text, 0)::text, false);
    END IF;
    PERFORM twinlog.tell(json_build_object('kind', 'statement', 'source', source, 'roles', roles::text, 'facts', json_build_object(
        'pid', pg_backend_pid(), 'began', twinlog.microseconds(statement_timestamp()),
        'tag', tag, 'run', run, 'ordinal', ordinal, 'is_nested', context <> '', 'generated', generated,
        'role', caller, 'settings', settings, 'relations', twinlog.affected(rewritten), 'born', born, 'dropped', dropped,
        'carriers', carriers || twinlog.carriers(),
        'sequel', CASE WHEN tag = 'ALTER TABLE' AND current_query() ~* 'concurrently|finalize' THEN twinlog.detached_check() END,
        'stand_ins', CASE WHEN tag IN ('GRANT', 'REVOKE') AND pg_my_temp_schema() <> 0 THEN twinlog.stand_ins() ELSE '[]' END,
        'enums', CASE WHEN tag LIKE '% TYPE' THEN twinlog.enums() ELSE '{}' END, 'row_encoding', twinlog.row_encoding(),
        'version', current_setting('server_version_num')::int)::text));
END $$;

-- What twinlog makes of an object that a statement names.
CREATE OR REPLACE FUNCTION twinlog.concern(object_type text, identity text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE
        WHEN object_type LIKE 'publication%' AND identity ~ '(^| in publication )twinlog_\w+$' THEN 'members'
        WHEN lower(object_type) IN ('large object', 'subscription') OR identity ~ '(^| )((pg_temp(_\d+)?|twinlog)\.|information_schema\.twinlog_)' THEN NULL
        ELSE 'schema'
    END
$$;

-- Earlier events of a statement leave what they know in variables, for its end.
CREATE OR REPLACE FUNCTION twinlog.note_ddl() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lc_messages = 'C'
SET DateStyle = 'ISO, MDY' SET IntervalStyle = postgres SET TimeZone = 'UTC' SET extra_float_digits = 3
SET bytea_output = hex SET lc_monetary = 'C' SET quote_all_identifiers = off
SET standard_conforming_strings = on SET jit = off AS $$
DECLARE
    context text;
    concerns text[];
    rewritten oid[];
    depth int;
    level int;
    ordinal int;
    is_extension CONSTANT boolean := tg_tag IN ('CREATE EXTENSION', 'ALTER EXTENSION');
BEGIN
    IF twinlog.is_set('twinlog.internal') OR tg_tag = 'REINDEX' THEN
        RETURN;
    ELSIF twinlog.role() = 'backup' THEN
        IF tg_event = 'ddl_command_end' THEN
            INSERT INTO information_schema.twinlog_own SELECT classid, objid FROM pg_event_trigger_ddl_commands()
            WHERE command_tag ~ '^(CREATE|SELECT)' AND objid IS NOT NULL ON CONFLICT DO NOTHING;
        END IF;
        RETURN;
    END IF;

    GET DIAGNOSTICS context = PG_CONTEXT;
    context := coalesce(substring(context FROM '\n(.*)'), '');
    -- Another event trigger may run DDL before this statement's end.
    level := regexp_count(context, 'SQL statement "');

    -- An extension's script is run again with the statement that it is part of.
    depth := coalesce(nullif(current_setting('twinlog.depth', true), '')::int, 0);
    IF is_extension AND tg_event LIKE 'ddl_command%' THEN
        depth := set_config('twinlog.depth', (depth + CASE tg_event WHEN 'ddl_command_end' THEN -1 ELSE 1 END)::text, true);
    END IF;
    IF tg_event = 'table_rewrite' THEN
        PERFORM set_config('twinlog.rewritten' || level,
            concat(current_setting('twinlog.rewritten' || level, true), ' ', pg_event_trigger_table_rewrite_oid()), true);
        RETURN;
    ELSIF tg_event = 'sql_drop' THEN
        PERFORM set_config('twinlog.dropped' || level, concat(current_setting('twinlog.dropped' || level, true), ' ',
            string_agg(DISTINCT twinlog.concern(object_type, object_identity), ' ') FILTER (WHERE original OR tg_tag = 'ALTER PUBLICATION'),
            ' ', string_agg(objid::text, ' ') FILTER (WHERE object_type IN ('table', 'materialized view')),
            ' ', string_agg(DISTINCT address_args[1], ' ') FILTER (WHERE object_type = 'publication relation' AND address_args[1] ~ '^twinlog_\w+$')), true)
        FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary;
        RETURN;
    ELSIF tg_event = 'ddl_command_start' THEN
        RETURN;
    ELSIF depth > 0 THEN
        IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE NOT in_extension) THEN
            RAISE 'a statement only seems to be part of an extension';
        END IF;
        RETURN;
    END IF;

    -- twinlog's own statements stand alone, and must not disturb the count.
    IF tg_tag <> 'SELECT INTO' AND context !~ '\nPL/pgSQL function twinlog\.' THEN
        ordinal := twinlog.count_statement(CASE context WHEN '' THEN 'twinlog.top_count' ELSE 'twinlog.nested_count' END::regclass, context);
    END IF;
    concerns := string_to_array(coalesce(current_setting('twinlog.dropped' || level, true), ''), ' ')
        || ARRAY(SELECT twinlog.concern(object_type, object_identity) FROM pg_event_trigger_ddl_commands());
    rewritten := string_to_array(trim(coalesce(current_setting('twinlog.rewritten' || level, true), '')), ' ');
    PERFORM set_config('twinlog.dropped' || level, '', true), set_config('twinlog.rewritten' || level, '', true);

    IF 'schema' = ANY (concerns) AND tg_tag <> 'REFRESH MATERIALIZED VIEW' THEN
        -- An identity that the user has chosen is no longer twinlog's to set back.
        IF tg_tag = 'ALTER TABLE' AND ordinal IS NOT NULL
            AND coalesce(nullif(context, ''), current_query()) ~* 'replica\s+identity'
        THEN
            PERFORM twinlog.note_identity(objid, NULL) FROM pg_event_trigger_ddl_commands();
        END IF;
        PERFORM twinlog.send_statement(tg_tag, ordinal, context, rewritten,
            ARRAY(SELECT word::bigint FROM unnest(concerns) AS word WHERE word ~ '^\d+$'),
            ARRAY(SELECT word FROM unnest(concerns) AS word WHERE starts_with(word, 'twinlog_')));
        IF tg_tag = 'ALTER TABLE' AND ordinal IS NOT NULL THEN
            PERFORM twinlog.restore_identity();
        END IF;
        -- Whoever gives a table its identity sees to the others too.
        IF context !~ '\nPL/pgSQL function twinlog.give_identity' THEN
            PERFORM twinlog.keep_updatable();
        END IF;
    ELSIF 'members' = ANY (concerns) THEN
        PERFORM twinlog.tell('{"kind": "members"}');
        -- A new table's identity must follow its own statement.
        IF context !~ '\nPL/pgSQL function twinlog.publish_new_tables' THEN
            PERFORM twinlog.keep_updatable();
        END IF;
    END IF;
    IF tg_tag IN ('CREATE MATERIALIZED VIEW', 'REFRESH MATERIALIZED VIEW') THEN
        PERFORM twinlog.tell(json_build_object('kind', 'refresh', 'view', c.oid::bigint, 'is_populated', c.relispopulated))
        FROM pg_event_trigger_ddl_commands() JOIN pg_class AS c ON c.oid = objid
        WHERE c.relkind = 'm';
    END IF;
EXCEPTION WHEN OTHERS THEN
    RAISE LOG 'twinlog cannot send a statement, so backups compare every table: %', SQLERRM;
    -- If either fails, the daemon finds that out for itself.
    PERFORM twinlog.try($tell$SELECT twinlog.tell('{"kind": "schema"}')$tell$);
    PERFORM twinlog.try('SELECT twinlog.keep_updatable()');
END $$;

-- A table that has got a key needs twinlog's replica identity no longer.
CREATE OR REPLACE FUNCTION twinlog.restore_identity() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET session_replication_role = replica AS $$
DECLARE
    keyed regclass;
BEGIN
    FOR keyed IN SELECT t.relid
        FROM twinlog.tables(ARRAY(SELECT objid FROM pg_event_trigger_ddl_commands())) AS t
        WHERE key IS NOT NULL AND twinlog.original_identity(t.relid) = 'd'
    LOOP
        PERFORM twinlog.note_identity(keyed, NULL);
        EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY DEFAULT', keyed);
    END LOOP;
END $$;
