//! The right to copy some objects. It lapses for any whose queue is dropped meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;

use super::{Live, SyncStates};
use crate::resync::state::{Continuity, Skip, Step, back_off};
use crate::{DeleteGuard, Error};

pub struct CopyLease {
    states: Arc<SyncStates>,
    token: u64,
    began: Instant,
    /// Each with its name, and why it is copied.
    pub objects: Vec<(ObjectId, String, String)>,
    pub guard: DeleteGuard,
    /// How many earlier copies have come to nothing.
    pub failures: u32,
    copied: Mutex<Vec<ObjectId>>,
}

impl CopyLease {
    /// Takes objects that are due for a copy. From here on, their changes are queued.
    pub fn take(states: &Arc<SyncStates>, most: usize) -> Result<Option<Self>, Error> {
        static NEXT_TOKEN: AtomicU64 = AtomicU64::new(0);
        let token = NEXT_TOKEN.fetch_add(1, Ordering::Relaxed);
        let began = Instant::now();
        let inner = &mut *states.inner.lock();
        for (&id, Live { spill, .. }) in &mut inner.spills {
            if !spill.after.is_empty()
                && !spill.after.iter().any(|handover| states.awaits(handover))
            {
                spill.after = Vec::new();
                spill.reason = "it has moved here from another journal".into();
                inner.unsaved.insert(id);
            }
        }
        // That also removes the files of an earlier queue.
        states.save(inner)?;
        let is_due = |live: &Live| {
            live.copier.is_none()
                && live.spill.wants_copy(states.settings.auto_repair)
                && live.not_before.is_none_or(|time| time <= began)
        };
        let mut objects = Vec::new();
        let mut guard = DeleteGuard::Off;
        let mut failures = 0;
        // One that has failed goes last and alone, so that it cannot take others with it.
        let is_fresh = |live: &Live| is_due(live) && live.failures == 0;
        let has_fresh = inner.spills.values().any(is_fresh);
        let is_chosen = |live: &Live| is_fresh(live) || (is_due(live) && !has_fresh);
        let chosen = inner.spills.iter_mut().filter(|(_, live)| is_chosen(live));
        for (&id, live) in chosen.take(if has_fresh { most } else { 1 }) {
            live.lease = Some(token);
            live.copier = Some(token);
            failures = failures.max(live.failures);
            if live.spill.continuity == Continuity::Off {
                live.spill.continuity = Continuity::Partial;
            }
            if !live.spill.is_forced {
                guard = DeleteGuard::On;
            }
            objects.push((id, live.spill.name.clone(), live.spill.reason.clone()));
        }
        if objects.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            states: Arc::clone(states),
            token,
            began,
            objects,
            guard,
            failures,
            copied: Mutex::default(),
        }))
    }

    pub fn ids(&self) -> impl Iterator<Item = ObjectId> + Clone {
        self.objects.iter().map(|(id, ..)| *id)
    }

    pub fn holds(&self, id: ObjectId) -> bool {
        let inner = self.states.inner.lock();
        inner.spills.get(&id).and_then(|live| live.lease) == Some(self.token)
    }

    /// Fails once the copy is of no more use.
    pub fn count_bytes(&self, bytes: usize) -> Result<(), Error> {
        self.states
            .copied_bytes
            .fetch_add(bytes as u64, Ordering::Relaxed);
        if self.ids().any(|id| self.holds(id)) {
            Ok(())
        } else {
            Err(Error::Busy("the copy has been overtaken".into()))
        }
    }

    fn edit(&self, id: ObjectId, change: impl FnOnce(&mut Live)) {
        let mut inner = self.states.inner.lock();
        if let Some(live) = inner.edit(id).filter(|it| it.lease == Some(self.token)) {
            change(live);
        }
    }

    /// To be called before an object is overwritten, if its changes must not be applied twice.
    pub fn overwrite(&self, id: ObjectId) -> Result<(), Error> {
        self.edit(id, |live| live.spill.continuity = Continuity::Partial);
        self.states.sync()
    }

    /// The copy is durably in place, and has the changes that `skip` covers.
    pub fn copied(&self, id: ObjectId, skip: &Skip) {
        self.edit(id, |live| {
            let spill = &mut live.spill;
            spill.step = Step::CatchingUp;
            spill.continuity = Continuity::Contiguous;
            spill.skip = skip.clone();
            live.lease = None;
            live.spill.is_forced = false;
            self.copied.lock().push(id);
        });
    }

    pub fn has_copied(&self, id: ObjectId) -> bool {
        self.copied.lock().contains(&id)
    }

    /// Has a held object's queue tried again, in place of a copy. False if it is not held.
    pub fn replay(&self, id: ObjectId) -> Result<bool, Error> {
        let mut outcome = Ok(false);
        self.edit(id, |live| match live.spill.continuity {
            _ if !live.spill.was_held => {}
            Continuity::Contiguous => {
                self.put_off(live);
                live.spill.step = Step::CatchingUp;
                live.lease = None;
                outcome = Ok(true);
            }
            _ => {
                outcome = Err(Error::Guarded(
                    "its queue is lost, and a copy would replace its rows with the primary's. If \
                     that is right, run `twinlog resync` on it with --force"
                        .into(),
                ))
            }
        });
        outcome
    }

    /// The object is held, and tried again later.
    pub fn failed(&self, id: ObjectId, error: &Error) {
        self.edit(id, |live| {
            live.spill.step = Step::Retrying;
            live.spill.reason = format!("its copy has failed: {error}");
            live.is_guarded = matches!(error, Error::Guarded(_));
            self.put_off(live);
            live.lease = None;
        });
    }

    fn put_off(&self, live: &mut Live) {
        live.failures += 1;
        live.not_before = Some(Instant::now() + back_off(live.failures, self.began.elapsed()));
    }
}

impl Drop for CopyLease {
    /// What is neither copied nor failed was cut short, as by a lost link.
    fn drop(&mut self) {
        let mut inner = self.states.inner.lock();
        for id in self.ids() {
            let live = inner.spills.get_mut(&id);
            let Some(live) = live.filter(|live| live.copier == Some(self.token)) else {
                continue;
            };
            let is_overtaken = live.spill.step == Step::Retrying
                && live.not_before.is_none_or(|time| time <= self.began);
            if live.lease.take().is_some() || is_overtaken {
                self.put_off(live);
            }
            live.copier = None;
        }
        self.states.changed.notify_all();
        drop(inner);
        if let Err(error) = self.states.sync() {
            tracing::warn!("{error}");
        }
    }
}
