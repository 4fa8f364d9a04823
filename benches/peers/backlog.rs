//! A backup that was down catches up on pgbench's transactions.

use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::Signal;
use rig::postgres::{Databases, Server};
use rig::process::{binary, released_binary};

use crate::replicas::{self, digests};
use crate::table::{Target, apart, compare, medians, time};

pub(crate) const TRANSACTIONS: u32 = 60_000;
pub(crate) const SCALE: u32 = 10;

#[derive(Clone, Copy, Default)]
pub(crate) struct Outage {
    pub(crate) transactions: u32,
    pub(crate) pgbench_options: &'static [&'static str],
    pub(crate) stops_capture: bool,
}

const PLAIN: Outage = Outage {
    transactions: TRANSACTIONS,
    pgbench_options: &[],
    stops_capture: false,
};

/// The time from the start of the backup's server until `wait` returns, and the mark that ends the backlog.
pub(crate) fn catch_up(pair: &mut Databases, outage: Outage) -> (Duration, u32) {
    pair.b.stop();
    pair.backup.stop(Signal::SIGINT);
    if outage.stops_capture {
        pair.a.stop();
    }
    let mark = replicas::run_pgbench(&pair.primary, outage.transactions, outage.pgbench_options);
    if !outage.stops_capture {
        pair.until_captured();
    }
    let took = time(|| {
        if outage.stops_capture {
            pair.a.launch("run");
        }
        pair.backup.start();
        pair.b.launch("run");
        pair.b.wait();
    });
    pair.b.assert_never_mended("tables");
    (took, mark)
}

fn round(pair: &mut Databases, peers: &mut [Server; 2], outage: Outage) -> [Duration; 3] {
    let (ours, mark) = catch_up(pair, outage);
    let expected = digests(&pair.primary);
    assert_eq!(digests(&pair.backup), expected);
    let [logical, physical] = peers.each_mut().map(|peer| {
        let took = replicas::catch_up(peer, mark);
        assert_eq!(digests(peer), expected);
        peer.stop(Signal::SIGINT);
        took
    });
    [ours, logical, physical]
}

pub(crate) fn against_peers() {
    let mut pair = Databases::configured("", "");
    replicas::admit_peers(&mut pair.primary);
    replicas::fill(&pair.primary, SCALE);
    let mut peers = [replicas::subscriber(&pair), replicas::standby(&pair)];
    pair.start();
    peers.iter_mut().for_each(|peer| peer.stop(Signal::SIGINT));
    for (work, settings, outage, least) in [
        (
            "A backup catches up on 60,000 pgbench transactions",
            "",
            PLAIN,
            3.0,
        ),
        (
            "The same with `pgbench -N`",
            "",
            Outage {
                pgbench_options: &["-N"],
                ..PLAIN
            },
            2.0,
        ),
        (
            "The first, with capture also stopped",
            "",
            Outage {
                stops_capture: true,
                ..PLAIN
            },
            1.3,
        ),
        (
            "The first, in delayed mode",
            "commit_mode = 'delayed'",
            PLAIN,
            2.0,
        ),
    ] {
        pair.configure(settings);
        pair.restart();
        let [ours, logical, physical] = medians(|| round(&mut pair, &mut peers, outage));
        compare(
            work,
            ours,
            "Logical replication",
            logical,
            Target::Speed(least),
        );
        if settings.is_empty() && !outage.stops_capture {
            compare(
                "The same",
                ours,
                "A physical standby",
                physical,
                Target::None,
            );
        }
    }
}

pub(crate) fn against_last_release() {
    let with_capture_stopped = Outage {
        stops_capture: true,
        ..PLAIN
    };
    let measure = |binary: PathBuf| {
        apart(|| {
            let mut pair = Databases::configured("", "");
            pair.a.binary.clone_from(&binary);
            pair.b.binary = binary;
            replicas::fill(&pair.primary, SCALE);
            pair.start();
            let times = [PLAIN, with_capture_stopped].map(|outage| catch_up(&mut pair, outage).0);
            assert_eq!(digests(&pair.backup), digests(&pair.primary));
            times
        })
    };
    let [ours, ours_stopped, theirs, theirs_stopped] = medians(|| {
        let [ours, ours_stopped] = measure(binary());
        let [theirs, theirs_stopped] = measure(released_binary());
        [ours, ours_stopped, theirs, theirs_stopped]
    });
    for (work, ours, theirs) in [
        ("Catching up on 60,000 pgbench transactions", ours, theirs),
        (
            "The same, with capture also stopped",
            ours_stopped,
            theirs_stopped,
        ),
    ] {
        compare(work, ours, "The last release", theirs, Target::Speed(0.91));
    }
}

pub(crate) fn by_settings() {
    let mut pair = Databases::configured("", "");
    replicas::fill(&pair.primary, SCALE);
    pair.start();
    let settings = ["workers = 1", "workers = 2", "workers = 4"];
    let times = medians(|| {
        settings.map(|setting| {
            pair.configure(setting);
            pair.restart();
            catch_up(&mut pair, PLAIN).0
        })
    });
    assert_eq!(digests(&pair.backup), digests(&pair.primary));
    for (setting, time) in settings.into_iter().zip(times).skip(1) {
        compare(
            &format!("Catching up with `{setting}`"),
            time,
            "`workers = 1`",
            times[0],
            Target::None,
        );
    }
}
