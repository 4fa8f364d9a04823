//! Copies the objects that are held, new to the namespace, or asked for.

use std::collections::BTreeSet;
use std::time::Duration;

use twinlog_replicator::{Claim, Error, EventKind, first_few};

use crate::Auditor;

/// So that one large copy does not keep a small repair waiting.
pub(crate) const THREADS: usize = 3;
/// A fault that seems to be the whole store's is the object's, if it meets more of them while apply goes on.
const PASSING_FAULTS: u32 = 3;
/// How soon it sees that a back-off is over, or that another group has let go of an object.
const BUSY_POLL: Duration = Duration::from_millis(100);
const IDLE_POLL: Duration = Duration::from_secs(2);

impl Auditor {
    pub(crate) fn keep_mending(&self) {
        let roster = self.lane.roster();
        while !self.lane.is_stopping() {
            let claim = self
                .lane
                .require_flowing()
                .and_then(|()| Claim::take(roster, self.examiner.batch().copied));
            match claim {
                Ok(Some(claim)) => self.mend(&claim),
                _ => roster.wait(if roster.is_empty() {
                    IDLE_POLL
                } else {
                    BUSY_POLL
                }),
            }
        }
    }

    fn mend(&self, claim: &Claim) {
        match (self.examiner.resync(claim), &claim.objects[..]) {
            (Ok(()) | Err(Error::Busy(_) | Error::Halted), _) => {}
            (Err(Error::Unavailable(_)), _)
                if claim.failures < PASSING_FAULTS || self.lane.require_flowing().is_err() => {}
            (Err(error), [(id, ..)]) if !error.is_unreachable() => claim.failed(*id, &error),
            (Err(error), _) => {
                tracing::info!("group {}: a copy is put off: {error}", self.lane.group())
            }
        }
        let copied: Vec<_> = claim
            .objects
            .iter()
            .filter(|(id, ..)| claim.has_copied(*id))
            .collect();
        if copied.is_empty() {
            return;
        }
        if let Err(error) = self
            .records
            .note_repaired(copied.iter().map(|(id, ..)| *id))
        {
            tracing::warn!("{error}");
        }
        let names = || copied.iter().map(|(_, name, _)| name.clone());
        let reasons = BTreeSet::from_iter(copied.iter().map(|(.., reason)| reason.clone()));
        let summary = format!("resynced {}: {}", first_few(names()), first_few(reasons));
        tracing::info!("group {}: {summary}", self.lane.group());
        self.lane
            .chronicle()
            .record(EventKind::Copy, summary, names());
    }
}
