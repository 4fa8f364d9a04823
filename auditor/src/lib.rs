//! Proves that one store of a backup is right, and repairs it where it is not.
//!
//! An [`Auditor`] decides what to compare and when, and keeps each object's last result. The
//! comparing and copying are a store's own, behind [`Verifier`]. A repair is a resync of one
//! object, which brings only what differs.

mod audit;
mod force;
mod priority;
mod records;
mod repair;
mod request;
mod schedule;
mod totals;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::{Error, Problems, StoreApplier, StoreKind, Verifier, state_file};

use self::records::Records;
pub use self::request::{Counters, Finding, Progress, Report, Request};

pub struct AuditSettings {
    /// The group's own directory.
    pub state_directory: PathBuf,
    pub every: Duration,
}

pub struct Auditor {
    records: Records,
    counters: Mutex<Counters>,
    /// The table of sync states knows of only one audit of its flags at a time.
    auditing_flags: Mutex<()>,
    verifier: Box<dyn Verifier>,
    /// Dropped last, which tells the node that its files are closed.
    applier: StoreApplier,
}

fn records_file(store: StoreKind) -> String {
    format!("{}-audits.redb", store.objects())
}

/// For a store whose objects have new ids, or whose copy is a new one. `directory` is the group's own.
pub fn forget_audits(directory: &Path, store: StoreKind) -> Result<(), Error> {
    Ok(state_file::remove(directory, [records_file(store)])?)
}

impl Auditor {
    /// Starts its threads, which end with the applier. Must be called within a runtime.
    pub fn start(
        applier: StoreApplier,
        verifier: Box<dyn Verifier>,
        settings: &AuditSettings,
        problems: &Problems,
    ) -> Result<Arc<Self>, Error> {
        let file = settings.state_directory.join(records_file(applier.kind()));
        let auditor = Arc::new(Self {
            records: Records::open(file, problems)?,
            counters: Mutex::default(),
            auditing_flags: Mutex::default(),
            applier,
            verifier,
        });
        let spawn = |work: Box<dyn FnOnce(&Self) + Send>| {
            let own = Arc::clone(&auditor);
            auditor.applier.node().spawn_thread(move || work(&own));
        };
        for number in 0..=auditor.verifier.copiers() {
            spawn(Box::new(move |auditor| auditor.keep_repairing(number)));
        }
        let every = settings.every;
        let scheduled = problems.clone();
        let flagged = problems.clone();
        spawn(Box::new(move |auditor| {
            auditor.keep_schedule(every, &scheduled)
        }));
        spawn(Box::new(move |auditor| {
            auditor.keep_auditing_flagged(&flagged)
        }));
        Ok(auditor)
    }

    pub fn applier(&self) -> &StoreApplier {
        &self.applier
    }

    /// Whether flagged objects are being compared or repaired just now.
    pub fn is_auditing_flags(&self) -> bool {
        self.auditing_flags.is_locked()
    }

    pub fn counters(&self) -> Counters {
        *self.counters.lock()
    }

    /// How many were found to differ, and await a repair.
    pub fn differing_objects(&self) -> usize {
        self.records.outstanding()
    }

    /// When the interval to the next scheduled audit began.
    pub fn last_scheduled(&self) -> Option<Timestamp> {
        self.records.last_scheduled()
    }

    /// For each object, when, and whether that found a difference.
    pub fn last_audits(
        &self,
        ids: impl Iterator<Item = ObjectId>,
    ) -> Result<Vec<Option<(Timestamp, bool)>>, Error> {
        let records = self.records.get(ids)?.into_iter();
        Ok(records
            .map(|record| record.map(|record| (record.time, record.differed)))
            .collect())
    }
}
