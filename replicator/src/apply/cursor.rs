//! Walks one store's entries in an unbroken line, and stops wherever the line breaks.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use twinlog_journal::{Body, Discard, Entry, Frame, Journal, Mark, Reader, Sequence};

use crate::lookahead::{Lookahead, Positions};
use crate::{Error, StoreKind};

/// How a step of the cursor went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// One frame was passed, or as much of it as may be applied.
    Passed { bytes: u64, barrier: bool },
    /// The visitor has declined the next entry.
    Held,
    /// The next entry is another store's downtime mark, and that store is waited for.
    Waiting,
    /// There is no more that it may apply.
    CaughtUp,
    /// The next entry is a gap mark, or is missing.
    Broken,
}

pub(crate) struct Cursor {
    backlog: Backlog,
    reader: Reader,
    /// The frame that it has stopped within.
    unfinished: Option<Frame>,
    position: Sequence,
    /// Where the stores stop for the last downtime that it has met, and when it began to wait there.
    downtime: Option<(Positions, Instant)>,
}

fn is_discarded(discard: &Discard, store: StoreKind, entry: Sequence) -> bool {
    let after = match store {
        StoreKind::Files => discard.files_after,
        StoreKind::Tables => discard.tables_after,
    };
    after < entry && entry <= discard.through
}

impl Cursor {
    /// The last entry that was passed.
    pub(crate) fn position(&self) -> Sequence {
        self.position
    }

    /// Where each store stops for the downtime that it has stopped at.
    pub(crate) fn downtime(&self) -> Option<Positions> {
        let met = self.downtime.map(|(stop, _)| stop);
        met.filter(|stop| stop.of(self.backlog.store) == self.position)
    }

    /// Hands `visit` each entry of the next frame that concerns the store, up to `limit`. `waits` is asked about
    /// another store's downtime mark, and keeps the time at which the wait began.
    pub(crate) fn step(
        &mut self,
        limit: Sequence,
        waits: impl Fn(Positions, &mut Instant) -> bool,
        mut visit: impl FnMut(Sequence, &Entry<'_>) -> Result<ControlFlow<()>, Error>,
    ) -> Result<Step, Error> {
        if self.position >= limit {
            return Ok(Step::CaughtUp);
        }
        let Backlog {
            journal,
            guide,
            store,
            ..
        } = &self.backlog;
        let durable = journal.extent().durable;
        let unfinished = self.unfinished.take().map(|frame| Ok(Some(frame)));
        let Some(frame) = unfinished.unwrap_or_else(|| self.reader.next_frame())? else {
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
        let (discards, early_stops) = match guide {
            Guide::Live(lookahead) => (lookahead.discards(), lookahead.early_stops()),
            Guide::Past(discards) => (discards.clone(), Vec::new()),
        };
        let began_at = self.position;
        let mut barrier = false;
        let mut stop = None;
        for (position, entry) in frame.unpack().map_err(unknown)?.decode().map_err(unknown)? {
            let sequence = position.sequence;
            if sequence <= self.position {
                continue;
            } else if sequence > limit {
                break;
            }
            let early_stop = early_stops.iter().find(|it| it.of(*store) == self.position);
            let downtime = match (early_stop, &entry.body) {
                (Some(&early_stop), _) => Some((early_stop, StoreKind::Files.id())),
                (None, &Body::Mark(Mark::Downtime { store, .. })) => {
                    Some((Positions::both(self.position), store))
                }
                (None, _) => None,
            };
            let is_discarded = discards.iter().any(|it| is_discarded(it, *store, sequence));
            if let Some((at, down)) = downtime.filter(|_| !is_discarded) {
                self.downtime.take_if(|(last, _)| *last != at);
                let (_, began) = self.downtime.get_or_insert((at, Instant::now()));
                if down == store.id() {
                    stop = Some(Step::Broken);
                } else if waits(at, began) {
                    stop = Some(Step::Waiting);
                }
            }
            match entry.body {
                _ if is_discarded || stop.is_some() => {}
                Body::Mark(Mark::Barrier) => barrier = true,
                Body::Mark(Mark::Discard(discard)) if !discards.contains(&discard) => {
                    stop = Some(Step::Broken)
                }
                Body::Mark(Mark::Downtime { .. }) => {}
                body if body.store() != Some(store.id()) => {}
                Body::Mark(Mark::Gap(_)) => stop = Some(Step::Broken),
                _ => stop = visit(sequence, &entry)?.break_value().map(|()| Step::Held),
            }
            if stop.is_some() {
                break;
            }
            self.position = sequence;
        }
        let entries = frame.last().since(frame.first()) + 1;
        let bytes = frame.bytes().len() as u64 * self.position.since(began_at) / entries;
        self.unfinished = Some(frame).filter(|frame| frame.last() > self.position);
        Ok(stop.unwrap_or(Step::Passed { bytes, barrier }))
    }
}

/// What knows the entries that are not to be applied.
#[derive(Clone)]
enum Guide {
    Live(Arc<Lookahead>),
    Past(Vec<Discard>),
}

/// One store's entries that had been received at one moment. They can be read any number of times.
#[derive(Clone)]
pub struct Backlog {
    journal: Arc<Journal>,
    guide: Guide,
    store: StoreKind,
    /// It ends with the frame that holds this entry,
    limit: Sequence,
    /// or exactly with this one.
    last: Sequence,
}

impl Backlog {
    pub(crate) fn new(
        journal: &Arc<Journal>,
        lookahead: &Arc<Lookahead>,
        store: StoreKind,
    ) -> Self {
        Self::guided(journal, Guide::Live(Arc::clone(lookahead)), store)
    }

    pub(crate) fn of_history(
        journal: &Arc<Journal>,
        discards: &[Discard],
        store: StoreKind,
    ) -> Self {
        Self::guided(journal, Guide::Past(discards.to_vec()), store)
    }

    fn guided(journal: &Arc<Journal>, guide: Guide, store: StoreKind) -> Self {
        Self {
            journal: Arc::clone(journal),
            guide,
            store,
            limit: journal.extent().durable,
            last: Sequence::MAX,
        }
    }

    /// With all that has been received since.
    pub(crate) fn renewed(&self) -> Self {
        Self::guided(&self.journal, self.guide.clone(), self.store)
    }

    /// The same, ending exactly with `last`.
    pub(crate) fn through(&self, last: Sequence) -> Self {
        Self {
            last,
            ..self.clone()
        }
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
            backlog: self.clone(),
            unfinished: None,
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
            && matches!(
                cursor.step(self.last, |_, _| false, &mut visit)?,
                Step::Passed { .. }
            )
        {}
        Ok(cursor)
    }
}
