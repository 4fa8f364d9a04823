//! What happens to the nodes while the application writes: a storm, or one thing that is known to be hard.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use twinlog_replicator::Phase;

use super::application::Client;
use super::cluster::{Cluster, Part};
use super::faults::Fault;
use super::kernel::{self, Disk};
use super::ledger::Promise;
use super::network::Link;
use super::operator::Order;
use super::setup::Setup;
use super::story::{BUSY_TIME, keep_at};
use super::tally::{self, Event};
use super::world;
use crate::failure::Exit;

const SECOND: Duration = Duration::from_secs(1);

pub(super) struct Plot {
    pub(super) name: &'static str,
    pub(super) suits: fn(&Setup) -> bool,
    pub(super) act: fn(&'static Cluster, &mut Rng),
}

pub(super) const ALL: [&Plot; 9] = [
    &STORM,
    &HOLE_IN_A_CASCADE,
    &UNSURE_HANDOVER,
    &FIRST_START,
    &TWO_FAILOVERS,
    &FAILOVER_AMID_A_REJOIN,
    &QUEUES_WITHOUT_POWER,
    &NUMBERS_GIVEN_TWICE,
    &SPILL_AMID_A_TRANSACTION,
];

pub(super) const STORM: Plot = Plot {
    name: "storm",
    suits: |_| true,
    act: |cluster, random| {
        let (faults, orders) = (some_of(Fault::ALL, random), some_of(Order::ALL, random));
        let saboteur = |faults: Vec<Fault>| {
            keep_at(5000, move |random| {
                _ = random
                    .choice(&faults)
                    .map(|fault| fault.strike(cluster, random))
            })
        };
        let operator = keep_at(1500, move |random| {
            _ = random
                .choice(&orders)
                .map(|order| order.give(cluster, random))
        });
        for thread in [saboteur(faults.clone()), saboteur(faults), operator] {
            thread.join().unwrap();
        }
    },
};

pub(super) const HOLE_IN_A_CASCADE: Plot = Plot {
    name: "hole",
    suits: |setup| setup.has_cascade,
    act: |_, _| {
        for rate in [1.0, 0.0] {
            sleep(2 * SECOND);
            kernel::disk(0, |disk, _| disk.failure_rate = rate);
        }
    },
};

pub(super) const UNSURE_HANDOVER: Plot = Plot {
    name: "unsure",
    suits: |_| true,
    act: |cluster, _| {
        cluster.run(0, "wait", 60 * SECOND);
        kernel::disk(0, |disk, _| disk.role_failure_rate = 1.0);
        assert_eq!(
            cluster.run(0, "switchover --yes --to beta", 60 * SECOND),
            Some(Exit::Failed)
        );
        let _deaf = cluster.take_down(1, Part::Daemon);
        sleep(2 * SECOND);
        kernel::disk(0, |disk, _| disk.role_failure_rate = 0.0);
        cluster.take_down(0, Part::Daemon);
    },
};

pub(super) const FIRST_START: Plot = Plot {
    name: "first",
    suits: |_| true,
    act: |cluster, _| {
        kernel::disk(0, |disk, _| disk.sync_time = 2 * SECOND);
        while !Path::new("beta/state/groups/shop/backup.state").exists() {
            sleep(SECOND / 100);
        }
        cluster.take_down(0, Part::Power);
        kernel::disk(0, |disk, _| disk.sync_time = Disk::USUAL_SYNC_TIME);
    },
};

pub(super) const TWO_FAILOVERS: Plot = Plot {
    name: "failovers",
    suits: |setup| setup.machines == 3 && !setup.has_cascade,
    act: |cluster, _| {
        cluster.run(0, "wait", 60 * SECOND);
        let _dead = cluster.take_down(0, Part::Power);
        for (heir, other) in [(1, 2), (2, 1)] {
            let _off = cluster.take_down(other, Part::Power);
            sleep(SECOND);
            force_failover(cluster, heir);
            sleep(SECOND);
        }
    },
};

/// The node that rejoins has received entries, but no copy, from a primary whose heir lacks them.
pub(super) const FAILOVER_AMID_A_REJOIN: Plot = Plot {
    name: "rejoin",
    suits: |setup| setup.machines == 3 && !setup.has_cascade && !setup.has_huge_transaction,
    act: |cluster, _| {
        let until = |wanted: fn(Phase) -> bool| {
            while !cluster.role(0).is_some_and(|role| wanted(role.phase)) {
                sleep(SECOND / 1000);
            }
        };
        let on_gammas_links = |change: fn(&mut Link)| {
            for (from, to) in [(0, 2), (2, 0), (1, 2), (2, 1)] {
                cluster.network.change(from, to, change);
            }
        };
        cluster.run(0, "wait", 60 * SECOND);
        let dead = cluster.take_down(0, Part::Power);
        force_failover(cluster, 1);
        drop(dead);
        until(|phase| phase == Phase::Deposed);
        sleep(2 * SECOND);

        on_gammas_links(|link| link.cuts += 1);
        std::thread::spawn(|| cluster.run(0, "rejoin --yes", SECOND));
        until(|phase| matches!(phase, Phase::Resyncing { .. }));
        let _copy_fails = cluster.take_down(0, Part::Server);
        sleep(3 * SECOND);
        let _dead = cluster.take_down(1, Part::Power);
        force_failover(cluster, 2);
        on_gammas_links(|link| link.cuts -= 1);
    },
};

/// A resync would heal a queue that was never synced, and so hide the fault.
pub(super) const QUEUES_WITHOUT_POWER: Plot = Plot {
    name: "queues",
    suits: |setup| setup.machines == 2 && setup.has_room_to_spill && !setup.has_huge_transaction,
    act: |cluster, _| {
        let run = |command| assert_eq!(cluster.run(0, command, 60 * SECOND), Some(Exit::Fine));
        let copies = || [Event::TableCopy, Event::WholeCopy].map(tally::total);
        run("wait");
        run("spill --yes table:*");
        // By then the longest transaction has ended.
        sleep(BUSY_TIME + 10 * SECOND);
        let copies_before = copies();
        cluster.take_down(1, Part::Power);
        sleep(10 * SECOND);
        run("activate --yes table:*");
        run("wait");
        assert_eq!(copies(), copies_before, "a queue has been given up");
        assert!(tally::total(Event::QueueSlice) > 0, "nothing was queued");
    },
};

/// The primary dies while an audit waits for entries that have numbers, but are not on its disk.
pub(super) const NUMBERS_GIVEN_TWICE: Plot = Plot {
    name: "numbers",
    suits: |setup| setup.machines == 2 && setup.groups == 1 && !setup.has_huge_transaction,
    act: |cluster, _| {
        while kernel::now() < BUSY_TIME {
            cluster.run(0, "wait", 60 * SECOND);
            let audit = std::thread::spawn(|| cluster.run(1, "audit --all", 20 * SECOND));
            sleep(SECOND / 20);
            kernel::disk(0, |disk, _| disk.failure_rate = 1.0);
            sleep(SECOND / 2);
            let dead = cluster.take_down(0, Part::Daemon);
            kernel::disk(0, |disk, _| disk.failure_rate = 0.0);
            drop(dead);
            audit.join().unwrap();
        }
    },
};

/// The backup has read a change, but not yet applied it, when its table is spilled.
pub(super) const SPILL_AMID_A_TRANSACTION: Plot = Plot {
    name: "amid",
    suits: |setup| setup.machines == 2 && !setup.has_huge_transaction,
    act: |cluster, random| {
        let run = |command| assert_eq!(cluster.run(0, command, 60 * SECOND), Some(Exit::Fine));
        let backups_rows = || world::look(|world| world.servers[1].contents.rows);
        sleep(BUSY_TIME + 10 * SECOND);
        run("wait");
        let (before, mut client) = (
            backups_rows(),
            Client {
                random: random.fork(),
                padding_bytes: 0,
            },
        );
        let committed = client.transact_around(|| {
            run("spill --yes table:*");
            sleep(SECOND);
        });
        assert_eq!(committed, Some(()));
        sleep(SECOND);
        assert_eq!(backups_rows(), before, "a change has passed its queue");
    },
};

fn force_failover(cluster: &Cluster, heir: usize) {
    world::look(|world| world.ledger.waived = Promise::Synchronous);
    let command = "failover --yes --force --accept-incomplete";
    assert_eq!(cluster.run(heir, command, 60 * SECOND), Some(Exit::Fine));
}

/// Each seed leaves some kinds out, so that the others get further.
fn some_of<T>(all: impl IntoIterator<Item = T>, random: &mut Rng) -> Vec<T> {
    all.into_iter().filter(|_| random.u8(..5) < 3).collect()
}
