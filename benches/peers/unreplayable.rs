//! How long other tables' rows wait, under pgbench, while a backup deals with a statement that it cannot replay.

use std::process::Stdio;
use std::time::{Duration, Instant};

use rig::postgres::Databases;

use crate::table::{Target, apart, compare, medians, watch};

const SCHEMA: &str = "CREATE TABLE marks (n int PRIMARY KEY);
    CREATE TABLE items AS SELECT generate_series(1, 1000000) AS id, 0 AS same;
    CREATE TABLE model (id int PRIMARY KEY); CREATE ROLE app";
const WITHIN: Target = Target::AtMostLater(Duration::from_millis(100));

/// A statement, and one like it that is replayed. In each, `#` stands for a number that is new.
struct Case {
    name: &'static str,
    /// Run before each of the two, statement by statement. They may fail.
    before: &'static [&'static str],
    skipped: &'static str,
    replayed: &'static str,
}

const CASES: [Case; 7] = [
    Case {
        name: "`DROP INDEX` after a failed concurrent build",
        before: &[
            "CREATE UNIQUE INDEX CONCURRENTLY failed_# ON items (same)",
            "CREATE INDEX built_# ON model (id)",
        ],
        skipped: "DROP INDEX failed_#",
        replayed: "DROP INDEX built_#",
    },
    Case {
        name: "A table that is `LIKE` a temporary one",
        before: &[],
        skipped: "CREATE TEMP TABLE model (id int); CREATE TABLE alike_# (LIKE model)",
        replayed: "CREATE TABLE alike_# (LIKE model)",
    },
    Case {
        name: "A function with `SET role`",
        before: &[],
        skipped: "CREATE FUNCTION as_app_#() RETURNS int SET role = app RETURN 1",
        replayed: "CREATE FUNCTION as_app_#() RETURNS int RETURN 1",
    },
    Case {
        name: "A function on a temporary type",
        before: &[],
        skipped: "CREATE TEMP TABLE model (id int); CREATE FUNCTION of_#(model) RETURNS int RETURN 1",
        replayed: "CREATE FUNCTION of_#(model) RETURNS int RETURN 1",
    },
    Case {
        name: "A partition from `now()`",
        before: &["CREATE TABLE log_# (at timestamptz) PARTITION BY RANGE (at)"],
        skipped: "CREATE TABLE part_# PARTITION OF log_# FOR VALUES FROM (now()) TO (MAXVALUE)",
        replayed: "CREATE TABLE part_# PARTITION OF log_# FOR VALUES FROM ('2001-01-01') TO (MAXVALUE)",
    },
    Case {
        name: "`EXPLAIN ANALYZE CREATE TABLE … AS`",
        before: &[],
        skipped: "EXPLAIN ANALYZE CREATE TABLE made_# AS SELECT * FROM items LIMIT 100000",
        replayed: "CREATE TABLE made_# AS SELECT * FROM items LIMIT 100000",
    },
    Case {
        name: "A column for 1 million rows, added by a function in SQL",
        before: &[],
        skipped: "CREATE FUNCTION pg_temp.once() RETURNS void LANGUAGE sql AS 'ALTER TABLE items ADD more_# int';
                  SELECT pg_temp.once()",
        replayed: "ALTER TABLE items ADD more_# int",
    },
];

/// The longest that a row of another table takes to show, from a statement on until the backup has dealt with it.
fn longest_delay(pair: &Databases, before: &[&str], statement: &str) -> Duration {
    let mut writer = pair.primary.session();
    let mut reader = pair.backup.session();
    let mut add_mark =
        || writer.run("INSERT INTO marks SELECT coalesce(max(n), 0) + 1 FROM marks RETURNING n");
    let number = add_mark();
    for step in before {
        pair.primary.try_sql(&step.replace('#', &number));
    }
    pair.a.wait();
    rustix::fs::sync();
    pair.primary.sql(&statement.replace('#', &number));
    let mut waiting = pair.a.command("wait");
    let mut waiting = waiting.stdout(Stdio::null()).spawn().unwrap();
    let mut longest = Duration::ZERO;
    loop {
        let is_there = format!("SELECT n FROM marks WHERE n = {}", add_mark());
        let began = Instant::now();
        watch(|| !reader.run(&is_there).is_empty());
        longest = longest.max(began.elapsed());
        if let Some(status) = waiting.try_wait().unwrap() {
            assert!(status.success());
            return longest;
        }
    }
}

fn under_pgbench<T: Send>(more_config: &str, work: impl FnOnce(&Databases) -> T + Send) -> T {
    apart(|| {
        let mut pair = Databases::configured("", SCHEMA);
        pair.add_to_config(more_config);
        pair.primary.fill_small_pgbench();
        pair.start();
        let _load = pair.primary.pgbench();
        work(&pair)
    })
}

pub(crate) fn delays_of_other_tables() {
    let row = |name: &str, ours, against, theirs| {
        let work = format!("Longest delay of other tables: {name}");
        compare(&work, ours, against, theirs, WITHIN);
    };
    let alter = |pair: &Databases| {
        medians(|| [longest_delay(pair, &[], "ALTER TABLE items ADD more_# int")])
    };
    let [alone] = under_pgbench("", |pair| {
        for case in CASES {
            let [skipped, replayed] = medians(|| {
                [case.skipped, case.replayed].map(|it| longest_delay(pair, case.before, it))
            });
            row(case.name, skipped, "Its like, replayed", replayed);
        }
        alter(pair)
    });
    let second = "[groups.second]\nSTORES\nstart_journaling = ['table:public.items']";
    let [shared] = under_pgbench(second, alter);
    row("DDL in another group", shared, "In the same group", alone);
}
