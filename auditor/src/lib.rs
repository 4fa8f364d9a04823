//! Proves that one store of a backup is right, and mends it where it is not.
//!
//! An [`Auditor`] decides what to compare and when, and keeps each object's last result. The
//! comparing and copying are a store's own, behind [`Examiner`]. A repair is a resync of one
//! object, which brings only what differs.

mod audit;
mod examiner;
mod mender;
mod priority;
mod records;
mod request;
mod schedule;
mod tally;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use twinlog_journal::{ObjectId, StoreKind, Timestamp};
use twinlog_replicator::{Error, Lane, Problems, remove_state};

pub use self::examiner::{Batch, Difference, Examiner, Kind, Named, Subject};
use self::records::Records;
pub use self::request::{Finding, Progress, Report, Request, Totals};

pub struct AuditSettings {
    /// The group's own directory.
    pub state_directory: PathBuf,
    pub every: Duration,
}

pub struct Auditor {
    records: Records,
    totals: Mutex<Totals>,
    /// The roster knows of only one audit of its flags at a time.
    auditing_flags: Mutex<()>,
    examiner: Box<dyn Examiner>,
    /// Dropped last, which tells the node that its files are closed.
    lane: Lane,
}

fn records_file(store: StoreKind) -> String {
    format!("{}-audits.redb", store.objects())
}

/// For a store whose objects have new ids, or whose copy is a new one. `directory` is the group's own.
pub fn forget_audits(directory: &Path, store: StoreKind) -> Result<(), Error> {
    remove_state(directory, [records_file(store)])
}

impl Auditor {
    /// Starts its threads, which end with the lane. Must be called within a runtime.
    pub fn start(
        lane: Lane,
        examiner: Box<dyn Examiner>,
        settings: &AuditSettings,
        problems: &Problems,
    ) -> Result<Arc<Self>, Error> {
        let file = settings.state_directory.join(records_file(lane.kind()));
        let auditor = Arc::new(Self {
            records: Records::open(file, problems)?,
            totals: Mutex::default(),
            auditing_flags: Mutex::default(),
            lane,
            examiner,
        });
        let spawn = |work: Box<dyn FnOnce(&Self) + Send>| {
            let auditor = Arc::clone(&auditor);
            let runtime = tokio::runtime::Handle::current();
            std::thread::spawn(move || {
                let _within = runtime.enter();
                work(&auditor);
            });
        };
        for _ in 0..mender::THREADS {
            spawn(Box::new(Self::keep_mending));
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

    pub fn lane(&self) -> &Lane {
        &self.lane
    }

    /// Whether flagged objects are being compared or repaired just now.
    pub fn is_auditing_flags(&self) -> bool {
        self.auditing_flags.is_locked()
    }

    pub fn totals(&self) -> Totals {
        *self.totals.lock()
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
