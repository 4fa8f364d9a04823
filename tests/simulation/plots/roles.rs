//! Hard cases of starts, switchovers, failovers and rejoins.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;
use twinlog_cluster::Phase;
use twinlog_problems::Exit;

use super::{Plot, SECOND};
use crate::application::Client;
use crate::cluster::{Cluster, Part};
use crate::kernel::{self, Disk};
use crate::ledger::Waiver;
use crate::network::Link;
use crate::operator::Moment;
use crate::setup::{BUSY_TIME, Setup};
use crate::tally::{self, Event};
use crate::{GROUPS, milliseconds, world};

pub(crate) const UNSURE_HANDOVER: Plot = Plot {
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

pub(crate) const FIRST_START: Plot = Plot {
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

pub(crate) const TWO_FAILOVERS: Plot = Plot {
    name: "failovers",
    suits: |setup| setup.machines == 3 && !setup.has_cascade,
    act: |cluster, _| {
        cluster.run(0, "wait", 60 * SECOND);
        let _dead = cluster.take_down(0, Part::Power);
        for (candidate, other) in [(1, 2), (2, 1)] {
            let _off = cluster.take_down(other, Part::Power);
            sleep(SECOND);
            force_failover(cluster, candidate);
            sleep(SECOND);
        }
    },
};

/// The node that rejoins has received entries, but no copy, from a primary whose candidate lacks them.
pub(crate) const FAILOVER_AMID_A_REJOIN: Plot = Plot {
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

/// The primary dies as soon as it has served a copy, while its journal lags behind its server.
pub(crate) const COPY_AHEAD_OF_THE_JOURNAL: Plot = Plot {
    name: "ahead",
    suits: |setup| {
        setup.machines == 3
            && setup.groups == 1
            && !setup.has_cascade
            && !setup.has_huge_transaction
    },
    act: |cluster, _| {
        let absent = cluster.take_down(2, Part::Daemon);
        sleep(4 * SECOND);
        kernel::disk(0, |disk, _| disk.sync_time = SECOND);
        let copies = tally::total(Event::WholeCopy);
        drop(absent);
        while tally::total(Event::WholeCopy) == copies {
            sleep(SECOND / 1000);
        }
        let _dead = cluster.take_down(0, Part::Power);
        kernel::disk(0, |disk, _| disk.sync_time = Disk::USUAL_SYNC_TIME);
        sleep(SECOND);
        force_failover(cluster, 1);
    },
};

/// A switchover fails as it ends the first group's capture. The second group's must not outlive that.
pub(crate) const FAILED_SEAL: Plot = Plot {
    name: "seal",
    suits: |setup| setup.groups == 2 && !setup.has_huge_transaction,
    act: |cluster, random| {
        sleep(BUSY_TIME + 10 * SECOND);
        cluster.run(0, "wait", 60 * SECOND);
        kernel::disk(0, |disk, _| disk.fails_marks_once = true);
        assert_eq!(
            cluster.run(0, "switchover --yes --to beta", 60 * SECOND),
            Some(Exit::Failed)
        );
        let mut client = Client {
            random: random.fork(),
            padding_bytes: 0,
        };
        for _ in 0..30 {
            sleep(SECOND);
            assert_eq!(
                client.transact_around(|| ()),
                Some(()),
                "a write is refused"
            );
        }
    },
};

/// A table leaves its group with changes that were never applied, and the primary dies before the other group has a copy.
pub(crate) const MOVED_WITH_A_QUEUE: Plot = Plot {
    name: "moved",
    suits: |setup| setup.machines == 2 && setup.groups == 2 && !setup.has_huge_transaction,
    act: |cluster, random| {
        let run = |command: &str| {
            assert_eq!(cluster.run(0, command, 60 * SECOND), Some(Exit::Fine));
        };
        let move_to = |group| format!("journal move table:public.t0 --group {group}");
        run("wait");
        run(&move_to(GROUPS[0]));
        run("wait");
        run("spill --yes table:public.t0");
        sleep(3 * SECOND);
        let delay_by = |delay| {
            for (from, to) in [(0, 1), (1, 0)] {
                cluster.network.change(from, to, |link| link.delay = delay);
            }
        };
        delay_by(SECOND / 10);
        cluster.run(0, &move_to(GROUPS[1]), SECOND / 2);
        sleep(milliseconds(random, 2500));
        if random.bool() {
            drop(cluster.take_down(1, Part::Daemon));
            sleep(milliseconds(random, 1500));
        }
        let _dead = cluster.take_down(0, Part::Power);
        delay_by(Duration::ZERO);
        sleep(SECOND);
        force_failover(cluster, 1);
    },
};

/// On a third node, the group that a table has left is still behind when the other passes a switchover.
pub(crate) const MOVED_BEFORE_A_SWITCH: Plot = Plot {
    name: "behind",
    suits: |setup| setup.machines == 3 && setup.groups == 2 && !setup.has_huge_transaction,
    act: |cluster, _| {
        let run = |machine, command: &str| {
            let exit = cluster.run(machine, command, 60 * SECOND);
            assert_eq!(exit, Some(Exit::Fine), "{command}");
        };
        let move_to = |group| format!("journal move table:public.t0 --group {group}");
        run(0, "wait");
        run(0, &move_to(GROUPS[0]));
        run(0, "wait");
        run(2, &format!("pause --group {}", GROUPS[0]));
        sleep(2 * SECOND);
        run(0, &move_to(GROUPS[1]));
        // It is refused until beta has its copy of the table.
        let switches = |_| {
            sleep(2 * SECOND);
            cluster.run(0, "switchover --yes --to beta", 60 * SECOND) == Some(Exit::Fine)
        };
        assert!((0..20).any(switches));
        sleep(5 * SECOND);
    },
};

fn force_failover(cluster: &Cluster, candidate: usize) {
    world::look(|world| world.ledger.waived = Waiver::Incomplete);
    let command = "failover --yes --force --accept-incomplete";
    assert_eq!(
        cluster.run(candidate, command, 60 * SECOND),
        Some(Exit::Fine)
    );
}

pub(crate) const LAST_MOMENTS: Plot = Plot {
    name: "moments",
    suits: |setup| !setup.is_synchronous && suits_last_moments(setup),
    act: |cluster, random| {
        fail_over_at(
            cluster,
            [
                Moment::StalledCapture,
                Moment::CutLink,
                Moment::StalledCapture,
            ],
            false,
            random,
        )
    },
};

pub(crate) const LAST_SYNCHRONOUS_MOMENTS: Plot = Plot {
    name: "synchronous",
    suits: |setup| setup.is_synchronous && suits_last_moments(setup),
    act: |cluster, random| {
        fail_over_at(
            cluster,
            [
                Moment::Restart,
                Moment::Restart,
                Moment::Rewrite,
                Moment::Reader,
            ],
            true,
            random,
        )
    },
};

fn suits_last_moments(setup: &Setup) -> bool {
    setup.machines == 2 && setup.has_files && !setup.has_huge_transaction
}

fn fail_over_at<const N: usize>(
    cluster: &'static Cluster,
    moments: [Moment; N],
    accepts_incomplete: bool,
    random: &mut Rng,
) {
    for moment in moments {
        let primary = world::look(|world| world.ledger.primary());
        cluster.run(1 - primary, "rejoin --yes", 30 * SECOND);
        assert_eq!(cluster.run(primary, "wait", 60 * SECOND), Some(Exit::Fine));
        moment.fail_over(cluster, 1 - primary, accepts_incomplete, random);
        sleep(SECOND / 2);
    }
    assert!(
        world::look(|world| world.ledger.moves) > 0,
        "no failover was done"
    );
}
