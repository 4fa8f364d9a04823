//! Walks the journal in an unbroken line, and stops wherever the line breaks.

use std::sync::Arc;

use twinlog_journal::{Body, Change, Journal, Mark, Reader, Sequence};

use crate::Error;

/// How a step of the cursor went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// One frame was passed.
    Passed {
        bytes: u64,
        barrier: bool,
    },
    CaughtUp,
    /// The next entry is a gap mark, or is missing.
    Broken,
}

pub(super) struct Cursor {
    journal: Arc<Journal>,
    reader: Reader,
    position: Sequence,
}

impl Cursor {
    pub(super) fn after(journal: &Arc<Journal>, position: Sequence) -> Self {
        Self {
            journal: Arc::clone(journal),
            reader: journal.reader(position.next()),
            position,
        }
    }

    /// The last entry that was passed.
    pub(super) fn position(&self) -> Sequence {
        self.position
    }

    /// Hands each change of the next frame to `visit`.
    pub(super) fn step(
        &mut self,
        mut visit: impl FnMut(Sequence, &Change<'_>) -> Result<(), Error>,
    ) -> Result<Step, Error> {
        let durable = self.journal.extent().durable;
        let Some(frame) = self.reader.next_frame()? else {
            let released = durable > self.position;
            return Ok(if released {
                Step::Broken
            } else {
                Step::CaughtUp
            });
        };
        if frame.first() > self.position.next() {
            return Ok(Step::Broken);
        }
        let unknown = |_| Error::UnknownEntry(frame.first());
        let mut barrier = false;
        for (position, entry) in frame.unpack().map_err(unknown)?.decode().map_err(unknown)? {
            let sequence = position.sequence;
            match entry.body {
                _ if sequence <= self.position => continue,
                Body::Change(change) if change.cycle.is_none() => visit(sequence, &change)?,
                Body::Mark(Mark::Gap) => return Ok(Step::Broken),
                Body::Mark(Mark::Barrier) => barrier = true,
                Body::Mark(Mark::Resumed) => {}
                _ => return Err(Error::UnknownEntry(sequence)),
            }
            self.position = sequence;
        }
        let bytes = frame.bytes().len() as u64;
        Ok(Step::Passed { bytes, barrier })
    }
}

/// The entries that had been received at one moment. They can be replayed any number of times.
pub struct Backlog {
    journal: Arc<Journal>,
    limit: Sequence,
}

impl Backlog {
    pub(super) fn new(journal: &Arc<Journal>) -> Self {
        Self {
            journal: Arc::clone(journal),
            limit: journal.extent().durable,
        }
    }

    /// The same, ending with the frame that holds `limit`.
    #[must_use]
    pub fn up_to(&self, limit: Sequence) -> Self {
        let (journal, limit) = (Arc::clone(&self.journal), self.limit.min(limit));
        Self { journal, limit }
    }

    /// Hands `visit` each change that follows `after` without a break. Returns the last entry.
    pub fn replay(
        &self,
        after: Sequence,
        mut visit: impl FnMut(Sequence, &Change<'_>) -> Result<(), Error>,
    ) -> Result<Sequence, Error> {
        let mut cursor = Cursor::after(&self.journal, after);
        while cursor.position < self.limit
            && matches!(cursor.step(&mut visit)?, Step::Passed { .. })
        {}
        Ok(cursor.position)
    }
}
