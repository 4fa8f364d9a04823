//! Each instant of an eventful history comes back exactly.

use std::io::Write;
use std::process::Stdio;

use fastrand::Rng;
use rig::migrator::{self, FRESH_START};
use rig::mix::{CONTENT, Mix, RENAMES};
use rig::postgres::Databases;
use rig::process::{Outcome, Running, sh};
use rig::tree::Tree;

use super::{Copy, Note, assert_nothing_of_twinlog, now, pair};

const ITEMS: &str = "CREATE ROLE clerk; CREATE TABLE items (id serial PRIMARY KEY, note text);
    INSERT INTO items (note) SELECT md5(n::text) FROM generate_series(1, 500) AS n;
    CREATE TABLE log (at timestamptz DEFAULT clock_timestamp(), text text)";

fn work(pair: &Databases, rng: &mut Rng) {
    let mix = Mix::start(&pair.a.tree, &[RENAMES, CONTENT], rng);
    mix.advance(40);
    drop(mix);
    let mut psql = pair.primary.program("psql");
    let mut psql = Running::start(
        psql.arg("-Xq")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null()),
    );
    psql.0
        .stdin
        .take()
        .unwrap()
        .write_all(migrator::script(rng, 12).as_bytes())
        .unwrap();
    psql.finish();
    let id = rng.u32(..500);
    pair.primary.sql(&format!(
        "INSERT INTO items (note) VALUES ('new'); UPDATE items SET note = random() WHERE id % 50 = {id} % 50;
         DELETE FROM items WHERE id = {id}; INSERT INTO log (text) VALUES ('{id}')"
    ));
}

const EVENTS: [fn(&mut Databases); 10] = [
    |pair| {
        pair.b.kill();
        pair.b.start();
    },
    |pair| {
        pair.a.kill();
        pair.a.start();
    },
    |pair| {
        drop(
            pair.primary
                .sql("ALTER TABLE items ADD luck float DEFAULT random()"),
        )
    },
    |pair| drop(pair.a.run("resync table:public.items").exits(0)),
    |pair| drop(pair.switch_over()),
    |pair| drop(pair.a.run("resync file:.").exits(0)),
    |pair| {
        pair.a.kill();
        pair.a.start();
        pair.primary
            .sql("ALTER TABLE items ALTER luck TYPE text USING random()");
    },
    |pair| drop(pair.switch_over()),
    |pair| {
        pair.a.stop();
        pair.a.sh("date +%N >unseen");
        pair.a.start();
    },
    |pair| pair.restart(),
];

#[test]
fn each_instant_of_a_random_mix_is_cloned_exactly_across_kills_resyncs_and_switchovers() {
    let mut rng = rig::seeded();
    let mut pair = pair("", &format!("{ITEMS}; {FRESH_START}"));
    let count = rig::sized(20, 50);
    let mut notes = Vec::new();
    for number in 0..count {
        work(&pair, &mut rng);
        if number % (count / EVENTS.len()) == 1 {
            pair.a.wait();
            EVENTS[number / (count / EVENTS.len())](&mut pair);
        }
        pair.a.wait();
        let note = Note::take(&pair);
        let when = match number % 3 {
            0 => now(),
            1 => pair
                .b
                .run(&format!("mark step-{number} --json"))
                .exits(0)
                .json()["name"]
                .as_str()
                .unwrap()
                .into(),
            _ => pair.a.status()["groups"][0]["last_entry"].to_string(),
        };
        notes.push((when, note));
    }
    let copy = Copy::on_backup(&pair);
    for (number, (when, note)) in notes.iter().enumerate() {
        println!("instant {number}: {when}");
        copy.assert_gives(&format!("--at {when}"), note);
    }
    copy.make("").exits(0);
    notes.last().unwrap().1.assert_is(&copy, "the present");
    assert_nothing_of_twinlog(&pair.backup, copy.database);
    pair.b
        .run("journal verify")
        .exits(0)
        .says("and a history of");
    pair.assert_equal();
}

#[test]
fn a_pattern_brings_just_its_objects_under_the_names_of_the_instant() {
    let schema = "CREATE TABLE customers (id serial PRIMARY KEY); INSERT INTO customers DEFAULT VALUES;
        CREATE TABLE orders (id serial PRIMARY KEY, customer int REFERENCES customers); INSERT INTO orders (customer) VALUES (1);
        CREATE VIEW all_orders AS TABLE orders;
        CREATE TABLE parts (id int) PARTITION BY LIST (id); CREATE TABLE part_1 PARTITION OF parts FOR VALUES IN (1); INSERT INTO parts VALUES (1)";
    let pair = pair("", schema);
    pair.a.sh("mkdir -p up/loads other; echo 1 >up/loads/one; echo 2 >other/two; ln other/two up/loads/two; echo 3 >three; echo 4 >up/four");
    pair.a.sh("mv three up/loads/; echo more >>up/loads/three");
    pair.primary
        .sql("INSERT INTO orders (customer) VALUES (1); UPDATE customers SET id = id");
    let loads = Tree::read(&pair.a.tree.join("up/loads")).without_holes();
    pair.a.run("mark before").exits(0);
    pair.primary.sql("ALTER TABLE orders RENAME TO sales");
    pair.a.run("mark renamed").exits(0);
    pair.a.sh("rm -r up");
    pair.primary.sql("DROP TABLE sales CASCADE");

    let copy = Copy::on_backup(&pair);
    let relations = "SELECT string_agg(relname, ' ' ORDER BY relname) FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'p', 'v')";
    let made = copy
        .make("--at before file:up/loads table:public.orders")
        .exits(0)
        .json();
    assert_eq!(made["objects"], 5);
    assert_eq!(
        sh(&copy.path, "find . -mindepth 1 | sort | xargs"),
        "./up ./up/loads ./up/loads/one ./up/loads/three ./up/loads/two\n"
    );
    loads.assert_same(&Tree::read(&copy.path.join("up/loads")).without_holes());
    assert_eq!(copy.sql(relations), "orders");
    assert_eq!(
        copy.sql("INSERT INTO orders DEFAULT VALUES; SELECT count(*), max(id) FROM orders"),
        "3|3"
    );
    copy.clear();

    copy.make("--at renamed table:public.sales table:public.parts")
        .exits(0);
    assert_eq!(copy.sql(relations), "part_1 parts sales");
    assert_eq!(copy.sql("SELECT count(*) FROM sales, parts"), "2");
    copy.clear();
    copy.make("table:public.customers file:other").exits(0);
    assert_eq!(copy.sql(relations), "customers");
    assert_eq!(sh(&copy.path, "cat other/two"), "2\n");
    copy.clear();
    copy.make("table:public.sales")
        .exits(2)
        .says("no object matches");
    super::assert_no_clone_is_left(&pair.b, &pair.backup);
}

#[test]
fn a_time_needs_no_wait_and_holds_while_capture_lags() {
    let pair = pair("", "CREATE TABLE orders (name text PRIMARY KEY)");
    let sender = pair
        .primary
        .sql("SELECT active_pid FROM pg_replication_slots");
    sh(pair.sandbox.top(), &format!("kill -STOP {sender}"));
    let mut notes = Vec::new();
    for name in ["one", "two", "three"] {
        pair.a.sh(&format!("echo 1 >{name}"));
        pair.primary
            .sql(&format!("INSERT INTO orders VALUES ('{name}')"));
        notes.push((Note::take(&pair), now()));
    }
    sh(pair.sandbox.top(), &format!("kill -CONT {sender}"));
    let copy = Copy::on_backup(&pair);
    for (note, time) in &notes {
        copy.assert_gives(&format!("--at {time}"), note);
    }
    // An idle pair has no entry after the instant.
    std::thread::sleep(std::time::Duration::from_millis(1100));
    copy.assert_gives("--at 1s", &notes[2].0);
}

#[test]
fn the_history_outlasts_a_failover_on_both_nodes_and_needs_no_daemon() {
    let mut pair = pair("", "CREATE TABLE orders (id serial PRIMARY KEY)");
    let mut notes = Vec::new();
    let mut step = |pair: &Databases| {
        pair.a.sh("date +%N >>file");
        pair.primary.sql("INSERT INTO orders DEFAULT VALUES");
        pair.a.wait();
        notes.push((Note::take(pair), now()));
    };
    step(&pair);
    pair.switch_over();
    step(&pair);
    // beta, with a history, is deposed with a change that alpha never gets.
    pair.sandbox.set_link(false);
    pair.a.sh("echo lost >>file");
    pair.b.until_problem("peer-lost", "");
    let unheard = now();
    pair.b.run("failover --force --yes").exits(0);
    pair.sandbox.set_link(true);
    pair.trade_places();
    pair.b.until_role("diverged");
    pair.b.run("rejoin --yes").exits(0);
    step(&pair);
    pair.a.stop();
    pair.b.stop();

    let copy = Copy::on_backup(&pair);
    for (note, time) in &notes {
        copy.assert_gives(&format!("--at {time}"), note);
    }
    let on_primary = Copy::on(&pair.a, &pair.primary);
    on_primary.assert_refused(&format!("--at {unheard}"), "was not heard from");
    copy.assert_gives("", &notes[2].0);
    on_primary.assert_gives(&format!("--at {}", notes[1].1), &notes[1].0);
    Outcome::of(&mut on_primary.command(""))
        .exits(2)
        .says("run this on a backup");
}

#[test]
fn the_commits_of_a_downtime_are_in_its_instants() {
    let mut pair = pair("", "CREATE TABLE orders (id serial PRIMARY KEY)");
    pair.a.stop();
    pair.primary.sql("INSERT INTO orders DEFAULT VALUES");
    let time = now();
    pair.primary.sql("INSERT INTO orders DEFAULT VALUES");
    pair.a.start();
    pair.a.wait();
    pair.b
        .run(&format!(
            "clone --at {time} --postgres {}",
            pair.backup.url_of("copy")
        ))
        .exits(0);
    assert_eq!(
        pair.backup.sql_in("copy", "SELECT count(*) FROM orders"),
        "1"
    );
}
