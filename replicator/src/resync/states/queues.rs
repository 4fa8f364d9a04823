//! Fills and drains the queues, and gives up any that fails.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use twinlog_journal::{ObjectId, Sequence};

use super::{Inner, Live, SyncStates};
use crate::resync::Spilled;
use crate::resync::queue::{Bookmark, Queue};
use crate::resync::state::{Continuity, Step};
use crate::{Error, ObjectState};

/// Bounds the memory of changes that wait to be written.
const UNWRITTEN_BYTES: u64 = 4 << 20;

const SLICE_BYTES: u64 = 1 << 20;

/// For each change that joins a queue that is catching up, so many must leave it. So the queue
/// shrinks, however slowly it is applied and however fast its object changes.
const OWED_PER_ARRIVAL: usize = 2;

/// What is next in an object's queue.
pub(crate) enum Slice {
    Changes(Vec<Spilled>, Passed),
    Drained,
}

pub(crate) struct Passed {
    bookmark: Bookmark,
    changes: usize,
}

impl Inner {
    /// A copy that is under way relied on it, and so is void too.
    pub(super) fn drop_queue(&mut self, id: ObjectId) {
        let Some(live) = self.edit(id) else { return };
        live.spill.lose_queue();
        live.lease = None;
        live.owed = 0;
        if let Some(queue) = live.queue.take() {
            self.queued_bytes = self.queued_bytes.saturating_sub(queue.bytes());
            self.stale_queues.push(id);
        }
    }

    /// A queue that fails is given up. `None` then, or if there is none.
    pub(super) fn with_queue<T>(
        &mut self,
        id: ObjectId,
        work: impl FnOnce(&mut Queue) -> io::Result<T>,
    ) -> Option<T> {
        let live = self.spills.get_mut(&id)?;
        let queue = live.queue.as_mut()?;
        let before = queue.bytes();
        let done = work(queue);
        self.queued_bytes = (self.queued_bytes + queue.bytes()).saturating_sub(before);
        done.inspect_err(|error| {
            self.give_up_queue(id, &format!("its spill queue failed ({error})"))
        })
        .ok()
    }

    pub(super) fn give_up_queue(&mut self, id: ObjectId, cause: &str) {
        let was_copying = self.spills.get(&id).is_some_and(|it| it.lease.is_some());
        self.drop_queue(id);
        if let Some(Live { spill, .. }) = self.edit(id) {
            spill.reason = format!("{cause}, so it needs a copy");
            if was_copying {
                spill.step = Step::Retrying;
            }
            tracing::warn!("{}: {}", spill.name, spill.reason);
        }
    }
}

impl SyncStates {
    pub(super) fn queues_directory(&self) -> PathBuf {
        let [.., queues] = self.settings.store.state_files();
        self.settings.directory.join(queues)
    }

    pub(super) fn new_queue(&self, id: ObjectId) -> Box<Queue> {
        Box::new(Queue::empty(
            self.queues_directory().join(id.to_string()),
            self.settings.segment_bytes,
        ))
    }

    pub fn divert(&self, id: ObjectId, change: &Spilled) {
        let mut inner = self.inner.lock();
        match inner.spills.get_mut(&id) {
            Some(live) if live.spill.continuity != Continuity::Off => {
                if live.spill.step == Step::CatchingUp {
                    live.owed += OWED_PER_ARRIVAL;
                }
                live.queue.get_or_insert_with(|| self.new_queue(id))
            }
            _ => return,
        };
        inner.with_queue(id, |queue| queue.push(change));
        inner.unsynced.insert(id);
        inner.unwritten_bytes += change.payload.len() as u64 + 64;
        if inner.unwritten_bytes > UNWRITTEN_BYTES {
            inner.unwritten_bytes = 0;
            for id in inner.unsynced.clone() {
                inner.with_queue(id, Queue::flush);
            }
        }
        if inner.queued_bytes > self.settings.limit_bytes {
            // To lose one that no copy relies on yet costs least.
            let queues = inner.spills.iter().filter_map(|(&id, live)| {
                let is_spare =
                    live.spill.continuity == Continuity::SinceStoreCopy && live.lease.is_none();
                Some((is_spare, live.queue.as_ref()?.bytes(), id))
            });
            if let Some((.., largest)) = queues.max() {
                inner.give_up_queue(largest, "its spill queue grew past spill_limit");
            }
        }
    }

    /// To be called before a copy of the whole store is committed to. No queue goes on from that.
    pub fn drop_queues(&self) -> Result<(), Error> {
        let mut inner = self.inner.lock();
        for id in inner.spills.keys().copied().collect::<Vec<_>>() {
            inner.drop_queue(id);
        }
        self.save(&mut inner)
    }

    pub(crate) fn catching_up(&self) -> Vec<ObjectId> {
        let inner = self.inner.lock();
        let due = inner
            .spills
            .iter()
            .filter(|(_, live)| live.spill.state() == ObjectState::CatchingUp);
        due.map(|(&id, _)| id).collect()
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        self.is_catching_up.load(Ordering::Relaxed)
    }

    /// Whether the queue has yet to make up for what has joined it.
    pub(crate) fn owes(&self, id: ObjectId) -> bool {
        let inner = self.inner.lock();
        inner.spills.get(&id).is_some_and(|live| live.owed > 0)
    }

    /// The changes that were committed up to `through`. `None` if it is no longer catching up, or must wait.
    pub(crate) fn next_slice(&self, id: ObjectId, through: Sequence) -> Option<Slice> {
        let mut inner = self.inner.lock();
        let live = inner
            .spills
            .get(&id)
            .filter(|live| live.spill.step == Step::CatchingUp)?;
        let drained = (through >= live.spill.horizon).then_some(Slice::Drained);
        if live.queue.is_none() {
            return drained;
        }
        let skip = live.spill.skip.clone();
        let Some((mut changes, bookmark)) =
            inner.with_queue(id, |queue| queue.peek(through, SLICE_BYTES))?
        else {
            return drained;
        };
        let passed = Passed {
            bookmark,
            changes: changes.len(),
        };
        changes.retain(|change| !skip.covers(change));
        Some(Slice::Changes(changes, passed))
    }

    /// To be called once a slice is durably applied. False if that was no step forward.
    pub(crate) fn pass(&self, id: ObjectId, passed: Passed) -> Result<bool, Error> {
        let mut inner = self.inner.lock();
        let bookmark = passed.bookmark;
        if let Some(live) = inner.spills.get_mut(&id) {
            live.owed = live.owed.saturating_sub(passed.changes);
            // A segment is no longer expected before it is deleted.
            if live.spill.segments.start < bookmark.segment {
                inner.live(id).spill.segments.start = bookmark.segment;
                self.save(&mut inner)?;
            }
        }
        Ok(inner.with_queue(id, |queue| queue.pass(bookmark)) == Some(true))
    }
}
