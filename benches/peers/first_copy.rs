//! The first copy of a large table, and of many small ones.

use rig::postgres::Databases;
use rig::process::Outcome;

use crate::size::{peak_mebibytes, tenfold};
use crate::table::{Target, apart, compare, medians, time};

fn copy(pair: &mut Databases) {
    pair.a.start();
    pair.b.start();
    pair.a.run("wait --timeout 30m").exits(0);
}

pub(crate) fn against_a_dump() {
    let [ours, theirs] = apart(|| {
        let mut pair = Databases::configured("", "");
        Outcome::of(pair.primary.program("pgbench").args(["-iq", "-s100"])).exits(0);
        let start_afresh = |pair: &Databases| {
            pair.backup.admin("DROP DATABASE IF EXISTS shop");
            for server in [&pair.primary, &pair.backup] {
                server.admin("CHECKPOINT");
            }
            rustix::fs::sync();
        };
        medians(|| {
            start_afresh(&pair);
            let ours = time(|| copy(&mut pair));
            assert_eq!(
                pair.same_answer("SELECT count(*) FROM pgbench_accounts"),
                "10000000"
            );
            pair.b.stop();
            pair.a.stop();
            std::fs::remove_dir_all(&pair.b.state).unwrap();

            start_afresh(&pair);
            pair.backup.admin("CREATE DATABASE shop");
            let dump = tempfile::tempdir().unwrap();
            rig::process::sh(dump.path(), "chown postgres .");
            let theirs = time(|| {
                let mut dumping = pair.primary.program("pg_dump");
                Outcome::of(
                    dumping
                        .args(["-Fd", "-j2", "--no-publications", "-f"])
                        .arg(dump.path()),
                )
                .exits(0);
                let mut restoring = pair.backup.program("pg_restore");
                Outcome::of(restoring.args(["-j2", "-dshop"]).arg(dump.path())).exits(0);
            });
            [ours, theirs]
        })
    });
    compare(
        "First copy of pgbench's scale 100",
        ours,
        "`pg_dump -Fd -j2` and `pg_restore -j2`",
        theirs,
        Target::Speed(1.0),
    );
}

pub(crate) fn ten_thousand_tables() {
    tenfold(
        ["First copy of 10,000 tables, on default servers"],
        |factor| {
            let table = |number| {
                format!(
                    "CREATE TABLE t{number} (id serial PRIMARY KEY, v text UNIQUE); INSERT INTO t{number} (v) SELECT generate_series(1, 10);\n"
                )
            };
            let count = 1000 * factor;
            let schema: String = (0..count).map(table).collect();
            let mut pair =
                Databases::configured("", &format!("SET synchronous_commit = off; {schema}"));
            let took = time(|| copy(&mut pair));
            let last = format!(
                "SELECT count(*), max(last_value) FROM t{0}, t{0}_id_seq",
                count - 1
            );
            assert_eq!(pair.same_answer(&last), "10|10");
            ([took], peak_mebibytes(&mut pair))
        },
    );
}
