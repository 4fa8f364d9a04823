//! Hard cases of shipping, spilling and auditing, under one primary.

use std::path::Path;
use std::thread::sleep;

use twinlog_problems::Exit;

use super::{Plot, SECOND};
use crate::application::Client;
use crate::cluster::Part;
use crate::kernel::{self, Disk};
use crate::setup::BUSY_TIME;
use crate::tally::{self, Event};
use crate::{milliseconds, world};

pub(crate) const HOLE_IN_A_CASCADE: Plot = Plot {
    name: "hole",
    suits: |setup| setup.has_cascade,
    act: |_, _| {
        for rate in [1.0, 0.0] {
            sleep(2 * SECOND);
            kernel::disk(0, |disk, _| disk.failure_rate = rate);
        }
    },
};

/// A resync would heal a queue that was never synced, and so hide the fault.
pub(crate) const QUEUES_WITHOUT_POWER: Plot = Plot {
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
pub(crate) const NUMBERS_GIVEN_TWICE: Plot = Plot {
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
pub(crate) const SPILL_AMID_A_TRANSACTION: Plot = Plot {
    name: "amid",
    suits: |setup| setup.machines == 2 && !setup.has_huge_transaction,
    act: |cluster, random| {
        let run = |command| assert_eq!(cluster.run(0, command, 60 * SECOND), Some(Exit::Fine));
        let backups_rows = || world::look(|world| world.servers[1].contents.rows);
        sleep(BUSY_TIME + 10 * SECOND);
        run("wait");
        let before = backups_rows();
        let mut client = Client {
            random: random.fork(),
            padding_bytes: 0,
        };
        let committed = client.transact_around(|| {
            run("spill --yes table:*");
            sleep(SECOND);
        });
        assert_eq!(committed, Some(()));
        sleep(SECOND);
        assert_eq!(backups_rows(), before, "a change has passed its queue");
    },
};

/// Every client waits for a new backup, and goes on waiting while that copies, whichever daemon is killed meanwhile.
pub(crate) const WAITING_FOR_A_COPY: Plot = Plot {
    name: "waiting",
    suits: |setup| setup.is_synchronous && setup.has_room_to_spill && !setup.has_huge_transaction,
    act: |cluster, random| {
        let absent = cluster.take_down(1, Part::Daemon);
        sleep(8 * SECOND);
        let early_acknowledgements = tally::total(Event::Commit);
        drop(absent);
        for _ in 0..3 {
            sleep(milliseconds(random, 1000));
            drop(cluster.take_down(random.usize(..2), Part::Daemon));
        }
        sleep(30 * SECOND);
        assert!(
            tally::total(Event::SynchronousCommit) > 0,
            "commits still wait"
        );
        assert_eq!(
            tally::total(Event::Commit),
            early_acknowledgements,
            "a write has not waited for the copy"
        );
    },
};

/// Every client waits for a new backup. It fails to store its first entry.
pub(crate) const FIRST_ENTRY_LOST: Plot = Plot {
    name: "entry",
    suits: |setup| setup.is_synchronous && !setup.has_huge_transaction,
    act: |cluster, _| {
        let absent = cluster.take_down(1, Part::Daemon);
        sleep(BUSY_TIME + 10 * SECOND);
        kernel::disk(0, |disk, _| disk.sync_time = SECOND);
        drop(absent);
        while !Path::new("beta/state/groups/shop/backup.state").exists() {
            sleep(SECOND / 100);
        }
        sleep(SECOND / 50);
        kernel::disk(1, |disk, _| disk.failure_rate = 1.0);
        sleep(5 * SECOND);
        kernel::disk(0, |disk, _| disk.sync_time = Disk::USUAL_SYNC_TIME);
        kernel::disk(1, |disk, _| disk.failure_rate = 0.0);
        sleep(30 * SECOND);
        assert!(
            world::look(|world| world.servers[0].is_idle()),
            "commits still wait for the backup"
        );
    },
};
