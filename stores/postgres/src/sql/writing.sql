-- On a backup: stores rows that the primary has already judged.
--
-- No statement makes PostgreSQL pass over a check or a trigger that is enabled ALWAYS, or lets it write
-- to a materialized view. So their catalog rows are changed, and changed back within the same
-- transaction. No other session ever sees that.

-- The source of a check that every value passes.
DO $$
BEGIN
    IF to_regtype('twinlog.anything') IS NULL THEN
        CREATE DOMAIN twinlog.anything AS boolean CHECK (true);
    END IF;
END $$;

-- Has the server read a relation's triggers, rules and checks again.
CREATE OR REPLACE FUNCTION twinlog.touch(relation oid) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE pg_attribute SET attname = attname WHERE (attrelid, attname) = (relation, 'ctid')
$$;

-- Suspends the checks of a relation, if one is given, and of users' domains. Returns them for resume_checks.
CREATE OR REPLACE FUNCTION twinlog.suspend_checks(relation oid) RETURNS pg_constraint[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    passing CONSTANT pg_node_tree := (SELECT conbin FROM pg_constraint WHERE contypid = 'twinlog.anything'::regtype);
    checks CONSTANT pg_constraint[] := ARRAY(SELECT k FROM pg_constraint AS k
        WHERE contype = 'c' AND (conrelid = relation OR contypid >= 16384) AND conbin::text <> passing::text);
BEGIN
    UPDATE pg_constraint SET conbin = passing WHERE oid IN (SELECT oid FROM unnest(checks));
    PERFORM twinlog.touch(relation);
    RETURN checks;
END $$;

CREATE OR REPLACE FUNCTION twinlog.resume_checks(checks pg_constraint[]) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE pg_constraint AS k SET conbin = earlier.conbin FROM unnest(checks) AS earlier WHERE k.oid = earlier.oid;
    SELECT twinlog.touch(conrelid) FROM (SELECT DISTINCT conrelid FROM unnest(checks)) AS relations;
$$;

-- Runs statements in their order.
CREATE OR REPLACE FUNCTION twinlog.run_each(statements text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text;
BEGIN
    FOREACH statement IN ARRAY coalesce(statements, '{}') LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- What keeps a role from storing rows as they are given: statements that take it away, and that put it back.
CREATE OR REPLACE FUNCTION twinlog.obstacles(relation regclass, role oid, gives_generated boolean, OUT removal text[], OUT restoration text[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    SELECT array_agg(removes), array_agg(restores) INTO removal, restoration
    FROM pg_class AS c CROSS JOIN LATERAL (
        SELECT format('ALTER TABLE ONLY %s DISABLE ROW LEVEL SECURITY', relation), format('ALTER TABLE ONLY %s ENABLE ROW LEVEL SECURITY', relation)
        WHERE relrowsecurity AND (relforcerowsecurity OR role <> relowner)
        UNION ALL
        SELECT format('GRANT %s ON %s TO %s', name, relation, role::regrole), format('REVOKE %s ON %s FROM %s', name, relation, role::regrole)
        FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS name WHERE NOT has_table_privilege(role, relation, name)
        UNION ALL
        SELECT format('GRANT USAGE ON SCHEMA %s TO %s', relnamespace::regnamespace, role::regrole),
            format('REVOKE USAGE ON SCHEMA %s FROM %s', relnamespace::regnamespace, role::regrole)
        WHERE NOT has_schema_privilege(role, relnamespace, 'USAGE')
        UNION ALL
        SELECT format(change, 'D', t.oid), format(change, tgenabled, t.oid)
        FROM pg_trigger AS t, concat('UPDATE pg_trigger SET tgenabled = %L WHERE oid = %s') AS change
        WHERE tgrelid = relation AND tgenabled IN ('A', 'R') AND tgfoid <> 'twinlog.fence_rows'::regproc
        UNION ALL
        SELECT format(change, 'D', w.oid), format(change, ev_enabled, w.oid)
        FROM pg_rewrite AS w, concat('UPDATE pg_rewrite SET ev_enabled = %L WHERE oid = %s') AS change
        WHERE ev_class = relation AND ev_enabled IN ('A', 'R')
        UNION ALL
        SELECT format(change, '', c.oid, attnum), format(change, 's', c.oid, attnum)
        FROM pg_attribute, concat('UPDATE pg_attribute SET attgenerated = %L WHERE (attrelid, attnum) = (%s, %s)') AS change
        WHERE gives_generated AND attrelid = relation AND attgenerated = 's' AND twinlog.is_computed_by_user(relation, attnum)
        UNION ALL
        -- Version 18 has NOT NULL constraints that are not valid.
        SELECT format(change, false, c.oid, conkey[1]), format(change, true, c.oid, conkey[1])
        FROM pg_constraint, concat('UPDATE pg_attribute SET attnotnull = %L WHERE (attrelid, attnum) = (%s, %s)') AS change
        WHERE (conrelid, contype, convalidated) = (relation, 'n', false)
        UNION ALL
        -- The last two keep a publication FOR ALL TABLES from refusing or sending its changes.
        SELECT format(change, 'r', false, 'f', c.oid, c.oid), format(change, relkind, relhasrules, relreplident, 0, c.oid)
        FROM concat('UPDATE pg_class SET (relkind, relhasrules, relreplident, relrewrite) = (%L, %L, %L, %s) WHERE oid = %s') AS change
        WHERE relkind = 'm'
    ) AS found (removes, restores)
    WHERE c.oid = relation;
END $$;

-- Whether a generated column calls a function, or a text search object, that may have changed since its values were stored.
CREATE OR REPLACE FUNCTION twinlog.is_computed_by_user(relation oid, column_number int) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM pg_attrdef, regexp_matches(adbin::text, 'funcid ([0-9]+)', 'g') AS found
        WHERE (adrelid, adnum) = (relation, column_number) AND found[1]::bigint >= 16384)
        OR EXISTS (SELECT FROM pg_attrdef AS d JOIN pg_depend ON (classid, objid) = (d.tableoid, d.oid)
            WHERE (adrelid, adnum) = (relation, column_number)
                AND refclassid IN ('pg_ts_config'::regclass, 'pg_ts_dict'::regclass) AND refobjid >= 16384)
$$;

-- Runs a statement that writes to a relation, as the role that runs its code, and returns its count of rows.
CREATE OR REPLACE FUNCTION twinlog.write(relation regclass, statement text, gives_generated boolean, arguments bytea[]) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner CONSTANT oid := twinlog.role_for(relation);
    -- Two workers must not change the same catalog rows at once.
    lock_key CONSTANT bigint := 'twinlog'::regnamespace::oid;
    obstacles record;
    checks pg_constraint[];
    affected bigint;
BEGIN
    obstacles := twinlog.obstacles(relation, owner, gives_generated);
    IF obstacles.removal IS NOT NULL THEN
        PERFORM pg_advisory_xact_lock(lock_key);
        PERFORM twinlog.run_each(obstacles.removal), twinlog.touch(relation);
    END IF;
    BEGIN
        affected := twinlog.run_as(pg_get_userbyid(owner), statement, twinlog.settings_for(owner), arguments);
    EXCEPTION
        WHEN unique_violation OR exclusion_violation OR transaction_rollback OR insufficient_resources OR lock_not_available THEN
            RAISE;
        -- A check that is not valid, or that depends on the time or on other rows, may refuse what it once passed.
        WHEN OTHERS THEN
            PERFORM pg_advisory_xact_lock(lock_key);
            checks := twinlog.suspend_checks(relation);
            affected := twinlog.run_as(pg_get_userbyid(owner), statement, twinlog.settings_for(owner), arguments);
            PERFORM twinlog.resume_checks(checks);
    END;
    IF obstacles.removal IS NOT NULL THEN
        PERFORM twinlog.run_each(obstacles.restoration), twinlog.touch(relation);
    END IF;
    RETURN affected;
END $$;
