//! One store's part in a history: its bases, its breaks, and what the next base must have.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};
use twinlog_journal::{ObjectId, Sequence, Timestamp};

use super::base::Base;
use super::line::{Break, BreakKind, Line};
use super::retention;
use super::trash::{discard, sweep};
use crate::{Error, StoreKind, state_file};

/// What replay from the newest base lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Due {
    Nothing,
    Objects(BTreeSet<ObjectId>),
    Everything,
}

impl Due {
    fn add(&mut self, more: Self) {
        match (&mut *self, more) {
            (Self::Everything, _) | (_, Self::Nothing) => {}
            (Self::Objects(own), Self::Objects(more)) => own.extend(more),
            (_, more) => *self = more,
        }
    }
}

pub(super) struct Inner {
    pub(super) bases: Vec<Base>,
    pub(super) breaks: Vec<Break>,
    /// The disk lacks some of the breaks.
    is_unsaved: bool,
    /// Of the newest base or draft.
    last_number: u64,
    pub(super) due: Due,
    /// The journal is kept from here on for a draft, which has taken that much so far.
    pub(super) draft: Option<(Sequence, u64)>,
    /// Bases up to this one may be damaged, so no new one shares their parts.
    pub(super) last_doubted: u64,
    applied: Sequence,
    /// The definitions were last found right as of this entry.
    verified: Option<Sequence>,
}

pub(crate) struct StoreHistory {
    pub(crate) kind: StoreKind,
    line: Line,
    inner: Mutex<Inner>,
    /// `wait` does not return yet, since the next base is about to be there.
    pub(crate) is_awaited: AtomicBool,
}

impl StoreHistory {
    pub(super) fn open(line: &Line, kind: StoreKind) -> Result<Self, Error> {
        sweep(&line.bases_directory(kind));
        let breaks = line.breaks(kind);
        let mut bases = Vec::new();
        for (directory, loaded) in line.load_bases(kind)? {
            match loaded {
                // Without the breaks, nobody knows how far a base holds.
                Ok(base) if breaks.is_ok() => bases.push(base),
                Ok(_) | Err(state_file::Error::Damaged(_)) => discard(&directory)?,
                Err(error) => return Err(error.into()),
            }
        }
        let is_unsaved = breaks.is_err();
        let breaks = breaks.unwrap_or_default();
        let newest = bases.last().map_or(0, |base| base.number);
        let last_broken = breaks.last().map(|last| last.last_base);
        let is_sound = retention::newest(&bases).is_some() && last_broken < Some(newest);
        let inner = Inner {
            last_number: newest.max(last_broken.unwrap_or(0)),
            due: if is_sound {
                Due::Nothing
            } else {
                Due::Everything
            },
            bases,
            breaks,
            is_unsaved,
            draft: None,
            last_doubted: 0,
            applied: Sequence::NONE,
            verified: None,
        };
        Ok(Self {
            kind,
            line: line.clone(),
            inner: Mutex::new(inner),
            is_awaited: AtomicBool::new(!is_sound),
        })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock()
    }

    pub(crate) fn note_applied(&self, applied: Sequence) {
        let mut inner = self.lock();
        inner.applied = applied;
        inner.verified.get_or_insert(applied);
    }

    pub(crate) fn note_verified(&self) {
        let mut inner = self.lock();
        inner.verified = Some(inner.applied);
    }

    /// To be called before the store is changed in a way that bypasses the journal. `object` is absent for more than one.
    pub(crate) fn note_break(&self, kind: BreakKind, object: Option<ObjectId>) {
        let mut inner = self.lock();
        let object = object.filter(|_| self.kind.facts().has_partial_bases);
        inner
            .due
            .add(object.map_or(Due::Everything, |id| Due::Objects([id].into())));
        self.is_awaited.store(true, Ordering::SeqCst);
        let last_base = inner.last_number;
        let mut open = inner
            .breaks
            .iter()
            .rev()
            .take_while(|it| it.last_base == last_base);
        if open.all(|it| it.kind != kind) {
            let after = match kind {
                BreakKind::WrongDefinitions => inner.verified.unwrap_or_default(),
                _ => inner.applied,
            };
            inner.breaks.push(Break {
                kind,
                after,
                time: Timestamp::now(),
                last_base,
            });
            inner.is_unsaved = true;
            self.save(&mut inner);
        }
    }

    /// It goes on from memory if that fails, since a resync may be what frees the disk.
    pub(super) fn save(&self, inner: &mut Inner) {
        if inner.is_unsaved {
            let oldest = inner
                .bases
                .first()
                .map_or(inner.last_number, |base| base.number);
            inner.breaks.retain(|it| it.last_base >= oldest);
            inner.is_unsaved =
                state_file::save(&self.line.breaks_file(self.kind), &inner.breaks).is_err();
        }
    }

    /// Returns the draft's number, and what is due. A break from here on concerns the draft too.
    pub(super) fn begin_draft(&self, first_needed: Sequence) -> (u64, Due) {
        let mut inner = self.lock();
        inner.last_number += 1;
        inner.draft = Some((first_needed, 0));
        (
            inner.last_number,
            std::mem::replace(&mut inner.due, Due::Nothing),
        )
    }

    /// `due` is what `begin_draft` gave. With no base, it is still owed.
    pub(super) fn end_draft(&self, base: Option<Base>, due: Due) {
        let mut inner = self.lock();
        inner.draft = None;
        match base {
            Some(base) => inner.bases.push(base),
            None => inner.due.add(due),
        }
        if inner.due == Due::Nothing {
            self.is_awaited.store(false, Ordering::SeqCst);
        }
    }

    /// Removes that many of the oldest bases.
    pub(super) fn drop_oldest(&self, count: usize) -> Result<(), Error> {
        let mut inner = self.lock();
        let doomed: Vec<_> = inner.bases.drain(..count).collect();
        if retention::newest(&inner.bases).is_none() && count > 0 {
            inner.due = Due::Everything;
        }
        drop(inner);
        doomed.iter().try_for_each(|base| discard(&base.directory))
    }
}
