//! Walks one store's entries in an unbroken line, and stops wherever the line breaks.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use twinlog_journal::{Body, Entry, Journal, Mark, Reader, Sequence, StoreId};

use crate::Error;
use crate::status::Downtime;

/// How a step of the cursor went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// One frame was passed.
    Passed {
        bytes: u64,
        barrier: bool,
    },
    /// The visitor has declined the next entry.
    Held,
    /// The next entry is another store's downtime mark, and that store is waited for.
    Waiting,
    CaughtUp,
    /// The next entry is a gap mark, or is missing.
    Broken,
}

pub(crate) struct Cursor {
    journal: Arc<Journal>,
    store: StoreId,
    reader: Reader,
    position: Sequence,
    /// The last downtime mark that it has met, and when it began to wait there.
    downtime: Option<(Downtime, Instant)>,
}

impl Cursor {
    /// The last entry that was passed.
    pub(crate) fn position(&self) -> Sequence {
        self.position
    }

    /// The downtime mark that it has stopped at.
    pub(crate) fn downtime(&self) -> Option<Downtime> {
        let met = self.downtime.map(|(downtime, _)| downtime);
        met.filter(|downtime| downtime.mark == self.position.next())
    }

    /// Hands `visit` each entry of the next frame that concerns the store. `waits` is asked about another
    /// store's downtime mark, and keeps the time at which the wait began.
    pub(crate) fn step(
        &mut self,
        waits: impl Fn(Sequence, &mut Instant) -> bool,
        mut visit: impl FnMut(Sequence, &Entry<'_>) -> Result<ControlFlow<()>, Error>,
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
                Body::Mark(Mark::Barrier) => barrier = true,
                Body::Mark(Mark::Downtime { store, since }) => {
                    let met = Downtime {
                        mark: sequence,
                        since,
                    };
                    self.downtime.take_if(|(last, _)| *last != met);
                    let (_, began) = self.downtime.get_or_insert((met, Instant::now()));
                    if store == self.store {
                        return Ok(Step::Broken);
                    }
                    if waits(sequence, began) {
                        self.reader = self.journal.reader(sequence);
                        return Ok(Step::Waiting);
                    }
                }
                body if body.store() != Some(self.store) => {}
                Body::Mark(Mark::Gap(_)) => return Ok(Step::Broken),
                _ => {
                    if visit(sequence, &entry)?.is_break() {
                        self.reader = self.journal.reader(sequence);
                        return Ok(Step::Held);
                    }
                }
            }
            self.position = sequence;
        }
        let bytes = frame.bytes().len() as u64;
        Ok(Step::Passed { bytes, barrier })
    }
}

/// One store's entries that had been received at one moment. They can be read any number of times.
#[derive(Clone)]
pub struct Backlog {
    journal: Arc<Journal>,
    store: StoreId,
    limit: Sequence,
}

impl Backlog {
    pub(crate) fn new(journal: &Arc<Journal>, store: StoreId) -> Self {
        Self {
            journal: Arc::clone(journal),
            store,
            limit: journal.extent().durable,
        }
    }

    /// With all that has been received since.
    pub(crate) fn renewed(&self) -> Self {
        Self::new(&self.journal, self.store)
    }

    /// The same, ending with the frame that holds `limit`.
    #[must_use]
    pub fn up_to(&self, limit: Sequence) -> Self {
        let limit = self.limit.min(limit);
        Self {
            limit,
            ..self.clone()
        }
    }

    /// It has no limit, and follows the journal as that grows.
    pub(crate) fn cursor_after(&self, position: Sequence) -> Cursor {
        Cursor {
            journal: Arc::clone(&self.journal),
            store: self.store,
            reader: self.journal.reader(position.next()),
            downtime: None,
            position,
        }
    }

    /// Hands `visit` each entry that follows `after` without a break. Returns the last one passed.
    pub fn scan(
        &self,
        after: Sequence,
        visit: impl FnMut(Sequence, &Entry<'_>) -> Result<ControlFlow<()>, Error>,
    ) -> Result<Sequence, Error> {
        Ok(self.walk(after, visit)?.position)
    }

    /// As `scan`, but it returns the cursor where that has stopped.
    pub(crate) fn walk(
        &self,
        after: Sequence,
        mut visit: impl FnMut(Sequence, &Entry<'_>) -> Result<ControlFlow<()>, Error>,
    ) -> Result<Cursor, Error> {
        let mut cursor = self.cursor_after(after);
        while cursor.position < self.limit
            && matches!(cursor.step(|_, _| false, &mut visit)?, Step::Passed { .. })
        {}
        Ok(cursor)
    }
}
