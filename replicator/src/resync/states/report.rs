//! How the objects stand, for `status` and for those who wait.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use twinlog_journal::ObjectId;

use super::{FlagCause, Inner, Live, SyncStates};
use crate::resync::state::Spill;
use crate::resync::state::Step;
use crate::{DEFINITIONS, Error, ObjectState, first_few};

/// What a store has set aside.
pub struct Census {
    /// How many objects are in each state other than `active`.
    pub objects: BTreeMap<ObjectState, u64>,
    pub queued_bytes: u64,
}

struct Diversion<'a>(&'a SyncStates);

impl Drop for Diversion<'_> {
    fn drop(&mut self) {
        self.0.diversions.fetch_sub(1, Ordering::SeqCst);
        self.0.news.send_replace(());
    }
}

impl SyncStates {
    pub fn census(&self) -> Census {
        let inner = self.inner.lock();
        let mut objects = BTreeMap::new();
        for live in inner.spills.values() {
            *objects.entry(live.spill.state()).or_default() += 1;
        }
        Census {
            objects,
            queued_bytes: inner.queued_bytes,
        }
    }

    /// With the reason, unless it is active.
    pub fn state(&self, id: ObjectId) -> Option<(ObjectState, String)> {
        let inner = self.inner.lock();
        match (inner.spills.get(&id), inner.flags.get(&id)) {
            (Some(Live { spill, .. }), _) => Some((spill.state(), spill.reason.clone())),
            (None, Some(flag)) if flag.cause == FlagCause::Rewrite => {
                Some((ObjectState::Syncing, flag.reason.clone()))
            }
            (None, _) => None,
        }
    }

    /// Each by name, with its state and the reason.
    pub fn inactive(&self) -> Vec<(String, ObjectState, String)> {
        let inner = self.inner.lock();
        inner
            .spills
            .values()
            .map(|Live { spill, .. }| (spill.name.clone(), spill.state(), spill.reason.clone()))
            .collect()
    }

    /// The same, in words, and by their ids.
    pub fn reasons(&self) -> Vec<(ObjectId, String)> {
        let words = |spill: &Spill| {
            format!(
                "{} is {} ({})",
                spill.name,
                spill.state().name(),
                spill.reason
            )
        };
        let inner = self.inner.lock();
        inner
            .spills
            .iter()
            .map(|(&id, live)| (id, words(&live.spill)))
            .collect()
    }

    /// `None` while the object is on its way to being active. Otherwise, why it is not.
    pub fn outcome(&self, id: ObjectId) -> Option<Result<(), Error>> {
        let inner = self.inner.lock();
        let Some(Live {
            spill,
            is_guarded,
            failures,
            ..
        }) = inner.spills.get(&id)
        else {
            return Some(Ok(()));
        };
        let name = spill.name.clone();
        let reason = spill.reason.clone();
        match spill.state() {
            ObjectState::Syncing | ObjectState::CatchingUp => None,
            _ if spill.step == Step::Held && self.settings.auto_repair && *failures == 0 => None,
            ObjectState::Held if *is_guarded => {
                Some(Err(Error::Guarded(format!("{name}: {reason}"))))
            }
            _ => Some(Err(Error::Object { id, name, reason })),
        }
    }

    pub(super) fn review(&self, inner: &mut Inner) {
        self.measure_copies(inner);
        let is_in_store_copy = |live: &&Live| live.spill.step == Step::InStoreCopy;
        let uncopied = inner.spills.values().filter(is_in_store_copy).count();
        if uncopied > 0 {
            inner.store_copy_began.get_or_insert_with(Instant::now);
        }
        let spills = || inner.spills.values().map(|live| &live.spill);
        let is_doubted = inner.flags.values().any(|it| it.cause.blocks_takeover());
        (self.is_whole).store(inner.spills.is_empty() && !is_doubted, Ordering::SeqCst);
        let flagged = |cause| inner.flags.values().filter(move |flag| flag.cause == cause);
        let drops_changes =
            !inner.spills.is_empty() || flagged(FlagCause::Rewrite).next().is_some();
        self.drops_changes.store(drops_changes, Ordering::SeqCst);
        (self.is_copying_store).store(uncopied > 0, Ordering::SeqCst);
        let awaits_check =
            (inner.flags.get(&DEFINITIONS)).is_some_and(|it| it.cause == FlagCause::Rewrite);
        let is_catching_up = spills().any(|spill| spill.state() == ObjectState::CatchingUp);
        let is_unfinished =
            uncopied > 0 || ((is_catching_up || awaits_check) && self.has_unfinished_copy());
        // After `drops_changes`, so that whoever finds the copy over also finds what it has left.
        (self.has_unfinished_copy).store(is_unfinished, Ordering::SeqCst);
        let named = |wanted: &[ObjectState]| {
            let spills = spills().filter(|spill| wanted.contains(&spill.state()));
            let first = spills.clone().next()?;
            let each = spills.map(|spill| format!("{} ({})", spill.name, spill.reason));
            Some((&*first.name, first_few(each)))
        };
        let is_being_repaired = |live: &Live| {
            (live.spill.was_held || live.has_failed) && live.spill.step != Step::Spilling
        };
        let next = if self.settings.auto_repair {
            "It is repaired from the primary, and retried if that fails"
        } else {
            "Run `twinlog audit --repair`"
        };
        match named(&[ObjectState::Held]) {
            Some((first, all)) => self.held.raise_about(
                Some(first),
                format!("held, while all else goes on: {all}. {next}"),
            ),
            // It may yet fail again, and that is the same problem.
            None if inner.spills.values().any(is_being_repaired) => {}
            None => self.held.mark_mended(),
        }
        match named(&[ObjectState::HeldRetry]) {
            Some((first, all)) => self
                .held_retry
                .raise_about(Some(first), format!("waiting after a move: {all}")),
            None => self.held_retry.clear(),
        }
        match named(&[ObjectState::Spilling]) {
            Some((first, all)) => self.spilled.raise_about(
                Some(first),
                format!("spilling: {all}. Run `twinlog activate` to go on"),
            ),
            None => self.spilled.clear(),
        }
        let syncing = match named(&[ObjectState::Syncing, ObjectState::CatchingUp]) {
            _ if uncopied > 0 => {
                let objects = self.settings.store.objects();
                format!("all {objects}, with {uncopied} to go")
            }
            Some((_, all)) => all,
            None => first_few(flagged(FlagCause::Rewrite).map(|flag| flag.reason.clone())),
        };
        if syncing.is_empty() {
            self.syncing.clear();
        } else {
            self.syncing.update(&format!(
                "being brought up to date: {syncing}; `twinlog wait` returns when that is done"
            ));
        }
        match flagged(FlagCause::Tampering).next() {
            Some(flag) => self.tampered.raise(flag.reason.clone()),
            None if self.settings.auto_repair => self.tampered.mark_mended(),
            // Their audit reports what is left.
            None => self.tampered.clear(),
        }
        let awaits_audit = (inner.flags.values()).any(|flag| flag.cause != FlagCause::Precaution);
        self.is_catching_up.store(is_catching_up, Ordering::Relaxed);
        self.is_empty
            .store(inner.spills.is_empty(), Ordering::Relaxed);
        self.is_settled
            .store(inner.spills.is_empty() && !awaits_audit, Ordering::SeqCst);
        self.news.send_replace(());
        self.changed.notify_all();
    }

    /// Whether some object has yet to have its part of a copy of the whole store.
    pub fn is_copying_store(&self) -> bool {
        self.is_copying_store.load(Ordering::SeqCst)
    }

    /// The same, or what it has brought is still catching up, or is still to be verified.
    pub(crate) fn has_unfinished_copy(&self) -> bool {
        self.has_unfinished_copy.load(Ordering::SeqCst)
    }

    /// Whether every object is active, and none is known to be wrong.
    pub(crate) fn is_whole(&self) -> bool {
        self.is_whole.load(Ordering::SeqCst)
    }

    /// Whether a takeover may lose some object's changes. A queue is no promise, since it can be given up.
    pub(crate) fn drops_changes(&self) -> bool {
        self.diversions.load(Ordering::SeqCst) > 0 || self.drops_changes.load(Ordering::SeqCst)
    }

    /// For a command that applies what has arrived, and then takes objects out of `active`. While the result lasts,
    /// nothing more is promised to be kept, so no such promise ends up in a queue.
    pub fn announce_diversion(&self) -> impl Drop + '_ {
        self.diversions.fetch_add(1, Ordering::SeqCst);
        Diversion(self)
    }

    /// How long such a copy has taken, if it has ended since the last call.
    pub(crate) fn take_ended_store_copy(&self) -> Option<Duration> {
        let mut inner = self.inner.lock();
        let began = inner.store_copy_began.take_if(|_| !self.is_copying_store());
        began.map(|began| began.elapsed())
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled.load(Ordering::SeqCst)
    }

    /// Returns at the next change, or after `timeout`.
    pub fn wait(&self, timeout: Duration) {
        let mut inner = self.inner.lock();
        if !inner.is_closed {
            self.changed.wait_for(&mut inner, timeout);
        }
    }

    /// Returns after `time`, or as soon as the applier stops.
    pub fn rest(&self, time: Duration) {
        self.changed
            .wait_while_for(&mut self.inner.lock(), |inner| !inner.is_closed, time);
    }

    pub(crate) fn close(&self) {
        self.inner.lock().is_closed = true;
        self.changed.notify_all();
    }

    /// All that copies of single objects have brought since the daemon started.
    pub fn copied_bytes(&self) -> u64 {
        self.copied_bytes.load(Ordering::Relaxed)
    }
}
