//! The one way to ask for a resync, whatever its scope and whoever asks.

use std::path::PathBuf;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twinlog_journal::ObjectId;

use super::{SyncStates, Waived};
use crate::history::BreakKind;
use crate::resync::state::{Continuity, Spill, Step};
use crate::{DEFINITIONS, DeleteGuard, Error, Handover, state_file};

pub struct Resync {
    pub scope: ResyncScope,
    pub cause: ResyncCause,
    pub guard: DeleteGuard,
}

pub enum ResyncScope {
    /// It is copied beside apply, while its changes go to its spill queue.
    Object { id: ObjectId, name: String },
    /// What belongs to no one object, such as a database's schema.
    Definitions,
    /// Apply stops until all that differs is copied.
    Store,
}

/// Each text is the reason that `twinlog objects` shows.
#[derive(Clone)]
pub enum ResyncCause {
    /// The backup's copy is, or may be, wrong. An object's queue is kept, in case the copy is called off.
    Differs(String),
    /// The journal itself has made the copy stale. What the operator has spilled stays so.
    Outdated(String),
    /// The object's journaling starts, once other groups have applied these entries.
    Joined(Vec<Handover>),
    /// A copy of the whole store has had to leave the object as it was.
    LeftOut(String),
    /// The whole store is copied, object by object. What the operator has spilled stays so.
    StoreCopy(QueueStart),
}

/// From when an object that awaits its part of a copy of the whole store has its changes queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueStart {
    /// When its own copy begins, whose snapshot must then see every earlier commit.
    Lease,
    /// At once. Commits can then go on waiting, unseen by any snapshot, until the backup has all of the store.
    StoreCopy,
}

impl Resync {
    /// The delete guard is on, unless the journal explains what the copy removes.
    pub fn new(scope: ResyncScope, cause: ResyncCause) -> Self {
        let guard = match cause {
            ResyncCause::Outdated(_) => DeleteGuard::Off,
            _ => DeleteGuard::On,
        };
        Self {
            scope,
            cause,
            guard,
        }
    }

    pub fn of_object(id: ObjectId, name: impl ToString, cause: ResyncCause) -> Self {
        let name = name.to_string();
        let scope = match id {
            DEFINITIONS => ResyncScope::Definitions,
            _ => ResyncScope::Object { id, name },
        };
        Self::new(scope, cause)
    }

    #[must_use]
    pub fn guarded(self, guard: DeleteGuard) -> Self {
        Self { guard, ..self }
    }
}

/// How a resync of the whole store stands with the delete guard. A later request can only raise it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Permission {
    Guarded,
    /// The journal explains what the copy removes.
    Explained,
    /// It also overrules a refusal.
    Forced,
}

/// The request for the whole store, if there is one. The file says only that it exists. After a restart the
/// guard is on again, since the primary may have lost its data meanwhile.
pub(super) struct StoreResync {
    file: PathBuf,
    pending: Mutex<Option<Permission>>,
}

impl StoreResync {
    pub(super) fn open(file: PathBuf) -> Result<Self, Error> {
        let pending = Mutex::new(state_file::load(&file)?.map(|()| Permission::Guarded));
        Ok(Self { file, pending })
    }

    fn request(&self, guard: DeleteGuard) {
        let mut pending = self.pending.lock();
        *pending = pending.max(Some(match guard {
            DeleteGuard::On => Permission::Guarded,
            DeleteGuard::Off => Permission::Forced,
        }));
        // It goes on from memory, because the resync may be what frees the disk.
        if let Err(error) = state_file::save(&self.file, &()) {
            tracing::warn!("{error}");
        }
    }
}

impl SyncStates {
    /// It is durable after the next [`Self::sync`]. Whoever is not the applier asks through
    /// [`StoreApplier::resync`](crate::StoreApplier::resync), which keeps the workers out of the way.
    pub fn request(
        &self,
        Resync {
            scope,
            cause,
            guard,
        }: Resync,
    ) {
        let (id, name) = match scope {
            ResyncScope::Object { id, name } => (id, name),
            ResyncScope::Definitions => (DEFINITIONS, "the schema".into()),
            ResyncScope::Store => {
                self.note_break(BreakKind::Resync, DEFINITIONS);
                return self.store_resync.request(guard);
            }
        };
        let is_unverified = || {
            self.flags()
                .get(&id)
                .is_some_and(|flag| flag.cause.calls_for_verification())
        };
        if id == DEFINITIONS && matches!(cause, ResyncCause::Differs(_)) && is_unverified() {
            self.note_break(BreakKind::WrongDefinitions, id);
        }
        let is_forced = guard == DeleteGuard::Off;
        let wanted = |reason, continuity| Spill {
            is_forced,
            ..Spill::new(name, reason, Step::Wanted, continuity)
        };
        match cause {
            ResyncCause::Differs(reason) => {
                self.copy_again(id, wanted(reason, Continuity::Contiguous))
            }
            ResyncCause::Outdated(reason) => self.outdate(id, wanted(reason, Continuity::Off)),
            ResyncCause::LeftOut(reason) => self.begin_anew(id, wanted(reason, Continuity::Off)),
            ResyncCause::StoreCopy(queue_start) => {
                let reason = format!("all {} are being copied", self.store().objects());
                let mut new = wanted(reason, Continuity::Off);
                new.step = Step::InStoreCopy;
                if self.stays_out(id) {
                    self.enter(id, &new).drop_queue(id);
                } else {
                    if queue_start == QueueStart::StoreCopy {
                        new.continuity = Continuity::SinceStoreCopy;
                    }
                    self.begin_anew(id, new);
                }
            }
            ResyncCause::Joined(mut after) => {
                after.retain(|handover| self.awaits(handover));
                let reason = match after.first() {
                    Some(Handover { group, .. }) => {
                        format!("group {group} has yet to apply the end of its journaling there")
                    }
                    None => "its journaling has started".into(),
                };
                let mut new = wanted(reason, Continuity::Off);
                new.after = after;
                self.begin_anew(id, new);
            }
        }
    }

    fn copy_again(&self, id: ObjectId, new: Spill) {
        let mut inner = self.enter(id, &new);
        let live = inner.live(id);
        if live.spill.step != Step::Held && live.spill.after.is_empty() {
            live.spill.reason = new.reason;
        }
        if !live.spill.is_syncing() {
            live.spill.step = Step::Wanted;
        }
        live.not_before = None;
        live.has_later_request = true;
        if new.is_forced {
            // A copy that is under way still has its guard on.
            live.spill.is_forced = true;
            live.lease = None;
        }
    }

    pub(super) fn outdate(&self, id: ObjectId, mut new: Spill) {
        let mut inner = self.enter(id, &new);
        inner.drop_queue(id);
        let spill = &mut inner.live(id).spill;
        spill.name = new.name;
        new.after.retain(|handover| !spill.after.contains(handover));
        spill.after.append(&mut new.after);
        if new.step == Step::Spilling {
            spill.step = Step::Spilling;
        }
        // The journal explains only this change, and not what a copy of the whole store makes up for.
        if spill.step != Step::InStoreCopy {
            spill.reason = new.reason;
            spill.is_forced |= new.is_forced;
        }
    }

    /// Forgets the object's queue, and whatever state it was in.
    fn begin_anew(&self, id: ObjectId, new: Spill) {
        let mut inner = self.enter(id, &new);
        inner.drop_queue(id);
        inner.live(id).spill = new;
    }

    /// For a need that the applier has found itself. Nothing is stored: it would find it again after a
    /// restart, unless the cause is gone.
    pub(crate) fn note_store_resync(&self, guard: DeleteGuard) {
        self.note_break(BreakKind::Resync, DEFINITIONS);
        let mut pending = self.store_resync.pending.lock();
        *pending = pending.max(Some(match guard {
            DeleteGuard::On => Permission::Guarded,
            DeleteGuard::Off => Permission::Explained,
        }));
    }

    /// The guard for the store's resync, if one is requested.
    pub(crate) fn store_resync(&self) -> Option<DeleteGuard> {
        let permission = (*self.store_resync.pending.lock())?;
        Some(DeleteGuard::unless(permission > Permission::Guarded))
    }

    pub(crate) fn is_store_resync_forced(&self) -> bool {
        *self.store_resync.pending.lock() == Some(Permission::Forced)
    }

    /// The request then lasts only for as long as the daemon runs.
    pub(crate) fn forget_stored_resync(&self) -> Result<(), Error> {
        let file = &self.store_resync.file;
        Ok(state_file::remove(&file.with_file_name("."), [file])?)
    }

    /// Puts the guard back on a request that is still there.
    pub(super) fn withdraw_force(&self, copy: Waived) {
        if let Waived::Object(id) = copy {
            if let Some(live) = self.inner.lock().edit(id) {
                live.spill.is_forced = false;
            }
            return;
        }
        let mut pending = self.store_resync.pending.lock();
        if *pending == Some(Permission::Forced) {
            *pending = Some(Permission::Guarded);
        }
    }

    /// To be called once the copy is adopted.
    pub(crate) fn end_store_resync(&self) -> Result<(), Error> {
        let mut pending = self.store_resync.pending.lock();
        *pending = None;
        self.forget_stored_resync()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use twinlog_journal::Epoch;

    use super::*;
    use crate::resync::SyncStatesSettings;
    use crate::{CopyLease, Key, LeaseLimits, Node, Peer, Problems, StoreKind};

    fn start(directory: &Path) -> SyncStates {
        let key = Key::parse(Key::generate().unwrap().as_bytes()).unwrap();
        let primary = Peer {
            name: "alpha".into(),
            address: String::new(),
        };
        let node = Node::new("beta".into(), key, Epoch::first("alpha"), primary, [0; 32]);
        let settings = SyncStatesSettings {
            store: StoreKind::Files,
            directory: directory.into(),
            limit_bytes: 1 << 20,
            segment_bytes: 1 << 20,
            auto_repair: true,
        };
        let problems = Problems::of_node("beta");
        SyncStates::open(
            settings,
            Some(Arc::new(node)),
            None,
            &problems,
            Default::default(),
        )
        .unwrap()
    }

    #[test]
    fn a_request_is_not_answered_with_the_failure_of_a_copy_that_began_before_it() {
        let directory = tempfile::tempdir().unwrap();
        let states = Arc::new(start(directory.path()));
        let id = ObjectId(1);
        let request = || {
            states.request(Resync::of_object(
                id,
                "one",
                ResyncCause::Differs("asked".into()),
            ))
        };
        let limits = LeaseLimits {
            objects: 1,
            serves_store_copy: true,
            size: &|_| Some(0),
        };
        let lease = || CopyLease::take(&states, &limits).unwrap().unwrap();
        let failure = Error::Busy("no".into());
        request();
        let earlier = lease();
        request();
        earlier.failed(id, &failure);
        drop(earlier);
        assert!(states.outcome(id).is_none());
        lease().failed(id, &failure);
        assert!(matches!(states.outcome(id), Some(Err(_))));
    }

    #[test]
    fn a_request_for_the_store_outlasts_a_restart_but_no_permission_to_delete_does() {
        let directory = tempfile::tempdir().unwrap();
        let restart = || start(directory.path());
        let states = restart();
        states.note_store_resync(DeleteGuard::Off);
        assert_eq!(states.store_resync(), Some(DeleteGuard::Off));
        assert_eq!(restart().store_resync(), None);

        let cause = ResyncCause::Differs("an audit".into());
        states.request(Resync::new(ResyncScope::Store, cause).guarded(DeleteGuard::Off));
        states.note_store_resync(DeleteGuard::On);
        assert!(states.is_store_resync_forced());
        assert_eq!(restart().store_resync(), Some(DeleteGuard::On));

        states.end_store_resync().unwrap();
        assert_eq!(states.store_resync(), None);
        assert_eq!(restart().store_resync(), None);
    }
}
