-- A dump makes this view only after the key that its query needs.
CREATE TABLE keyed (id int PRIMARY KEY, note text);
INSERT INTO keyed VALUES (1, 'one');
CREATE MATERIALIZED VIEW grouped AS SELECT id, note FROM keyed GROUP BY id;

-- A restore gives a child what its parent has.
CREATE TABLE parent (id int, note text);
CREATE TABLE child (PRIMARY KEY (id)) INHERITS (parent);
ALTER TABLE ONLY parent ALTER note SET COMPRESSION pglz, ALTER note SET STORAGE EXTERNAL;
DO $$ BEGIN
    IF current_setting('server_version_num')::int < 180000 THEN
        ALTER TABLE parent ALTER note SET NOT NULL;
        ALTER TABLE child ALTER note DROP NOT NULL;
    END IF;
END $$;
INSERT INTO child VALUES (1, NULL);

CREATE EXTENSION citext;
COMMENT ON EXTENSION citext IS NULL;
REVOKE SELECT ON pg_roles FROM PUBLIC;
REVOKE EXECUTE ON FUNCTION lo_create FROM PUBLIC;

CREATE ROLE first;
CREATE ROLE second;
GRANT CREATE ON SCHEMA public TO first, second;
REVOKE USAGE ON LANGUAGE sql FROM PUBLIC;
GRANT USAGE ON LANGUAGE sql TO first;
GRANT SET ON PARAMETER log_statement TO PUBLIC;
GRANT first TO pg_signal_backend;

-- The superuser's table and event trigger call an ordinary user's functions.
SET ROLE first;
CREATE TABLE firsts (n int CHECK (n > 0));
CREATE FUNCTION look(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE
    AS $$ BEGIN RAISE LOG 'a function runs as % for %', current_user, current_setting('application_name'); RETURN n; END $$;
CREATE DOMAIN seen AS int CHECK (look(VALUE) > 0);
CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql
    AS $$ BEGIN RAISE LOG 'a trigger runs as % for %', current_user, tg_tag; END $$;
CREATE FUNCTION unlog() RETURNS void LANGUAGE sql SECURITY DEFINER AS 'alter table only("firsts")set unlogged';
SET ROLE second;
CREATE TABLE seconds (n int);
RESET ROLE;
CREATE TABLE indexed (n int);
CREATE INDEX ON indexed (n) WHERE look(n) > look(0);
CREATE TABLE typed (many seen[]);
INSERT INTO indexed VALUES (1);
INSERT INTO typed VALUES ('{1}');
CREATE EVENT TRIGGER watch ON ddl_command_end EXECUTE FUNCTION watch()
