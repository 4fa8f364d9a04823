//! The same checks as a daemon repeats them. It leaves out what it reports by other codes, such as a lost peer.

use std::time::{Duration, Instant};

use twinlog_config::Config;
use twinlog_daemon::protocol::Owners;
use twinlog_daemon::{Checked, Fault};

use super::report::Report;
use super::{Subject, databases, directories, kernel, node, peers, programs};
use crate::offline::DATABASE_SYNTAX;

/// A fault in these would break the application, or its replication, after a move.
const FATAL: [&str; 7] = [
    "kernel",
    "fuse",
    "directory",
    "decoding",
    "pg_dump",
    "hooks",
    "owners",
];
/// A check waits this many times as long as it took.
const PAUSE_FACTOR: u32 = 200;
const PEER_EVERY: Duration = Duration::from_secs(10);
/// It starts a program.
const DATABASE_EVERY: Duration = Duration::from_secs(60);
/// For a check that has found a fault, so that a fix shows soon.
const RECHECK_EVERY: Duration = Duration::from_secs(4);

/// What a costly check has found, until it is due again.
#[derive(Default)]
struct Cached {
    faults: Vec<Fault>,
    ran_at: Option<Instant>,
}

impl Cached {
    fn is_older(&self, than: Duration) -> bool {
        let than = if self.faults.is_empty() {
            than
        } else {
            than.min(RECHECK_EVERY)
        };
        self.ran_at.is_none_or(|at| at.elapsed() >= than)
    }

    fn run(&mut self, check: impl FnOnce(&mut Report)) {
        self.faults = faults_of(check);
        self.ran_at = Some(Instant::now());
    }
}

#[derive(Default)]
pub(crate) struct Rounds {
    owners: Owners,
    /// How far apply had got at the last walk, and when the next may be.
    walked: Option<(u64, Instant)>,
    directories: Cached,
    peer: Cached,
    databases: Cached,
}

fn faults_of(check: impl FnOnce(&mut Report)) -> Vec<Fault> {
    let mut report = Report::default();
    check(&mut report);
    let fault = |(check, message)| Fault {
        message,
        is_fatal: FATAL.contains(&check),
    };
    let found = report.into_faults();
    found
        .filter(|(check, _)| !["peer", "postgres", "database"].contains(check))
        .map(fault)
        .collect()
}

impl Rounds {
    pub(crate) fn find_faults(&mut self, checked: &Checked<'_>) -> Vec<Fault> {
        let local = checked.local;
        let subject = Subject {
            local,
            is_running: true,
            is_new: false,
            is_primary: Some(checked.primary == local.name),
        };
        let mut faults = faults_of(|report| {
            // The next start would fail on it.
            report.require("config", Config::load(&local.config.file, DATABASE_SYNTAX));
            node::configuration(local, report);
            node::key_exposure(local, report);
            kernel::check_mounting(&subject, report);
            programs::check(&local.config, report);
        });
        if self.databases.is_older(DATABASE_EVERY) {
            self.databases
                .run(|report| databases::check(&subject, report));
        }
        faults.extend(self.databases.faults.iter().cloned());
        // A primary's daemon must not use its own mount. Its backups compare the owners for it.
        if subject.is_backup() {
            self.review_backup(&subject, checked);
            faults.extend([&self.directories.faults[..], &self.peer.faults].concat());
        } else {
            self.walked = None;
        }
        faults
    }

    fn review_backup(&mut self, subject: &Subject<'_>, checked: &Checked<'_>) {
        let began = Instant::now();
        let has_fault = !self.directories.faults.is_empty();
        let is_due = |(applied, due_at)| {
            (applied != checked.applied_entries || has_fault) && began >= due_at
        };
        let mut has_new_owners = false;
        if self.walked.is_none_or(is_due) {
            let mut owners = Owners::default();
            self.directories
                .run(|report| owners = directories::check(subject, report));
            has_new_owners = std::mem::replace(&mut self.owners, owners) != self.owners;
            self.walked = Some((
                checked.applied_entries,
                began + began.elapsed() * PAUSE_FACTOR,
            ));
        }
        if has_new_owners {
            self.peer.ran_at = None;
        }
        // What was found stays while the primary is away, which is when it matters.
        if checked.is_in_touch && self.peer.is_older(PEER_EVERY) {
            self.peer.run(|report| {
                peers::compare(subject, checked.key, &checked.primary, &self.owners, report)
            });
        }
    }
}
