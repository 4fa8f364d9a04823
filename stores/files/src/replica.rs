//! A backup's side of the store contract, which the applier drives.

use std::time::Duration;

use twinlog_journal::{Body, Entry, ObjectId, Sequence};
use twinlog_replicator::state_file::decode;
use twinlog_replicator::{
    AfterCheckpoint, Alarm, AwaitSpan, Backlog, Channel, DeleteGuard, Error, ObjectName, Pattern,
    Replica, Spilled,
};

use crate::apply::FileReplica;
use crate::bypass::Effort;
use crate::resync::{adopt_copy, fetch_copy};

impl Replica for FileReplica {
    fn applied(&self) -> Sequence {
        self.header.applied
    }

    fn recover(&mut self, backlog: &Backlog) -> Result<(), Error> {
        self.recover_from(backlog)
    }

    fn is_consistent(&self) -> bool {
        !self.header.needs_copy
    }

    fn apply(&mut self, sequence: Sequence, entry: &Entry<'_>) -> Result<(), Error> {
        match entry.body {
            Body::Change(change) => self.change(sequence, entry, &change),
            Body::Start { object, detail, .. } => {
                let joining = decode(detail).ok_or(Error::UnknownEntry(sequence))?;
                self.regroup(sequence, object, Some(joining))
            }
            Body::End { object, .. } => self.regroup(sequence, object, None),
            _ => Err(Error::UnknownEntry(sequence)),
        }
    }

    fn catch_up(&mut self, id: ObjectId, changes: Vec<Spilled>) -> Result<(), Error> {
        self.touch_logs.drop_object(id);
        self.tree.catch_up(id, &changes)
    }

    fn objects(&self, pattern: Option<&Pattern>) -> Vec<(ObjectId, ObjectName)> {
        let catalog = &self.tree.catalog;
        let carried = catalog
            .iter()
            .filter(|(_, object)| object.membership.is_carried);
        let named = carried.flat_map(|(id, _)| catalog.names(id).map(move |name| (id, name)));
        named
            .filter(|(_, name)| pattern.is_none_or(|pattern| pattern.matches(name)))
            .collect()
    }

    fn idle(&mut self) -> Result<Option<Duration>, Error> {
        self.look_for_strays(Effort::Paced)?;
        Ok(None)
    }

    fn checkpoint(&mut self, through: Sequence, after: AfterCheckpoint) -> Result<(), Error> {
        self.take_checkpoint(through, after)
    }

    fn while_paused(&mut self) {
        // A failure comes again at the resume.
        let _ = self.look_for_strays(Effort::Paced);
    }

    fn verify_untouched(&mut self) -> Result<(), Error> {
        self.look_for_strays(Effort::Complete)
    }

    fn fetch(
        &mut self,
        channel: &mut Channel,
        progress: &Alarm,
        guard: DeleteGuard,
        _: AwaitSpan<'_>,
    ) -> Result<(), Error> {
        fetch_copy(self, channel, progress, guard)
    }

    fn adopt(&mut self, as_of: Sequence) -> Result<(), Error> {
        adopt_copy(self, as_of)
    }
}
