//! DDL arrives in its place among the rows, with no copy of the database.

use std::fs;
use std::process::Stdio;

use rig::migrator::{FRESH_START, script};
use rig::postgres::{Databases, MODES, some_modes};
use rig::process::{Outcome, Running, command, tool};
use rig::seeded;

use super::{ITEMS, insert};

#[track_caller]
fn assert_fenced(pair: &Databases, table: &str) {
    pair.backup
        .try_sql(&format!("DELETE FROM {table}"))
        .exits(1)
        .says("read-only");
}

#[test]
fn every_kind_of_ddl_arrives_whether_the_daemon_is_up_or_down() {
    for (mode, is_down) in MODES.into_iter().zip([false, true]) {
        let mut pair = Databases::running(mode, "");
        if is_down {
            pair.a.kill();
        }
        pair.primary.script(include_str!("migration.sql"));
        if is_down {
            pair.a.start();
        }
        pair.assert_equal_by_journal();
        assert!(!pair.b.log().contains("resynced"));
        assert_eq!(pair.backup.sql("TABLE shop.totals"), "1");
        assert_fenced(&pair, "shop.orders");
        assert_fenced(&pair, "kept");
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    }
}

#[test]
fn one_query_or_one_block_may_make_fill_and_copy_tables() {
    let statements = "CREATE TABLE a (n int); INSERT INTO a VALUES (1); UPDATE a SET n = 2; CREATE TABLE b AS SELECT random() AS r, n FROM a;
        ALTER TABLE a ADD r float DEFAULT random(); UPDATE a SET n = 3; CREATE TABLE c (n int PRIMARY KEY); INSERT INTO b VALUES (0, 0);
        INSERT INTO c VALUES (1), (2); ALTER TABLE c ADD r float DEFAULT random(), ADD m int; UPDATE c SET m = 1 WHERE n = 1;
        DELETE FROM c WHERE m IS NULL; INSERT INTO c VALUES (3, 0, 1); ALTER TABLE c ALTER m SET NOT NULL;
        ALTER TABLE c ADD s float DEFAULT random()";
    for mode in some_modes() {
        let pair = Databases::running(mode, "");
        for query in [
            format!("{statements}; SELECT * INTO d FROM b"),
            format!(
                "BEGIN; CREATE TABLE x (); ROLLBACK; CREATE ROLE r; BEGIN; {statements}; COMMIT; CREATE TABLE d ()"
            ),
            format!(
                "DO $$ BEGIN {statements}; FOR n IN 1..3 LOOP EXECUTE 'CREATE TABLE d (); DROP TABLE d; CREATE TABLE IF NOT EXISTS e ()'; END LOOP; END $$"
            ),
        ] {
            pair.primary.sql(&query);
            pair.assert_equal_by_journal();
            assert_eq!(pair.a.standing("table:public.b"), "shop active");
            pair.primary.sql("DROP TABLE IF EXISTS a, b, c, d");
            pair.a.wait();
            assert!(pair.a.object("table:public.b").is_null());
        }
    }
}

#[test]
fn pgbench_and_pg_restore_may_fill_a_pair_that_is_live() {
    for mode in some_modes() {
        let pair = Databases::running(mode, "");
        let run = |program: &str, arguments: &str| {
            Outcome::of(pair.primary.program(program).args(arguments.split(' '))).exits(0)
        };
        run("pgbench", "-iq --foreign-keys");
        pair.assert_equal_by_journal();
        run("pgbench", "-iq --partitions=3");
        run("pgbench", "-n -t50");
        pair.assert_equal_by_journal();

        pair.primary.admin("CREATE DATABASE other");
        pair.primary
            .script(&format!("\\c other\n{}", include_str!("migration.sql")));
        run("pg_dump", "-Fc -f other.dump other");
        run(
            "pg_restore",
            if mode == MODES[0] {
                "-d shop -j2 other.dump"
            } else {
                "-d shop -1 other.dump"
            },
        );
        pair.assert_equal_by_journal();
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    }
}

#[test]
fn django_migrates_forward_back_and_forward_again() {
    for mode in some_modes() {
        let pair = Databases::running(
            mode,
            "CREATE ROLE root LOGIN; ALTER DATABASE shop OWNER TO root",
        );
        let project = pair.sandbox.directory("project");
        let server = &pair.primary;
        let python = |arguments: &[&str]| {
            Outcome::of(
                command(tool("../django/bin/python"))
                    .current_dir(&project)
                    .args(arguments),
            )
            .exits(0)
        };
        python(&["-m", "django", "startproject", "site_", "."]);
        let settings = project.join("site_/settings.py");
        let added = format!(
            "DATABASES['default'] = {{'ENGINE': 'django.db.backends.postgresql', 'NAME': 'shop', 'HOST': '{}', 'PORT': {}}}\n\
             INSTALLED_APPS += ['django.contrib.' + app for app in ('sites', 'flatpages', 'redirects')]\nSITE_ID = 1\n",
            server.home.display(),
            server.port
        );
        fs::write(&settings, fs::read_to_string(&settings).unwrap() + &added).unwrap();
        let forward = "m('migrate', 'auth', '0004'); c.cursor().execute(\"INSERT INTO auth_group (name) VALUES ('early')\"); m('migrate')\n\
            User.objects.create(username='u').groups.add(Group.objects.create(name='g'))\n";
        let back = "for app in 'flatpages redirects sites sessions admin auth contenttypes'.split(): m('migrate', app, 'zero')\n";
        for steps in [forward.to_owned(), format!("{back}{forward}")] {
            let imports = "from django.core.management import call_command as m\nfrom django.db import connection as c\n\
                from django.contrib.auth.models import Group, User\n";
            python(&["manage.py", "shell", "-c", &format!("{imports}{steps}")]);
            pair.assert_equal_by_journal();
        }
        assert_eq!(
            pair.backup.sql("SELECT count(*) FROM auth_user_groups"),
            "1"
        );
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    }
}

fn random_migrations(mode: &str) {
    let mut pair = Databases::running(
        mode,
        "CREATE ROLE clerk; CREATE SCHEMA spared; CREATE TABLE spared.t ()",
    );
    let mut seeds = seeded();
    let rounds = std::env::var("TWINLOG_TEST_MIGRATIONS").map_or(4, |count| count.parse().unwrap());
    for round in 0..rounds {
        let mut rng = seeds.fork();
        pair.primary.sql(FRESH_START);
        let sessions = [0, 1, 2].map(|number| {
            let file = pair.primary.home.join(format!("{number}.sql"));
            fs::write(&file, script(&mut rng, 70)).unwrap();
            let mut psql = pair.primary.program("psql");
            Running::start(
                psql.arg("-Xqf")
                    .arg(file)
                    .stdout(Stdio::null())
                    .stderr(Stdio::null()),
            )
        });
        match round % 4 {
            1 => crate::crashes::crash_and_restart(&mut pair.b, &mut rng),
            3 => crate::crashes::crash_and_restart(&mut pair.a, &mut rng),
            _ => {}
        }
        assert_eq!(sessions.map(Running::finish), [Some(0); 3]);
        pair.assert_equal();
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    }
    let log = pair.b.log();
    let copies = Vec::from_iter(log.lines().filter(|line| {
        ["copied again", "schema has changed", "resynced the schema"]
            .iter()
            .any(|sign| line.contains(sign))
    }));
    println!(
        "{rounds} rounds, {} with a copy of the database\n{}",
        copies.len(),
        copies.join("\n")
    );
    println!(
        "{} decoding failures",
        pair.a.log().matches("decoding has failed").count()
    );
    assert!(!pair.a.log().contains("gap: "));
    assert!(copies.len() < rounds, "replay is of no use");
}

#[test]
fn random_ddl_and_dml_from_three_connections_arrive_in_immediate_mode() {
    random_migrations(MODES[0]);
}

#[test]
fn random_ddl_and_dml_from_three_connections_arrive_in_delayed_mode() {
    random_migrations(MODES[1]);
}

#[test]
fn transactions_that_make_tables_at_once_neither_wait_for_each_other_nor_fail() {
    let pair = Databases::running("", "");
    let mut sessions = [pair.primary.session(), pair.primary.session()];
    for round in 0..2 {
        for (number, session) in sessions.iter_mut().enumerate() {
            let begin = if round == 0 {
                "BEGIN ISOLATION LEVEL SERIALIZABLE;"
            } else {
                ""
            };
            let table = format!("t{round}{number}");
            session.run(&format!("{begin} CREATE TABLE {table} (id serial, n int); INSERT INTO {table} (n) VALUES (1); UPDATE {table} SET n = 2"));
        }
    }
    for mut session in sessions {
        assert_eq!(session.run("SELECT lastval(); COMMIT"), "1");
    }
    pair.assert_equal_by_journal();
}

#[test]
fn a_name_that_has_come_to_mean_another_table_by_the_time_of_its_replay_is_noticed() {
    let pair = Databases::running("", "CREATE SCHEMA first; CREATE TABLE t (id int)");
    let mut session = pair.primary.session();
    session.run("SET search_path = first, public; BEGIN; GRANT SELECT ON t TO PUBLIC");
    pair.primary.sql("CREATE TABLE first.t (id int)");
    session.run("COMMIT");
    pair.assert_equal();
}

#[test]
fn a_partition_whose_bounds_come_out_otherwise_on_the_backup_is_noticed() {
    let pair = Databases::running(
        "",
        "CREATE TABLE log (at timestamptz) PARTITION BY RANGE (at); CREATE TABLE old (LIKE log)",
    );
    for sql in [
        "CREATE TABLE new PARTITION OF log FOR VALUES FROM (now()) TO (MAXVALUE)",
        "ALTER TABLE log ATTACH PARTITION old FOR VALUES FROM (MINVALUE) TO (now() - interval '1 day')",
    ] {
        pair.primary.sql(sql);
        pair.assert_equal();
    }
}

#[test]
fn another_event_trigger_that_runs_ddl_hides_no_drop_and_no_rewrite() {
    let schema = "CREATE TABLE doomed (); CREATE TABLE kept AS SELECT 1 AS n;
        CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN COMMENT ON SCHEMA public IS 'changed'; END $$;
        CREATE EVENT TRIGGER first ON ddl_command_end WHEN TAG IN ('DROP TABLE', 'ALTER TABLE') EXECUTE FUNCTION note()";
    let pair = Databases::running("", schema);
    pair.primary.sql("DROP TABLE doomed; ALTER TABLE kept ADD r float DEFAULT random(), ADD port text DEFAULT nullif(current_setting('port'), '5432')");
    pair.primary
        .sql("ALTER TABLE kept ADD again text DEFAULT nullif(current_setting('port'), '5432')");
    pair.assert_equal_by_journal();
}

#[test]
fn a_table_that_is_spilled_may_be_altered_and_one_that_has_drifted_has_the_schema_replaced() {
    let mut pair = Databases::running("", &format!("{ITEMS}; CREATE TABLE others (id int)"));
    pair.a.run("spill table:public.items").exits(0);
    pair.primary.sql(&format!(
        "{}; ALTER TABLE items DROP note, ADD n int; INSERT INTO items VALUES (0, 1)",
        insert(1, 9)
    ));
    pair.a.run("activate table:public.items").exits(0);
    pair.primary.sql("INSERT INTO others VALUES (1)");
    pair.assert_equal_by_journal();

    // The schema that statements have made is kept by a copy of what differs.
    let files = "SELECT pg_relation_filenode('items')";
    let before = pair.backup.sql(files);
    pair.a.stop();
    pair.primary.sql(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots; DELETE FROM others",
    );
    pair.a.start();
    pair.assert_equal();
    assert_eq!(pair.backup.sql(files), before);

    pair.backup
        .tamper("ALTER TABLE items ADD stray int; CREATE TABLE mine ()");
    pair.primary
        .sql("CREATE VIEW passing AS SELECT 1; ALTER TABLE items ADD m int");
    pair.a.wait();
    pair.backup.tamper("DROP TABLE mine");
    pair.assert_equal();
    assert!(
        pair.b
            .log()
            .contains("it has left public.items unlike the primary's")
    );
}

#[test]
fn an_audit_shows_how_definitions_differ_and_a_repair_replaces_them() {
    let schema = format!("{ITEMS}; CREATE INDEX by_note ON items (note); CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1';
        CREATE TABLE states (s varchar(9) CHECK (s IN ('a', 'b')), n int CHECK (n BETWEEN 1 AND 5 AND n <> 3))");
    let pair = Databases::running("auto_repair = false", &schema);
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.backup.tamper(
        "DROP INDEX by_note; GRANT SELECT ON items TO PUBLIC; CREATE TYPE mine AS ENUM ();
        CREATE OR REPLACE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 2'",
    );
    assert_eq!(
        pair.a.audit("--all", 3),
        [
            "schema:function public.f() schema",
            "table:public.items schema"
        ]
    );
    pair.b
        .run("audit")
        .exits(3)
        .says("- CREATE INDEX by_note ON public.items")
        .says("+ GRANT SELECT ON TABLE public.items TO PUBLIC")
        .says("+ AS $$SELECT 2");
    pair.a.until_problem("audit-differences", "by_note");
    assert!(
        pair.a.status()["switch_blockers"][0]
            .as_str()
            .unwrap()
            .contains("by_note")
    );
    assert_eq!(pair.a.audit("--repair", 0).len(), 2);
    pair.backup.tamper("DROP TYPE mine");
    // A dump and a restore reword its expressions.
    pair.primary.sql("DROP TABLE states");
    pair.assert_equal();
    assert_eq!(
        pair.a.run("status --json").exits(0).json()["switch_ready"],
        true
    );
}
