-- Each belongs to the extension plpgsql, as the schema twinlog does, so that it is in no dump.
CREATE OR REPLACE FUNCTION twinlog.drop_event_trigger(name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM pg_depend USING pg_event_trigger AS t
    WHERE (classid, objid, deptype, evtname) = (t.tableoid, t.oid, 'e', name);
    EXECUTE format('DROP EVENT TRIGGER IF EXISTS %I', name);
END $$;

-- One that is there already keeps its oid.
CREATE OR REPLACE FUNCTION twinlog.make_event_trigger(name text, event text, function text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE evtname = name) THEN
        EXECUTE format('CREATE EVENT TRIGGER %I ON %s EXECUTE FUNCTION twinlog.%I()', name, event, function);
    END IF;
    IF NOT EXISTS (SELECT FROM pg_event_trigger WHERE (evtname, evtenabled) = (name, 'A')) THEN
        EXECUTE format('ALTER EVENT TRIGGER %I ENABLE ALWAYS', name);
    END IF;
    IF NOT EXISTS (SELECT FROM pg_event_trigger AS t JOIN pg_depend ON (classid, objid, deptype) = (t.tableoid, t.oid, 'e')
            WHERE evtname = name) THEN
        EXECUTE format('ALTER EXTENSION plpgsql ADD EVENT TRIGGER %I', name);
    END IF;
END $$;

-- Makes the triggers that send DDL. `anew` gives them new oids, which tells capture that it may have missed some.
-- Triggers of one event fire in the order of their names.
CREATE OR REPLACE FUNCTION twinlog.watch_ddl(anew boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    wanted record;
BEGIN
    PERFORM twinlog.make_message_key();
    FOR wanted IN SELECT * FROM (VALUES
        ('twinlog_caller', 'ddl_command_end', 'note_caller'),
        ('twinlog_ddl', 'ddl_command_end', 'note_ddl'),
        ('twinlog_drop', 'sql_drop', 'note_ddl'),
        ('twinlog_extension', 'ddl_command_start WHEN TAG IN (''CREATE EXTENSION'', ''ALTER EXTENSION'')', 'note_ddl'),
        ('twinlog_rewrite', 'table_rewrite', 'note_ddl'),
        ('twinlog_unlogged', 'ddl_command_start WHEN TAG IN (''ALTER TABLE'')', 'note_unlogged'),
        ('twinlog_unpublish', 'ddl_command_start WHEN TAG IN (''ALTER TABLE'')', 'unpublish')
    ) AS triggers (name, event, function) LOOP
        IF anew THEN
            PERFORM twinlog.drop_event_trigger(wanted.name);
        END IF;
        PERFORM twinlog.make_event_trigger(wanted.name, wanted.event, wanted.function);
    END LOOP;
END $$;

-- The oid of one of them, if every change to the schema leaves its mark in the stream.
CREATE OR REPLACE FUNCTION twinlog.watcher() RETURNS oid
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT min(oid) FROM pg_event_trigger
    WHERE evtname IN ('twinlog_caller', 'twinlog_ddl', 'twinlog_drop', 'twinlog_extension', 'twinlog_rewrite') AND evtenabled = 'A'
    HAVING count(*) = 5 AND twinlog.message_key() IS NOT NULL
$$;

-- PostgreSQL refuses SET UNLOGGED on a published table, so the table leaves twinlog's publication first.
-- Only the statement's text names it yet. A table that is taken out by mistake is put back, and resynced.
-- This runs as the user, whose search path says what a name means, just before unpublish. So whatever
-- the user has put into the variable is overwritten.
CREATE OR REPLACE FUNCTION twinlog.note_unlogged() RETURNS event_trigger
LANGUAGE plpgsql AS $$
DECLARE
    context pg_catalog.text;
BEGIN
    GET DIAGNOSTICS context = PG_CONTEXT;
    PERFORM pg_catalog.set_config('twinlog.unlogged', ARRAY(
        SELECT c.oid FROM twinlog.tables_set_unlogged(context) AS name
        JOIN pg_catalog.pg_class AS c ON c.oid OPERATOR(pg_catalog.=) pg_catalog.to_regclass(name)
        WHERE pg_catalog.pg_has_role(relowner, 'USAGE'::pg_catalog.text))::pg_catalog.text, true);
EXCEPTION WHEN OTHERS THEN
    PERFORM pg_catalog.set_config('twinlog.unlogged', '{}', true);
    RAISE LOG 'twinlog cannot let a table become unlogged: %', SQLERRM;
END $$;

CREATE OR REPLACE FUNCTION twinlog.tables_set_unlogged(context text) RETURNS SETOF text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on AS $$
DECLARE
    -- The context has more than one line only if the statement is nested.
    source text := coalesce(substring(context FROM '\n(.*)'), current_query());
    word CONSTANT text := '(?:"(?:[^"]|"")+"|[^[:space:]".,;()*]+)';
    quoted_or_comment CONSTANT text := '((?:''[^'']*'')+|(?:"[^"]*")+)|--[^\n]*|/\*(?:[^*]|\*+[^*/])*\*+/';
BEGIN
    -- Of a function in SQL, it has just the name.
    IF starts_with(source, 'SQL function "') THEN
        source := (SELECT string_agg(prosrc, ';') FROM pg_proc WHERE proname = substring(source FROM '^SQL function "([^\n]*)" '));
    END IF;
    IF source ~* 'unlogged' THEN
        RETURN QUERY SELECT name[1] FROM regexp_matches(regexp_replace(source, quoted_or_comment, '\1 ', 'g'),
            format('alter\s+table\M\s*(?:if\s+exists\M\s*)?(?:only\M[[:space:](]*)?(%s(?:\s*\.\s*%1$s)*)[^;]*\mset\s+unlogged\M', word), 'gi') AS name;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION twinlog.unpublish() RETURNS event_trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM twinlog.suspend_journaling(relid) FROM unnest(nullif(current_setting('twinlog.unlogged', true), '')::oid[]) AS relid
    WHERE EXISTS (SELECT FROM pg_event_trigger WHERE (evtname, evtenabled) = ('twinlog_unlogged', 'A'));
END $$;
