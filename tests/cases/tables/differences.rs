//! Whatever is changed on the backup behind twinlog's back, an audit names it and a repair mends it.

use rig::on_each_version;
use rig::postgres::Databases;
use rig::versions::Version;

use super::database::{EXTENSIONS, PROPERTIES};

on_each_version!(each_planted_difference_is_found_and_mended);

const SCHEMA: &str = include_str!("differences.sql");

struct Difference {
    /// Run on the backup.
    plant: &'static str,
    /// What the audit must name.
    object: &'static str,
    /// A query whose answer shows it.
    probe: &'static str,
}

const DIFFERENCES: [Difference; 10] = [
    Difference {
        plant: "UPDATE child SET card = note, note = card",
        object: "table:public.child",
        probe: "TABLE child",
    },
    // Each row reads the same by position, and differs by name.
    Difference {
        plant: "ALTER TABLE cards RENAME card TO spare; ALTER TABLE cards RENAME note TO card;
            ALTER TABLE cards RENAME spare TO note",
        object: "table:public.cards",
        probe: "SELECT card, note FROM cards",
    },
    // The reverse: only the order of the columns differs.
    Difference {
        plant: "ALTER TABLE cards RENAME card TO spare; ALTER TABLE cards RENAME note TO card;
            ALTER TABLE cards RENAME spare TO note; UPDATE cards SET card = note, note = card",
        object: "table:public.cards",
        probe: "TABLE cards",
    },
    Difference {
        plant: "GRANT CONNECT ON DATABASE shop TO PUBLIC",
        object: "schema:database",
        probe: PROPERTIES,
    },
    Difference {
        plant: "ALTER DATABASE shop SET TimeZone = 'Europe/Oslo'",
        object: "schema:database",
        probe: PROPERTIES,
    },
    Difference {
        plant: "SELECT setval('tickets', 3)",
        object: "schema:sequence public.tickets",
        probe: "SELECT last_value >= 100 FROM tickets",
    },
    Difference {
        plant: "ALTER EXTENSION hstore UPDATE TO '1.6'",
        object: "schema:extension hstore",
        probe: EXTENSIONS,
    },
    Difference {
        plant: "DROP EVENT TRIGGER watcher",
        object: "schema:event trigger watcher",
        probe: "SELECT count(*) FROM pg_event_trigger WHERE evtname = 'watcher'",
    },
    Difference {
        plant:
            "UPDATE prices SET amount = -amount WHERE id = 2; REFRESH MATERIALIZED VIEW price_list;
            UPDATE prices SET amount = -amount WHERE id = 2",
        object: "table:public.price_list",
        probe: "TABLE price_list ORDER BY id",
    },
    Difference {
        plant: "GRANT payroll TO web",
        object: "schema:roles",
        probe: "SELECT pg_has_role('web', 'payroll', 'MEMBER')",
    },
];

fn each_planted_difference_is_found_and_mended(version: Version) {
    let mut pair = Databases::running_on(version, "auto_repair = false", SCHEMA);
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    for difference in &DIFFERENCES {
        is_found_left_alone_and_then_repaired(&pair, difference);
    }
    pair.assert_equal();
    assert_eq!(pair.a.audit("--all", 0), [""; 0]);
    pair.a.run("status").exits(0);
    a_switchover_mends_the_schema_first(&mut pair);
}

fn is_found_left_alone_and_then_repaired(pair: &Databases, difference: &Difference) {
    let Difference {
        plant,
        object,
        probe,
    } = *difference;
    let right = pair.same_answer(probe);
    pair.backup.tamper(plant);
    let findings = pair.a.audit("--all", 3);
    assert!(
        findings
            .iter()
            .any(|finding| finding.starts_with(&format!("{object} "))),
        "after `{plant}`, {object} is not among {findings:?}"
    );
    assert_ne!(pair.backup.sql(probe), right, "{plant}");
    pair.a.run("audit --all --repair").exits(0);
    assert_eq!(pair.same_answer(probe), right, "{plant}");
}

fn a_switchover_mends_the_schema_first(pair: &mut Databases) {
    let schema = pair.primary.dump();
    let properties = pair.primary.sql(PROPERTIES);
    let drift = "ALTER TABLE prices DROP CONSTRAINT prices_amount_key; DROP EVENT TRIGGER watcher;
         GRANT CONNECT ON DATABASE shop TO PUBLIC";
    pair.backup.tamper(drift);
    pair.a
        .run("switchover --yes")
        .exits(5)
        .says("twinlog audit --repair");
    pair.a.run("audit --all --repair").exits(0);

    pair.b.stop();
    pair.a.stop();
    pair.configure("");
    pair.start();
    pair.backup.tamper(drift);
    pair.switch_over();
    assert!(pair.primary.dump() == schema);
    assert_eq!(pair.primary.sql(PROPERTIES), properties);
    pair.assert_equal();
}
