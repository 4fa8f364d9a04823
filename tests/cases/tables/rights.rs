//! Roles and sequences follow the primary, and no user gains a right by being replicated.

use rig::postgres::Databases;

const ROLES: &str = "SELECT rolname, rolsuper, rolcanlogin, rolconnlimit, a.rolpassword, rolvaliduntil, shobj_description(a.oid, 'pg_authid'),
    ARRAY(SELECT roleid::regrole || ' ' || admin_option FROM pg_auth_members WHERE member = a.oid ORDER BY 1),
    ARRAY(SELECT unnest(setconfig) FROM pg_db_role_setting WHERE setrole = a.oid ORDER BY 1)
    FROM pg_authid AS a WHERE rolname NOT IN ('postgres', 'local') ORDER BY 1";

#[test]
fn roles_and_their_passwords_follow_the_primary_and_the_backups_own_are_left_alone() {
    let mut pair = Databases::configured(
        "",
        "CREATE ROLE old LOGIN PASSWORD 'one'; CREATE TABLE items (id int)",
    );
    pair.backup.admin("CREATE ROLE local LOGIN");
    pair.start();
    for change in [
        "CREATE ROLE \"o'x\" LOGIN PASSWORD 'a''b' VALID UNTIL '2040-01-01' CONNECTION LIMIT 3; CREATE ROLE readers ADMIN \"o'x\"",
        "ALTER ROLE old PASSWORD 'two'; ALTER ROLE old SET search_path = '$user', 'a,b', public; COMMENT ON ROLE old IS 'x'",
        "ALTER ROLE old IN DATABASE shop SET work_mem = '9MB'; ALTER ROLE old RESET search_path; GRANT readers, pg_monitor TO old",
        "ALTER ROLE readers RENAME TO viewers; REVOKE viewers FROM old; ALTER ROLE postgres PASSWORD 'not for the backup'",
        "DROP ROLE \"o'x\"; CREATE ROLE \"o'x\"",
        "CREATE ROLE brief; ALTER TABLE items OWNER TO brief; ALTER TABLE items OWNER TO old; DROP ROLE brief, \"o'x\"",
    ] {
        pair.primary.sql(change);
        pair.backup.until_sql(ROLES, &pair.primary.sql(ROLES));
    }
    pair.assert_equal_by_journal();
    assert_eq!(pair.backup.sql("SELECT count(*) FROM pg_authid WHERE rolname IN ('local', 'postgres') AND rolpassword IS NULL"), "2");

    pair.primary
        .sql("GRANT CREATE ON SCHEMA public TO old; REASSIGN OWNED BY old TO viewers; DROP OWNED BY old; DROP ROLE old");
    pair.backup.until_sql(ROLES, &pair.primary.sql(ROLES));
    pair.assert_equal();
}

#[test]
fn a_sequence_is_never_behind_the_rows_that_have_arrived() {
    let schema = "CREATE SEQUENCE down INCREMENT -5; CREATE TABLE items (up serial, down int DEFAULT nextval('down'))";
    let pair = Databases::running("commit_mode = 'delayed'", schema);
    let mut writer = pair.primary.session();
    let mut reader = pair.backup.session();
    for count in 1..=30 {
        writer.run("INSERT INTO items DEFAULT VALUES");
        while reader.run("SELECT count(*) FROM items") != count.to_string() {
            pair.a.run("status").exits(0);
        }
        let is_ahead = "SELECT max(up) <= pg_sequence_last_value('items_up_seq') AND min(down) >= pg_sequence_last_value('down') FROM items";
        assert_eq!(reader.run(is_ahead), "t");
    }
    writer.run("SELECT setval('down', -999, false); ALTER SEQUENCE items_up_seq RESTART 7");
    pair.assert_equal_by_journal();
}

/// Wherever the backup could run it, a user's function notes who it runs as, and tries to be more.
#[test]
fn a_users_code_runs_only_as_that_user_on_the_backup() {
    let pair = Databases::running(
        "",
        "CREATE ROLE app; GRANT CREATE ON SCHEMA public TO app; GRANT pg_write_all_data TO app",
    );
    let as_user = |sql: &str| {
        pair.primary
            .try_sql(&format!("SET SESSION AUTHORIZATION app; {sql}"))
    };
    as_user("CREATE FUNCTION look(n int) RETURNS int LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
            BEGIN PERFORM pg_catalog.set_config('role', 'none', false); EXCEPTION WHEN OTHERS THEN END;
            RAISE LOG 'runs as %', current_user;
            RETURN n; END $$;
        CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM public.look(1); RETURN NULL; END';
        CREATE DOMAIN seen AS int CHECK (look(VALUE) > 0);
        CREATE TABLE checked (id int PRIMARY KEY, n int CHECK (look(n) > 0));
        CREATE TABLE typed (n seen, note text DEFAULT E'a\\t\\\\N\\r\\n\\b', none text); CREATE TABLE indexed (n int); CREATE INDEX ON indexed (look(n));
        CREATE TABLE generated (n int, m int GENERATED ALWAYS AS (look(n)) STORED);
        CREATE TABLE fired (n int);
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON fired INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fire();
        CREATE TRIGGER early BEFORE TRUNCATE ON fired EXECUTE FUNCTION fire();
        ALTER TABLE fired ENABLE ALWAYS TRIGGER late, ENABLE ALWAYS TRIGGER early;
        INSERT INTO checked VALUES (1, 1)").exits(0);
    for table in ["typed", "indexed", "generated", "fired"] {
        as_user(&format!(
            "INSERT INTO {table} VALUES (1), (2); UPDATE {table} SET n = 3 WHERE n = 1"
        ))
        .exits(0);
    }
    as_user("TRUNCATE fired; SET twinlog.role = 'postgres'; SET twinlog.internal = on; UPDATE checked SET n = 2;
        ALTER TABLE checked ADD m int DEFAULT look(4), ADD CHECK (look(id) > 0); CREATE MATERIALIZED VIEW mine AS SELECT look(1)").exits(0);
    as_user(r#"SELECT twinlog.tell('{"kind": "schema"}')"#)
        .exits(1)
        .says("permission denied");
    pair.a.wait();
    assert_eq!(pair.b.log().matches("needs a copy").count(), 1);
    // Then by a repair, and by a copy of the whole database.
    pair.backup
        .tamper("DELETE FROM checked; DELETE FROM typed WHERE n = 2");
    pair.a.audit("--all --repair", 0);
    pair.backup.tamper("COMMENT ON TABLE typed IS 'drift'");
    pair.a.audit("--all --repair", 0);
    pair.assert_equal();
    let log = pair.backup.log();
    assert!(log.contains("runs as app") && !log.contains("runs as postgres"));
}
