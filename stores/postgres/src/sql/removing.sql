-- On a backup: drops an object, or a part of one, so that it can be made as the primary has it.

-- The statement for that. NULL if it is gone already.
CREATE OR REPLACE FUNCTION twinlog.removal(catalog regclass, object oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(
        (SELECT format('ALTER %s DROP CONSTRAINT %I CASCADE',
            CASE conrelid WHEN 0 THEN 'DOMAIN ' || contypid::regtype ELSE 'TABLE ' || conrelid::regclass END, conname)
         FROM pg_constraint WHERE (tableoid, oid) = (catalog, object)),
        (SELECT format('ALTER TABLE ONLY %s ALTER %I DROP DEFAULT', adrelid::regclass, attname)
         FROM pg_attrdef AS d JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE (d.tableoid, d.oid) = (catalog, object)),
        (SELECT format('ALTER TABLE %s ALTER %I DROP IDENTITY', refobjid::regclass, attname)
         FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
         WHERE (classid, objid, deptype, named.type) = (catalog, object, 'i', 'sequence')),
        (SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, prrelid::regclass)
         FROM pg_publication_rel AS r JOIN pg_publication AS p ON p.oid = prpubid WHERE (r.tableoid, r.oid) = (catalog, object)),
        (SELECT format('ALTER PUBLICATION %I DROP TABLES IN SCHEMA %s', pubname, pnnspid::regnamespace)
         FROM pg_publication_namespace AS n JOIN pg_publication AS p ON p.oid = pnpubid WHERE (n.tableoid, n.oid) = (catalog, object)),
        (SELECT format('DROP TRANSFORM FOR %s LANGUAGE %I CASCADE', trftype::regtype, lanname)
         FROM pg_transform AS t JOIN pg_language AS l ON l.oid = trflang WHERE (t.tableoid, t.oid) = (catalog, object)),
        -- Without their modes, its arguments could also be another procedure's, output ones included.
        (SELECT format('DROP ROUTINE %s.%I(%s) CASCADE', pronamespace::regnamespace, proname,
            (SELECT string_agg('IN ' || format_type(type, NULL), ', ' ORDER BY place) FROM unnest(proargtypes) WITH ORDINALITY AS a (type, place)))
         FROM pg_proc WHERE (tableoid, oid) = (catalog, object)),
        -- What a schema holds is dropped one by one.
        'DROP ' || replace(replace(type, '-', ' '), ' object', '') || ' ' || identity || CASE type WHEN 'schema' THEN '' ELSE ' CASCADE' END)
    FROM pg_identify_object(catalog, object, 0) AS named
$$;

-- It takes along whatever depends on it. A table or a type that would lose a column goes as a whole.
CREATE OR REPLACE FUNCTION twinlog.remove(catalog regclass, object oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text := twinlog.removal(catalog, object);
BEGIN
    WHILE statement IS NOT NULL LOOP
        EXECUTE statement;
        SELECT CASE relkind WHEN 'c' THEN twinlog.removal('pg_type', reltype) ELSE twinlog.removal('pg_class', c.oid) END
        INTO statement FROM pg_locks JOIN pg_class AS c ON c.oid = relation
        WHERE (pid, mode) = (pg_backend_pid(), 'AccessExclusiveLock') AND relpersistence <> 't'
            AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attisdropped AND age(xmin) <= 0)
        ORDER BY c.oid LIMIT 1;
    END LOOP;
END $$;

-- All that twinlog.remove would take. PostgreSQL locks whatever it drops, so a trial that is undone shows that.
CREATE OR REPLACE FUNCTION twinlog.casualties(catalog regclass, object oid) RETURNS SETOF json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    catalogs oid[];
    objects oid[];
BEGIN
    BEGIN
        PERFORM twinlog.remove(catalog, object);
        SELECT array_agg(classid), array_agg(objid) INTO catalogs, objects
        FROM (SELECT DISTINCT coalesce(classid, 'pg_class'::regclass), coalesce(relation, objid) FROM pg_locks
              WHERE (pid, mode) = (pg_backend_pid(), 'AccessExclusiveLock') AND locktype IN ('relation', 'object')) AS locked (classid, objid)
        WHERE (pg_identify_object(classid, objid, 0)).identity IS NULL;
        RAISE SQLSTATE 'TL000';
    EXCEPTION WHEN SQLSTATE 'TL000' THEN
    END;
    RETURN QUERY SELECT json_build_object(
        'address', ARRAY[classid, objid]::bigint[],
        'own', CASE WHEN (classid, objid) IN (TABLE information_schema.twinlog_own) AND (c.relkind IN ('i', 'I')) IS NOT TRUE
                AND (classid, objid) IN (SELECT o.classid, o.objid FROM twinlog.objects() AS o)
            OR ('pg_class'::regclass, k.conrelid) IN (TABLE information_schema.twinlog_own) THEN pg_describe_object(classid, objid, 0) END,
        'table', CASE WHEN relkind IN ('r', 'm') THEN c.oid::regclass END,
        'is_view', relkind IS NOT DISTINCT FROM 'm',
        'is_large', coalesce(twinlog.pages(c.oid) > 1024, false),
        'is_tie', (contype, conparentid) IS NOT DISTINCT FROM ('f', 0) OR (relkind = 'S' AND whole IS NOT NULL) IS TRUE,
        'sequence', CASE relkind WHEN 'S' THEN c.oid::regclass END,
        'neighbours', ARRAY(SELECT whole::regclass WHERE whole IS NOT NULL AND contype IS DISTINCT FROM 'f'
            UNION SELECT relid FROM pg_partition_tree(CASE WHEN c.relispartition THEN whole END) WHERE isleaf))
    FROM unnest(catalogs, objects) AS lost (classid, objid)
    LEFT JOIN pg_class AS c ON (c.tableoid, c.oid) = (classid, objid)
    LEFT JOIN pg_constraint AS k ON (k.tableoid, k.oid) = (classid, objid)
    -- The table of a part, of a serial column's sequence or of a partition.
    CROSS JOIN LATERAL (SELECT min(refobjid) FROM pg_depend AS d
        WHERE (d.classid, d.objid, refclassid, deptype) = (lost.classid, lost.objid, 'pg_class'::regclass, 'a')) AS owning (whole);
END $$;

-- Ahead of a table's replacement: drops a foreign key, or frees a serial column's sequence, and notes how to undo that.
CREATE OR REPLACE FUNCTION twinlog.untie(catalog regclass, object oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tie record;
BEGIN
    FOR tie IN
        SELECT twinlog.removal(catalog, object) AS untying, CASE WHEN NOT convalidated THEN statement
            ELSE format('SELECT twinlog.add_constraint(%L, %L, %L)', statement, CASE relkind WHEN 'p' THEN conrelid::regclass END, clause) END AS tying
        FROM pg_constraint AS k JOIN pg_class AS c ON c.oid = conrelid,
            format('ADD CONSTRAINT %I %s', conname, pg_get_constraintdef(k.oid)) AS clause,
            format('ALTER TABLE %s %s', conrelid::regclass, clause) AS statement
        WHERE (k.tableoid, k.oid) = (catalog, object)
        UNION ALL
        SELECT format('ALTER SEQUENCE %s OWNED BY NONE', objid::regclass),
            format('ALTER SEQUENCE %s OWNED BY %s.%I', objid::regclass, attrelid::regclass, attname)
        FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
        WHERE (classid, objid, deptype) = (catalog, object, 'a') AND catalog = 'pg_class'::regclass
    LOOP
        PERFORM twinlog.note('tie', object::text, to_jsonb(tie.tying));
        EXECUTE tie.untying;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION twinlog.forget_ties() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.note('tie', name, NULL) FROM twinlog.notes('tie')
$$;

-- After the replacement, or for a takeover amid it. One that fails, as on a lock, stays noted until the repair has ended.
CREATE OR REPLACE FUNCTION twinlog.retie() RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT twinlog.note('tie', name, NULL) FROM twinlog.notes('tie') WHERE NOT EXISTS (SELECT FROM twinlog.try(value #>> '{}'))
$$;

-- Gives a table another name, which may be in a schema that is not there yet.
CREATE OR REPLACE FUNCTION twinlog.rename_table(relation regclass, name text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    parts CONSTANT text[] := parse_ident(name);
BEGIN
    EXECUTE format('CREATE SCHEMA IF NOT EXISTS %I; ALTER TABLE %s SET SCHEMA %1$I', parts[1], relation);
    IF relation::text <> name THEN
        EXECUTE format('ALTER TABLE %s RENAME TO %I', relation, parts[2]);
    END IF;
END $$;
