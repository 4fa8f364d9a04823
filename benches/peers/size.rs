//! Time and memory as the work grows tenfold, and what an idle pair costs.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use rig::ledger;
use rig::pair::Pair;
use rig::postgres::{Databases, MODES};
use rig::process::sh;
use rig::systemd::Systemd;
use rig::tree::write_small_files;
use rustix::fs::{Advice, fadvise};

use crate::backlog::{self, Outage, SCALE, TRANSACTIONS};
use crate::files::{FILES, pack, unpack};
use crate::replicas::{self, digests};
use crate::table::{Target, apart, bound, compare, shown, state, time};

pub(crate) const MOST_MEBIBYTES: f64 = 256.0;
const MILLION: usize = 1_000_000;
const IDLE: Duration = Duration::from_secs(20);
/// For what follows a first copy to end.
const SETTLING: Duration = Duration::from_secs(12);

pub(crate) fn peak_mebibytes(pair: &mut Pair) -> f64 {
    (pair.a.peak_bytes().max(pair.b.peak_bytes()) >> 20) as f64
}

/// `work` is given a factor, and returns its times and the larger daemon's memory.
pub(crate) fn tenfold<const N: usize>(
    names: [&str; N],
    work: impl Fn(usize) -> ([Duration; N], f64) + Sync,
) {
    let [(small, _), (large, mebibytes)] = [1, 10].map(|factor| apart(|| work(factor)));
    for ((name, small), large) in names.into_iter().zip(small).zip(large) {
        compare(
            name,
            large,
            "Ten times a tenth of it",
            small * 10,
            Target::Speed(1.0),
        );
    }
    bound(
        "The larger daemon's memory in that",
        mebibytes,
        "MiB",
        MOST_MEBIBYTES,
    );
}

fn evict(directory: &Path) {
    rustix::fs::sync();
    let mut unlisted = vec![directory.to_owned()];
    while let Some(directory) = unlisted.pop() {
        for path in fs::read_dir(directory)
            .unwrap()
            .map(|entry| entry.unwrap().path())
        {
            if path.is_dir() {
                unlisted.push(path);
            } else {
                fadvise(File::open(path).unwrap(), 0, None, Advice::DontNeed).unwrap();
            }
        }
    }
}

pub(crate) fn files() {
    tenfold(
        [
            "Untar of 200,000 files until the backup is equal",
            "A full audit of those, from the disk",
        ],
        |factor| {
            let mut pair = Pair::running();
            pack(&pair, FILES * factor);
            let untar = time(|| {
                unpack(&pair, &pair.a.tree);
                pair.a.wait();
            });
            // Only the smaller tree might still be in the cache, so neither is.
            pair.a.beneath(evict);
            evict(&pair.b.tree);
            let audit = time(|| assert!(pair.b.audit("--all", 0).is_empty()));
            sh(&pair.b.tree, "tar df ../../all.tar");
            ([untar, audit], peak_mebibytes(&mut pair))
        },
    );
    apart(pause);
}

fn pause() {
    let pair = Pair::configured("");
    write_small_files(&pair.a.tree, FILES * 10);
    let systemd = Systemd::boot(&pair.sandbox);
    systemd.start("twinlog", &pair.a);
    pair.a.run("objects file:d0/f0").exits(0);
    let paused = time(|| {
        systemd.signal("twinlog", "KILL");
        fs::write(pair.a.tree.join("new"), "").unwrap();
    });
    state(
        "The application's pause when the daemon is killed, with 200,000 files",
        shown(paused),
    );
}

pub(crate) fn transactions() {
    tenfold(["Catching up on 600,000 transactions"], |factor| {
        let mut pair = Databases::configured("", "");
        replicas::fill(&pair.primary, SCALE);
        pair.start();
        let (took, _) = backlog::catch_up(
            &mut pair,
            Outage {
                transactions: TRANSACTIONS * factor as u32,
                ..Outage::default()
            },
        );
        assert_eq!(digests(&pair.backup), digests(&pair.primary));
        ([took], peak_mebibytes(&mut pair))
    });
    for (name, mode) in ["immediate", "delayed"].into_iter().zip(MODES) {
        let mebibytes = apart(|| {
            let mut pair =
                Databases::running(mode, "CREATE TABLE items (id int PRIMARY KEY, note text)");
            pair.primary.sql(
                "INSERT INTO items SELECT n, md5(n::text) FROM generate_series(1, 5000000) AS n",
            );
            pair.a.wait();
            assert_eq!(pair.backup.digest("items"), pair.primary.digest("items"));
            peak_mebibytes(&mut pair)
        });
        bound(
            &format!("Its memory for one transaction of 5 million rows, {name}"),
            mebibytes,
            "MiB",
            MOST_MEBIBYTES,
        );
    }
}

pub(crate) fn tables() {
    tenfold(
        [
            "100 transactions on each of 1,000 tables, until the backup is equal",
            "A full audit of those",
        ],
        |factor| {
            let each = |statement: &str| {
                String::from_iter(
                    (0..100 * factor)
                        .map(|number| statement.replace('#', &number.to_string()) + ";\n"),
                )
            };
            let schema = each(
                "CREATE TABLE t# (id serial PRIMARY KEY, note text); INSERT INTO t# (note) SELECT generate_series(1, 100)",
            );
            let mut pair = Databases::running("", &schema);
            let load = format!(
                "SET synchronous_commit = off; {}",
                each("INSERT INTO t# (note) VALUES ('more')").repeat(100)
            );
            let apply = time(|| {
                pair.primary.script(&load);
                pair.a.wait();
            });
            let audit = time(|| assert!(pair.b.audit("--all", 0).is_empty()));
            pair.assert_equal_by_journal();
            ([apply, audit], peak_mebibytes(&mut pair))
        },
    );
}

pub(crate) fn million_files() {
    let mut pair = Pair::running();
    let empty = [pair.a.peak_bytes(), pair.b.peak_bytes()];
    pair.a.stop();
    for number in 0..MILLION {
        let directory = pair.a.tree.join(format!("d{}", number / 1000));
        if number % 1000 == 0 {
            fs::create_dir(&directory).unwrap();
        }
        fs::write(directory.join(format!("image-{number}.png")), "").unwrap();
    }
    pair.a.start();
    pair.a.run("wait --timeout 30m").exits(0);
    assert_eq!(
        pair.b.sh("find . -type f | wc -l").trim(),
        MILLION.to_string()
    );
    std::thread::sleep(SETTLING);
    for (node, empty) in [&mut pair.a, &mut pair.b].into_iter().zip(empty) {
        let role = if node.name == "alpha" {
            "primary"
        } else {
            "backup"
        };
        let each = |bytes: u64| (bytes - empty) as f64 / MILLION as f64;
        bound(
            &format!("Memory for each of 1 million files, on the {role}"),
            each(node.resident_bytes()),
            "bytes",
            300.0,
        );
        state(
            "The same, at the peak of the first copy",
            format!("{:.0} bytes", each(node.peak_bytes())),
        );
    }
}

pub(crate) fn idle() {
    let mut pair = ledger::pair("");
    std::thread::sleep(SETTLING);
    let mut used = || pair.pair.a.processor_time() + pair.pair.b.processor_time();
    let before = used();
    std::thread::sleep(IDLE);
    bound(
        "Both daemons of an idle pair, with files and tables",
        (used() - before).div_duration_f64(IDLE) * 100.0,
        "% of a core",
        0.5,
    );
}
