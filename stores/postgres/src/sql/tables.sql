-- The database's tables, and what publishing one takes.
-- twinlog's own DDL runs as a replica, so that no event trigger of a user's fires for it, as the superuser.

-- Those `among`, or with NULL all.
CREATE OR REPLACE FUNCTION twinlog.relations(kinds "char"[], among oid[]) RETURNS SETOF oid
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT oid FROM (
        SELECT oid, relkind, relpersistence, relnamespace FROM pg_class WHERE among IS NULL
        UNION ALL
        SELECT oid, relkind, relpersistence, relnamespace FROM pg_class WHERE oid = ANY (among)
    ) AS c
    WHERE relkind = ANY (kinds) AND relpersistence <> 't' AND oid >= 16384
        AND relnamespace NOT IN (SELECT oid FROM pg_namespace WHERE nspname IN ('twinlog', 'information_schema'))
$$;

CREATE OR REPLACE FUNCTION twinlog.partition_of(table_oid oid) RETURNS text[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT ARRAY(SELECT nspname || '.' || relname
                 FROM pg_partition_ancestors(table_oid) AS a
                 JOIN pg_class AS c ON c.oid = a.relid AND c.oid <> table_oid
                 JOIN pg_namespace AS n ON n.oid = relnamespace)
$$;

-- Each ordinary table, or those `among`. `key` is the index by which a backup finds its rows, if there is one.
-- OFFSET 0 has each looked up by itself, so that a few tables cost no scan of a catalog.
CREATE OR REPLACE FUNCTION twinlog.tables(among oid[] DEFAULT NULL)
RETURNS TABLE (relid oid, key oid, lacks_identity boolean, is_publishable boolean)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.oid, i.indexrelid, i.indexrelid IS NULL AND c.relreplident <> 'f',
        -- PostgreSQL refuses to update a published table whose identity has a virtual column.
        c.relpersistence = 'p' AND NOT (
            (i.indexrelid IS NULL OR c.relreplident = 'f')
            AND EXISTS (SELECT FROM pg_attribute
                WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped))
    FROM twinlog.relations('{r}', among) AS r (oid)
    CROSS JOIN LATERAL (SELECT * FROM pg_class WHERE oid = r.oid OFFSET 0) AS c
    LEFT JOIN LATERAL (SELECT * FROM pg_index WHERE indrelid = r.oid OFFSET 0) AS i
        ON i.indisvalid AND i.indimmediate AND NOT i.indisexclusion
        AND CASE c.relreplident WHEN 'i' THEN i.indisreplident WHEN 'n' THEN false ELSE i.indisprimary END
        AND NOT EXISTS (SELECT FROM pg_attribute
            WHERE attrelid = c.oid AND attgenerated <> '' AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1]))
$$;

-- About how many pages a relation's rows take. It needs no statistics, and takes no lock.
CREATE OR REPLACE FUNCTION twinlog.pages(relation oid) RETURNS bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT sum(greatest(relpages, (pg_stat_file(pg_relation_filepath(oid), true)).size / current_setting('block_size')::int))::bigint
    FROM pg_class WHERE oid IN (relation, (SELECT reltoastrelid FROM pg_class WHERE oid = relation))
$$;

-- The identity that twinlog has replaced on a table: relreplident, and then any index's name.
CREATE OR REPLACE FUNCTION twinlog.original_identity(relid oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.noted('replica identity', relid::text) #>> '{}'
$$;

-- Records that, or with NULL forgets it. The key is the oid, since another table may take the name.
CREATE OR REPLACE FUNCTION twinlog.note_identity(relid oid, earlier text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.note('replica identity', relid::text, to_jsonb(earlier))
$$;

-- On a backup: takes on those that the primary has recorded, which are given by their tables' names.
CREATE OR REPLACE FUNCTION twinlog.note_identities(originals json) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.note_identity(relid, theirs.value)
    FROM (SELECT to_regclass(key)::oid, value FROM json_each_text(originals)) AS theirs (relid, value)
    FULL JOIN (SELECT name::oid FROM twinlog.notes('replica identity')) AS own (relid) USING (relid)
    WHERE relid IS NOT NULL
$$;

-- Without an identity, the application's own UPDATE and DELETE would fail on a published table.
-- Backups replay this like any other statement.
CREATE OR REPLACE FUNCTION twinlog.give_identity(relid oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET twinlog.internal = off SET session_replication_role = replica AS $$
BEGIN
    PERFORM twinlog.note_identity(relid, concat(relreplident, (
        SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = relid AND indisreplident)))
    FROM pg_class WHERE oid = relid;
    EXECUTE format('ALTER TABLE ONLY %s REPLICA IDENTITY FULL', relid::regclass);
END $$;

-- Takes a table out of twinlog's publications. It goes back to its group once it can be published.
CREATE OR REPLACE FUNCTION twinlog.suspend_journaling(relid oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET session_replication_role = replica AS $$
DECLARE
    member record;
BEGIN
    FOR member IN SELECT pubname, g.name FROM pg_publication_rel
        JOIN pg_publication AS p ON p.oid = prpubid
        LEFT JOIN twinlog.groups AS g ON publication = pubname
        WHERE prrelid = relid AND pubname LIKE 'twinlog\_%'
    LOOP
        EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', member.pubname, relid::regclass);
        PERFORM twinlog.note('table', relid::text, jsonb_build_object('group', member.name, 'is_suspended', true));
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION twinlog.keep_updatable() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    unfit record;
BEGIN
    -- One at a time, because a statement here may come back to this function.
    LOOP
        SELECT t.* INTO unfit
        FROM twinlog.tables() AS t
        JOIN pg_publication_rel AS member ON member.prrelid = t.relid
        JOIN pg_publication AS p ON p.oid = member.prpubid
        WHERE p.pubname LIKE 'twinlog\_%' AND p.pubupdate AND (t.lacks_identity OR NOT t.is_publishable);
        EXIT WHEN NOT FOUND;
        IF unfit.is_publishable THEN
            PERFORM twinlog.give_identity(unfit.relid);
        ELSE
            PERFORM twinlog.suspend_journaling(unfit.relid);
        END IF;
    END LOOP;
END $$;

-- After a failover: refreshes the materialized views whose rows had yet to arrive. Returns what failed.
-- The other backups are told, as they are of any refresh.
CREATE OR REPLACE FUNCTION twinlog.refresh_stale_views() RETURNS SETOF text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET twinlog.internal = off AS $$
DECLARE
    stale record;
BEGIN
    -- One at a time, since running a user's code closes every cursor.
    LOOP
        SELECT name, value, relowner INTO stale FROM twinlog.notes('stale view')
        LEFT JOIN pg_class ON (oid, relkind) = (name::oid, 'm') ORDER BY oid LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN QUERY SELECT twinlog.try(format('SELECT twinlog.run_as(%L, %L, %L, NULL)', pg_get_userbyid(stale.relowner),
            format('REFRESH MATERIALIZED VIEW %s WITH %s DATA', stale.name::oid::regclass, CASE WHEN NOT stale.value::boolean THEN 'NO' END),
            twinlog.settings_for(stale.relowner)))
        WHERE stale.relowner IS NOT NULL;
        PERFORM twinlog.note('stale view', stale.name, NULL), set_config('twinlog.internal', 'off', true);
    END LOOP;
END $$;
