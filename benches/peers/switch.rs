//! How long the application cannot write while production moves.

use std::path::Path;
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::ledger::{SCHEMA, Shop};
use rig::postgres::{Databases, Server};
use rig::process::Outcome;

use crate::replicas;
use crate::table::{Target, apart, compare, medians};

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
