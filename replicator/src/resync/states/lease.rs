//! The right to copy some objects. It lapses for any whose queue is dropped meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use parking_lot::Mutex;
use twinlog_journal::ObjectId;

use super::{Live, QueueStart, SyncStates};
use crate::resync::state::{Continuity, Skip, Spill, Step, back_off};
use crate::{DEFINITIONS, DeleteGuard, Error};

/// Objects share a lease only up to this size, so that an interruption undoes little.
const SHARED_BYTES: u64 = 16 << 20;

/// What one lease may take.
pub struct LeaseLimits<'a> {
    pub objects: usize,
    /// If not, it passes over the parts of a copy of the whole store.
    pub serves_store_copy: bool,
    /// As [`Verifier::bytes_to_copy`](crate::Verifier::bytes_to_copy).
    pub size: &'a dyn Fn(ObjectId) -> Option<u64>,
}

pub struct CopyLease {
    states: Arc<SyncStates>,
    token: u64,
    began: Instant,
    /// Each with its name, and why it is copied.
    pub objects: Vec<(ObjectId, String, String)>,
    pub guard: DeleteGuard,
    /// How many earlier copies have come to nothing.
    pub failures: u32,
    /// Its objects are parts of a copy of the whole store.
    pub is_of_store_copy: bool,
    pub queue_start: QueueStart,
    copied: Mutex<Vec<ObjectId>>,
}

impl CopyLease {
    /// Takes objects that are due for a copy. From here on, their changes are queued.
    pub fn take(states: &Arc<SyncStates>, limits: &LeaseLimits<'_>) -> Result<Option<Self>, Error> {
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
        let mut due = Vec::new();
        for (&id, live) in &mut inner.spills {
            if live.copier.is_none()
                && live.spill.wants_copy(states.settings.auto_repair)
                && let Some(size) = (limits.size)(id)
            {
                live.size_bytes = size;
                if live.not_before.is_none_or(|time| time <= began)
                    && (limits.serves_store_copy || live.spill.step != Step::InStoreCopy)
                {
                    due.push((id, live));
                }
            }
        }
        // The others may be waiting for the definitions. One that has failed goes last.
        due.sort_by_key(|(id, live)| (*id != DEFINITIONS, live.failures > 0));
        let Some((first, live)) = due.first() else {
            return Ok(None);
        };
        // What has failed goes alone, so that it cannot take others with it.
        let is_alone = *first == DEFINITIONS || live.failures > 0;
        let kind = |spill: &Spill| {
            let queue_start = match spill.continuity {
                Continuity::SinceStoreCopy => QueueStart::StoreCopy,
                _ => QueueStart::Lease,
            };
            (
                spill.is_forced,
                spill.step == Step::InStoreCopy,
                queue_start,
            )
        };
        let (is_forced, is_of_store_copy, queue_start) = kind(&live.spill);
        let failures = live.failures;
        let mut objects = Vec::new();
        let mut bytes = 0;
        for (id, live) in due {
            let fits = !is_alone
                && objects.len() < limits.objects
                && bytes + live.size_bytes <= SHARED_BYTES
                && live.failures == 0
                && kind(&live.spill) == (is_forced, is_of_store_copy, queue_start);
            if !objects.is_empty() && !fits {
                continue;
            }
            bytes += live.size_bytes;
            live.lease = Some(token);
            live.copier = Some(token);
            live.has_later_request = false;
            if live.spill.continuity == Continuity::Off {
                live.spill.continuity = Continuity::Partial;
            }
            objects.push((id, live.spill.name.clone(), live.spill.reason.clone()));
        }
        states.measure_copies(inner);
        Ok(Some(Self {
            states: Arc::clone(states),
            token,
            began,
            objects,
            guard: DeleteGuard::unless(is_forced),
            failures,
            is_of_store_copy,
            queue_start,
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
        let Some(id) = self.ids().find(|&id| self.holds(id)) else {
            return Err(Error::Busy("the copy has been overtaken".into()));
        };
        // A small object counts once it is done.
        let mut inner = self.states.inner.lock();
        if let Some(live) = inner
            .spills
            .get_mut(&id)
            .filter(|it| it.size_bytes > SHARED_BYTES)
        {
            live.received_bytes += bytes as u64;
            self.states.measure_copies(&mut inner);
        }
        Ok(())
    }

    fn edit(&self, id: ObjectId, change: impl FnOnce(&mut Live)) {
        let mut inner = self.states.inner.lock();
        if let Some(live) = inner.edit(id).filter(|it| it.lease == Some(self.token)) {
            change(live);
        }
    }

    /// To be called before objects are overwritten, if their changes must not be applied twice.
    pub fn overwrite(&self, ids: &[ObjectId]) -> Result<(), Error> {
        for &id in ids {
            self.edit(id, |live| {
                if live.spill.continuity == Continuity::Contiguous {
                    live.spill.continuity = Continuity::Partial;
                }
            });
        }
        self.states.sync()
    }

    /// The copy is durably in place, and has the changes that `skip` covers.
    pub fn copied(&self, id: ObjectId, skip: &Skip) {
        let mut size = 0;
        self.edit(id, |live| {
            size = live.size_bytes;
            let spill = &mut live.spill;
            spill.step = Step::CatchingUp;
            spill.continuity = Continuity::Contiguous;
            spill.skip = skip.clone();
            live.lease = None;
            live.spill.is_forced = false;
            self.copied.lock().push(id);
        });
        self.states.inner.lock().finished_bytes += size;
    }

    /// Its copy has not been tried, and is due again at once.
    pub fn put_back(&self, id: ObjectId) {
        self.edit(id, |live| live.lease = None);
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

    /// The object is held, and tried again later. One that has been asked for again meanwhile is due at once instead.
    pub fn failed(&self, id: ObjectId, error: &Error) {
        self.edit(id, |live| {
            live.lease = None;
            if live.has_later_request {
                return;
            }
            live.spill.step = Step::Retrying;
            live.spill.reason = format!("its copy has failed: {error}");
            live.has_failed = true;
            live.is_guarded = matches!(error, Error::Guarded(_));
            self.put_off(live);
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
            live.received_bytes = 0;
        }
        self.states.changed.notify_all();
        drop(inner);
        if let Err(error) = self.states.sync() {
            tracing::warn!("{error}");
        }
    }
}
