//! How long after its commit a row shows on a backup.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::postgres::{Databases, MODES, Server};
use rig::process::Outcome;

use crate::replicas;
use crate::table::{Target, apart, compare, medians, percentile, time, watch};

const ROWS: u64 = 1_000_000;
const TICKS: usize = 2500;

pub(crate) fn large_commit() {
    let [immediate, delayed] = medians(|| MODES.map(|mode| apart(|| one_large_commit(mode))));
    compare(
        "Commit to visible, 1 million rows that were streamed",
        immediate,
        "Delayed mode",
        delayed,
        Target::Speed(10.0),
    );
}

fn one_large_commit(mode: &str) -> Duration {
    let pair = Databases::running(mode, "CREATE TABLE items (id int PRIMARY KEY, note text)");
    let mut writer = pair.primary.session();
    let mut reader = pair.backup.session();
    writer.run(&format!(
        "BEGIN; INSERT INTO items SELECT n, md5(n::text) FROM generate_series(1, {ROWS}) AS n"
    ));
    pair.until_shipped();
    pair.until_cycle(|cycle| {
        let counted = if mode == MODES[0] {
            "applied_entries"
        } else {
            "entries"
        };
        cycle[counted].as_u64() > Some(ROWS - 1000)
    });
    let took = time(|| {
        writer.run("COMMIT");
        watch(|| {
            reader.run(&format!(
                "SELECT count(*) FROM items, pg_sleep(0.001) WHERE id = {ROWS}"
            )) == "1"
        });
    });
    assert_eq!(pair.backup.digest("items"), pair.primary.digest("items"));
    took
}

pub(crate) fn steady_commits() {
    let mut pair = Databases::configured(
        "",
        "CREATE TABLE ticks (id bigserial PRIMARY KEY, at timestamptz DEFAULT clock_timestamp())",
    );
    replicas::admit_peers(&mut pair.primary);
    let mut subscriber = replicas::subscriber(&pair);
    subscriber.stop(Signal::SIGINT);
    fs::write(
        pair.primary.home.join("tick.sql"),
        "INSERT INTO ticks DEFAULT VALUES",
    )
    .unwrap();
    let [ours, ours_late, theirs, theirs_late] = medians(|| {
        pair.start();
        let [ours, ours_late] = delays(&pair.primary, &pair.backup);
        pair.a.stop();
        pair.b.stop();
        subscriber.start();
        let [theirs, theirs_late] = delays(&pair.primary, &subscriber);
        subscriber.stop(Signal::SIGINT);
        [ours, ours_late, theirs, theirs_late]
    });
    let within = Target::AtMostLater(Duration::from_millis(10));
    compare(
        "Commit to visible at 500 a second, median",
        ours,
        "Logical replication",
        theirs,
        within,
    );
    compare(
        "The same, 99th percentile",
        ours_late,
        "Logical replication",
        theirs_late,
        Target::None,
    );
}

/// The median and the 99th percentile. The backup's server itself looks for new rows, each millisecond.
fn delays(primary: &Server, backup: &Server) -> [Duration; 2] {
    let last = primary.sql("SELECT coalesce(max(id), 0) FROM ticks");
    backup.until_sql("SELECT coalesce(max(id), 0) FROM ticks", &last);
    let mut observer = backup.session();
    let script = include_str!("delays.sql")
        .replace(":last", &last)
        .replace(":count", &TICKS.to_string());
    let seconds = std::thread::scope(|scope| {
        let observed = scope.spawn(|| observer.run(&script));
        Outcome::of(
            primary
                .program("pgbench")
                .args(["-n", "-ftick.sql", "-R500", "-Mprepared"])
                .arg(format!("-t{TICKS}")),
        )
        .exits(0);
        observed.join().unwrap()
    });
    assert_eq!(backup.digest("ticks"), primary.digest("ticks"));
    let delays = Vec::from_iter(
        seconds
            .split(',')
            .map(|seconds| Duration::from_secs_f64(seconds.parse().unwrap())),
    );
    [50, 99].map(|percent| percentile(delays.clone(), percent))
}
