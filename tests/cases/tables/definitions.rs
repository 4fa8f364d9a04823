//! The backup's objects are defined as the primary's are, down to the order of their columns.

use rig::on_each_version;
use rig::postgres::{Databases, some_modes};
use rig::versions::Version;

use super::ITEMS;

on_each_version!(
    the_journal_alone_keeps_column_order_storage_options_and_aggregates,
    changes_that_fire_no_trigger_arrive_with_no_command,
);

fn the_journal_alone_keeps_column_order_storage_options_and_aggregates(version: Version) {
    let schema = format!(
        "CREATE ACCESS METHOD other_am TYPE TABLE HANDLER heap_tableam_handler;
         CREATE ROLE guest; CREATE TABLE secrets (a int); CREATE TABLE notices (a int); {}",
        definitions_in("early")
    );
    for mode in some_modes() {
        let mut pair = Databases::running_on(version, mode, &schema);
        pair.primary.script(&definitions_in("late"));
        for schema in ["early", "late"] {
            values_stay_in_their_columns(&pair, schema, 10);
        }
        storage_options_are_the_same(&pair);
        statements_on_a_temporary_table_miss_its_namesake(&pair);
        pair.assert_equal_by_journal();
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
        a_grant_on_a_temporary_and_a_real_table_reaches_just_the_real_one(&pair);

        pair.switch_over();
        pair.assert_carried_by_journal(|| values_stay_in_their_columns(&pair, "early", 20));
        assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    }
}

fn definitions_in(schema: &str) -> String {
    let definitions = include_str!("definitions.sql");
    format!("CREATE SCHEMA {schema}; SET search_path = {schema}; {definitions}")
}

fn values_stay_in_their_columns(pair: &Databases, schema: &str, id: u32) {
    pair.primary.script(&format!(
        "SET search_path = {schema};
         ALTER TYPE mood ADD VALUE 'b{id}';
         INSERT INTO child (id, card, note) VALUES ({id}, 'CARD', 'NOTE');
         INSERT INTO grandchild (id, card, depth, note) VALUES ({id} + 1, 'CARD', 'DEPTH', 'NOTE');
         UPDATE parent SET note = 'NOTE {id}' WHERE id < 3;
         INSERT INTO holder SELECT id, child, ARRAY[child] FROM child WHERE id = {id};
         INSERT INTO parts VALUES ({id}, 'CARD', 'NOTE')"
    ));
    pair.a.wait();
    let cards = pair.same_answer(&format!(
        "SET search_path = {schema};
         SELECT card FROM child UNION SELECT card FROM parts UNION SELECT (one).card FROM built
         UNION SELECT (one).card FROM holder UNION SELECT many[1].card FROM holder"
    ));
    assert_eq!(cards, "CARD");
    for table in ["child", "grandchild", "holder", "part"] {
        pair.same_answer(&format!("SELECT * FROM {schema}.{table} ORDER BY id"));
    }
}

fn storage_options_are_the_same(pair: &Databases) {
    pair.same_answer(
        "SELECT own.oid::regclass::text, amname, own.reloptions, toast.reloptions
         FROM pg_class AS own JOIN pg_am ON pg_am.oid = own.relam
         LEFT JOIN pg_class AS toast ON toast.oid = own.reltoastrelid
         WHERE own.relnamespace::regnamespace::text IN ('early', 'late') ORDER BY 1",
    );
}

const GUESTS_RIGHTS: &str = "SELECT has_table_privilege('guest', 'secrets', 'SELECT'), has_table_privilege('guest', 'notices', 'SELECT')";

fn statements_on_a_temporary_table_miss_its_namesake(pair: &Databases) {
    pair.primary.script(
        "CREATE TEMP TABLE secrets (a int); GRANT SELECT ON secrets TO guest; GRANT UPDATE (a) ON secrets TO guest;
         COMMENT ON TABLE secrets IS 'temporary'; CREATE INDEX ON secrets (a); CREATE POLICY open ON secrets USING (true);
         ALTER TABLE secrets ADD b int; ALTER TABLE secrets OWNER TO guest; DROP TABLE secrets",
    );
    pair.a.wait();
    assert_eq!(pair.same_answer(GUESTS_RIGHTS), "f|f");
}

fn a_grant_on_a_temporary_and_a_real_table_reaches_just_the_real_one(pair: &Databases) {
    pair.primary
        .script("CREATE TEMP TABLE secrets (a int); GRANT SELECT ON secrets, notices TO guest");
    pair.assert_equal();
    assert_eq!(pair.same_answer(GUESTS_RIGHTS), "f|t");
}

const EVENT_TRIGGERS: &str =
    "SELECT evtname, evtenabled FROM pg_event_trigger WHERE evtname NOT LIKE 'twinlog%' ORDER BY 1";
const OWNER: &str = "SELECT relowner::regrole FROM pg_class WHERE oid = 'items'::regclass";

fn changes_that_fire_no_trigger_arrive_with_no_command(version: Version) {
    let schema = format!(
        "{ITEMS}; CREATE ROLE leaver; CREATE ROLE heir; ALTER TABLE items OWNER TO leaver;
         CREATE FUNCTION watch() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN END';
         CREATE EVENT TRIGGER early ON sql_drop EXECUTE FUNCTION watch()"
    );
    let mut pair = Databases::running_on(version, "", &schema);
    assert_eq!(pair.same_answer(EVENT_TRIGGERS), "early|O");

    pair.primary
        .sql("CREATE EVENT TRIGGER late ON ddl_command_end EXECUTE FUNCTION watch()");
    pair.until_same_answer(EVENT_TRIGGERS);
    pair.primary.sql("REASSIGN OWNED BY leaver TO heir");
    pair.assert_equal();

    a_switchover_brings_what_has_only_just_changed(&mut pair);

    pair.primary.sql("REASSIGN OWNED BY leaver TO heir");
    pair.until_same_answer(OWNER);
    pair.primary.sql("DROP EVENT TRIGGER late");
    pair.assert_equal();
}

fn a_switchover_brings_what_has_only_just_changed(pair: &mut Databases) {
    pair.primary
        .sql("INSERT INTO items VALUES (1, 'twice'), (2, 'twice')");
    pair.primary
        .try_sql("CREATE UNIQUE INDEX CONCURRENTLY by_note ON items (note)")
        .exits(1)
        .says("is duplicated");
    pair.primary.sql("DELETE FROM items WHERE id = 2");
    pair.a.wait();
    pair.primary.script(
        "REINDEX INDEX by_note; REASSIGN OWNED BY heir TO leaver;
         ALTER EVENT TRIGGER late DISABLE; DROP EVENT TRIGGER early",
    );
    pair.switch_over();
    assert_eq!(pair.primary.sql(EVENT_TRIGGERS), "late|D");
    assert_eq!(pair.primary.sql(OWNER), "leaver");
    pair.primary
        .try_sql("INSERT INTO items VALUES (3, 'twice')")
        .exits(1)
        .says("by_note");
}
