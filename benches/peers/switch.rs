//! How long the application cannot write while production moves.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::ledger::{self, SCHEMA, Shop};
use rig::postgres::{Databases, Server, Session};
use rig::process::{Outcome, Running};

use crate::replicas;
use crate::table::{Target, apart, bound, compare, medians, time};

/// The longest time between two acknowledged rows, under pgbench at 300 transactions a second.
fn gap_under_load(old: &Server, new: &Server, switch: impl FnOnce()) -> Duration {
    let no_files = Path::new("/nonexistent");
    let _load = old.pgbench();
    let shop = Shop::open_on(&[(no_files, old), (no_files, new)]);
    shop.until_more(1000);
    switch();
    shop.until_more(100);
    let ledger = shop.close();
    let kept = new.sql("SELECT name FROM orders");
    assert!(
        ledger
            .rows
            .keys()
            .all(|name| kept.lines().any(|line| line == name))
    );
    ledger.gaps().into_iter().max().unwrap()
}

fn prepared() -> Databases {
    let mut pair = Databases::configured("", SCHEMA);
    replicas::admit_peers(&mut pair.primary);
    replicas::fill(&pair.primary, 2);
    pair.primary.sql("CHECKPOINT");
    pair
}

fn switch_over() -> Duration {
    let mut pair = prepared();
    pair.start();
    gap_under_load(&pair.primary, &pair.backup, || {
        drop(pair.a.run("switchover --yes").exits(0))
    })
}

fn promote_standby() -> Duration {
    let mut pair = prepared();
    let standby = replicas::standby(&pair);
    let mut postmaster = pair.primary.take_process();
    gap_under_load(&pair.primary, &standby, || {
        postmaster.signal(Signal::SIGINT);
        postmaster.0.wait().unwrap();
        Outcome::of(standby.program("pg_ctl").args(["promote", "-W", "-Ddata"])).exits(0);
    })
}

pub(crate) fn gap() {
    let [ours, theirs] = medians(|| [apart(switch_over), apart(promote_standby)]);
    compare(
        "The gap in writes during a switchover under load",
        ours,
        "A fast stop, and promoting a standby",
        theirs,
        Target::Speed(1.0),
    );
}

/// From the command until a file and a row have been written. `occupy` opens sessions on the backup.
fn fail_over<T>(occupy: impl FnOnce(&Databases) -> T) -> Duration {
    let mut pair = ledger::pair("");
    pair.primary.sql(
        "INSERT INTO orders (name) SELECT repeat('-', 200) || n FROM generate_series(1, 5000) AS n",
    );
    pair.a.wait();
    let _sessions = occupy(&pair);
    pair.b.until_safe();
    pair.a.kill();
    pair.primary.stop(Signal::SIGQUIT);
    time(|| {
        pair.b.run("failover --force --yes").exits(0);
        pair.b.sh("echo 1 >first");
        pair.backup
            .sql("INSERT INTO orders (name) VALUES ('first')");
    })
}

/// Fifty transactions and a stalled dump hold locks, which apply is waiting for.
fn readers(pair: &Databases) -> (Vec<Session>, Running) {
    let open = |_| {
        let mut session = pair.backup.session();
        session.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM orders; SELECT last_value FROM orders_id_seq");
        session
    };
    let sessions = (0..50).map(open).collect();
    let mut dump = pair.backup.program("pg_dump");
    let dump = Running::start(dump.stdout(Stdio::piped()).stderr(Stdio::null()));
    pair.backup.until_sql("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pg_dump' AND query LIKE 'COPY%'", "1");
    pair.primary.sql("TRUNCATE orders CASCADE");
    (sessions, dump)
}

pub(crate) fn failover() {
    let times = medians(|| [apart(|| fail_over(|_| ())), apart(|| fail_over(readers))]);
    let names = [
        "A failover with no backlog, until the first file and row are written",
        "The same, with 50 transactions and a `pg_dump` in its way",
    ];
    for (name, took) in names.into_iter().zip(times) {
        bound(name, took.as_secs_f64(), "s", 2.0);
    }
}
