//! What the operator and the auditor can do to a store's objects. All of these calls block.

use std::collections::BTreeMap;

use twinlog_journal::{ObjectId, Sequence};

use super::StoreApplier;
use super::handle::{Message, RECHECK};
use crate::{DeleteGuard, Error, ObjectName, Pattern, Resync, ResyncCause, ResyncScope, Skip};

impl StoreApplier {
    pub fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<(ObjectId, ObjectName)>, Error> {
        self.hold_at_any_time()?.objects(pattern)
    }

    /// With `discard`, the changes that have been received and not applied are dropped.
    pub fn spill(&self, pattern: &Pattern, discard: bool) -> Result<(), Error> {
        let discarded = discard.then_some(self.0.uplink.journal.extent().durable);
        let hold = self.hold_at_any_time()?;
        hold.barrier()?;
        // Listed within the hold, since nothing could activate an object that had gone meanwhile.
        for (id, name) in hold.objects(Some(pattern))? {
            self.states().spill(id, name.to_string(), discarded)?;
        }
        self.states().sync()
    }

    /// Records the requests, once the workers have applied what they have. It only begins the copies.
    /// `requests` is evaluated within the hold.
    pub fn resync(&self, requests: impl IntoIterator<Item = Resync>) -> Result<(), Error> {
        let hold = self.hold_at_any_time()?;
        hold.barrier()?;
        requests
            .into_iter()
            .for_each(|request| self.states().request(request));
        self.states().sync()
    }

    /// Has all that differs copied. It needs no hold, since the applier itself does that.
    pub fn resync_store(&self, reason: &str, guard: DeleteGuard) {
        let cause = ResyncCause::Differs(reason.into());
        (self.states()).request(Resync::new(ResyncScope::Store, cause).guarded(guard));
        self.tell(Message::Wake);
    }

    /// Returns once none of the objects is on its way any more, with the errors of those that are
    /// not active. `progress` is told how many are done, of how many.
    pub fn until_settled(
        &self,
        ids: &[ObjectId],
        mut progress: impl FnMut(u64, u64) -> Result<(), Error>,
    ) -> Result<BTreeMap<ObjectId, Error>, Error> {
        let mut failures = BTreeMap::new();
        for (done, &id) in (0..).zip(ids) {
            let outcome = self.retrying(|| {
                loop {
                    if let Some(outcome) = self.states().outcome(id) {
                        return Ok(outcome);
                    }
                    progress(done, ids.len() as u64)?;
                    self.require_flowing()?;
                    self.states().wait(RECHECK);
                }
            })?;
            failures.extend(outcome.err().map(|error| (id, error)));
        }
        Ok(failures)
    }

    /// `from` says which changes the objects already have.
    pub fn activate(&self, ids: &[ObjectId], from: Option<&Skip>) -> Result<(), Error> {
        let end = |_| {
            self.settled()
                .unwrap_or(self.0.uplink.journal.extent().durable)
        };
        let horizon = from.map_or(Sequence::NONE, end);
        if matches!(from, Some(Skip::Through(last, _)) if *last > horizon) {
            return Err(Error::Refused(format!(
                "--from lies past the journal's end, entry {horizon}; take it from `twinlog \
                 journal show`"
            )));
        }
        let _hold = self.hold_at_any_time()?;
        for &id in ids {
            self.states().activate(id, from, horizon);
        }
        self.states().sync()
    }
}
