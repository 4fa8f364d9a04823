-- Reads a table with a query that its owner has planned. The planner calls the immutable functions in a
-- table's indexes and statistics, as whoever plans. Fetching the rows then calls none.

-- For a session that commits nothing afterwards. It can then read without writing, and so with no
-- transaction id, for which a new replication slot would wait. It is to read the relations `among`, or with NULL any.
CREATE OR REPLACE FUNCTION twinlog.prepare_reading(among oid[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.define_runner('twinlog_reader_' || relowner, relowner)
    FROM (SELECT DISTINCT relowner FROM pg_class WHERE oid IN (SELECT twinlog.relations('{r,m}', among))) AS owners
    WHERE pg_get_userbyid(relowner) <> current_user
$$;

-- Opens the cursor twinlog_rows. `query` reads the relation as twinlog_source, which has each row's ctid as twinlog_place.
CREATE OR REPLACE FUNCTION twinlog.open_rows(relation regclass, query text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET cursor_tuple_fraction = 1 AS $$
DECLARE
    source CONSTANT text := format('SELECT ctid AS twinlog_place, * FROM ONLY %s', relation);
    opening CONSTANT text := 'DECLARE twinlog_rows NO SCROLL CURSOR FOR ';
    direct CONSTANT text := format('%sWITH twinlog_source AS NOT MATERIALIZED (%s) %s', opening, source, query);
    own CONSTANT json := twinlog.settings();
    encoding CONSTANT text := current_setting('client_encoding');
    owner record;
BEGIN
    SELECT role AS oid, pg_get_userbyid(role) AS name, 'twinlog_reader_' || role AS reader, twinlog.settings_for(role) AS settings,
        role = relowner AND NOT (relrowsecurity AND relforcerowsecurity) AND has_table_privilege(relowner, relation, 'SELECT')
            AND has_schema_privilege(relowner, relnamespace, 'USAGE') AS sees_all
    INTO STRICT owner FROM pg_class, twinlog.role_for(relation) AS role WHERE oid = relation;
    IF owner.name = current_user THEN
        PERFORM twinlog.run_as(owner.name, direct, owner.settings, NULL);
    -- While the transaction has written nothing, nobody's code can have altered the reader.
    ELSIF owner.sees_all AND pg_current_xact_id_if_assigned() IS NULL
        AND EXISTS (SELECT FROM pg_proc WHERE (proname, pronamespace, proowner) = (owner.reader, pg_my_temp_schema(), owner.oid))
    THEN
        EXECUTE format('SELECT pg_temp.%I($1, $2, NULL)', owner.reader) USING direct, owner.settings;
        PERFORM twinlog.reset_session(own, encoding, direct);
    ELSE
        -- The view is the superuser's, so no policy and no missing right hides a row.
        EXECUTE format('CREATE TEMP VIEW twinlog_source AS %s; GRANT SELECT ON pg_temp.twinlog_source TO %I', source, owner.name);
        PERFORM twinlog.run_as(owner.name,
            format('%sWITH twinlog_source AS NOT MATERIALIZED (TABLE pg_temp.twinlog_source) %s', opening, query), owner.settings, NULL);
        DROP VIEW pg_temp.twinlog_source;
    END IF;
END $$;

-- All rows of that cursor, if each is one array.
CREATE OR REPLACE FUNCTION twinlog.fetch_cells() RETURNS SETOF twinlog.literal[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    source refcursor := 'twinlog_rows';
    cells twinlog.literal[];
BEGIN
    LOOP
        FETCH source INTO cells;
        EXIT WHEN NOT FOUND;
        RETURN NEXT cells;
    END LOOP;
END $$;
