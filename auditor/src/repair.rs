//! Copies the objects that are held, new to the namespace, or asked for.

use std::collections::BTreeSet;
use std::time::Duration;

use twinlog_replicator::{CopyLease, Error, EventKind, LeaseLimits, first_few};

use crate::Auditor;

/// A fault that seems to be the whole store's is the object's, if it meets more of them while apply goes on.
const PASSING_FAULTS: u32 = 3;
/// How soon it sees that a back-off is over, or that another group has let go of an object.
const BUSY_POLL: Duration = Duration::from_millis(100);
const IDLE_POLL: Duration = Duration::from_secs(2);

impl Auditor {
    /// `number` counts the threads. The first keeps out of a copy of the whole store, so that a repair need not
    /// wait for that. A rate is kept for each line to the primary, so then only the second takes part.
    pub(crate) fn keep_repairing(&self, number: usize) {
        let states = self.applier.states();
        let limits = LeaseLimits {
            objects: self.verifier.batch().copied,
            serves_store_copy: number == 1 || (number > 1 && !self.applier.is_throttled()),
            size: &|id| self.verifier.bytes_to_copy(id),
        };
        while !self.applier.is_stopping() {
            let flowing = self.applier.require_flowing();
            match flowing.and_then(|()| CopyLease::take(states, &limits)) {
                Ok(Some(lease)) => self.repair_leased(&lease),
                _ if states.is_empty() => states.wait(IDLE_POLL),
                _ => states.wait(BUSY_POLL),
            }
        }
    }

    fn repair_leased(&self, lease: &CopyLease) {
        let group = self.applier.group();
        match (self.verifier.resync(lease), &lease.objects[..]) {
            (Ok(()) | Err(Error::Busy(_) | Error::Cancelled), _) => {}
            (Err(Error::Unavailable(_)), _)
                if lease.failures < PASSING_FAULTS || self.applier.require_flowing().is_err() => {}
            (Err(error), [(id, ..)]) if !error.is_unreachable() => lease.failed(*id, &error),
            (Err(error), _) => tracing::info!("group {group}: a copy is put off: {error}"),
        }
        let mut copied = lease.objects.clone();
        copied.retain(|(id, ..)| lease.has_copied(*id));
        // The applier tells of a copy of the whole store once, at its end.
        if copied.is_empty() || lease.is_of_store_copy {
            return;
        }
        let ids = copied.iter().map(|(id, ..)| *id);
        if let Err(error) = self.records.note_repaired(ids) {
            tracing::warn!("{error}");
        }
        let names = || copied.iter().map(|(_, name, _)| name.clone());
        let reasons: BTreeSet<_> = copied.iter().map(|(.., reason)| reason.clone()).collect();
        let summary = format!("resynced {}: {}", first_few(names()), first_few(reasons));
        tracing::info!("group {group}: {summary}");
        (self.applier.event_log()).record(EventKind::Copy, summary, names());
    }
}
