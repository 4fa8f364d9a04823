//! One store's sync states, as `pg_subscription_rel` has them for a subscription: the objects that are
//! not active, their spill queues, and the flags for the auditor. All of it is kept on the disk.

mod breaks;
mod flags;
mod lease;
mod progress;
mod queues;
mod report;
mod request;
mod waiver;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;
use std::{fs, io};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::watch;
use twinlog_journal::{ObjectId, Sequence};

pub use self::flags::{Flag, FlagCause};
pub use self::lease::{CopyLease, LeaseLimits};
use self::progress::Meter;
pub(crate) use self::queues::Slice;
pub use self::report::Census;
use self::request::StoreResync;
pub use self::request::{QueueStart, Resync, ResyncCause, ResyncScope};
pub use self::waiver::{Waived, Waiver};
use super::queue::{Queue, require_known_format};
use super::state::{Continuity, Skip, Spill, Step};
use crate::history::{BreakKind, StoreHistory};
use crate::state_file::io_error;
use crate::state_table::StateTable;
use crate::{Alarm, Code, Error, Handover, Node, ObjectName, ObjectState, Problems, StoreKind};

pub(crate) struct SyncStatesSettings {
    pub(crate) store: StoreKind,
    /// The group's own.
    pub(crate) directory: PathBuf,
    pub(crate) limit_bytes: u64,
    pub(crate) segment_bytes: u64,
    pub(crate) auto_repair: bool,
}

struct Live {
    spill: Spill,
    queue: Option<Box<Queue>>,
    /// The copy that counts.
    lease: Option<u64>,
    /// The delete guard has stopped its last copy.
    is_guarded: bool,
    /// The copy that is under way, even if its lease has lapsed. No other begins meanwhile.
    copier: Option<u64>,
    /// It has been asked for again since that copy began, so the cause of a failure may be gone.
    has_later_request: bool,
    failures: u32,
    not_before: Option<Instant>,
    /// How many queued changes must be applied before the journal goes on.
    owed: usize,
    /// About what its copy has to bring, and what the one under way has brought.
    size_bytes: u64,
    received_bytes: u64,
    /// A copy has failed since it was last active, so it counts as held until it is active again.
    has_failed: bool,
}

#[derive(Default)]
struct Inner {
    spills: BTreeMap<ObjectId, Live>,
    flags: BTreeMap<ObjectId, Flag>,
    unsaved: BTreeSet<ObjectId>,
    unsaved_flags: BTreeSet<ObjectId>,
    /// Flags that have not been raised again since their audit began.
    being_audited: BTreeSet<ObjectId>,
    unsynced: BTreeSet<ObjectId>,
    /// Their files go once it is recorded that they are worthless.
    stale_queues: Vec<ObjectId>,
    queued_bytes: u64,
    unwritten_bytes: u64,
    /// The sizes of the objects that have been copied while others still await that.
    finished_bytes: u64,
    /// Of a copy of the whole store that goes object by object, until its end has been told.
    store_copy_began: Option<Instant>,
    /// The applier is stopping, so nobody waits.
    is_closed: bool,
}

pub struct SyncStates {
    settings: SyncStatesSettings,
    store_resync: StoreResync,
    inner: Mutex<Inner>,
    /// Spares the reader the lock.
    is_empty: AtomicBool,
    is_catching_up: AtomicBool,
    is_copying_store: AtomicBool,
    has_unfinished_copy: AtomicBool,
    is_whole: AtomicBool,
    drops_changes: AtomicBool,
    /// How many commands are about to divert some object.
    diversions: AtomicU64,
    changed: Condvar,
    /// Whether all is active, and no known change awaits its audit.
    is_settled: AtomicBool,
    /// Wakes the task that reports progress to the primary.
    news: watch::Sender<()>,
    copied_bytes: AtomicU64,
    store_meter: Mutex<Option<Meter>>,
    objects_meter: Mutex<Option<Meter>>,
    /// Each object once for every [`Waiver`] that names it.
    waived: Mutex<Vec<Waived>>,
    spills_file: StateTable<Spill>,
    flags_file: StateTable<Flag>,
    tampered: Alarm,
    held: Alarm,
    held_retry: Alarm,
    spilled: Alarm,
    syncing: Alarm,
    /// Counts what has changed the store, or may have, other than the journal.
    disturbances: AtomicU64,
    history: Option<Arc<StoreHistory>>,
    /// Absent for a clone, which waits for no other group.
    node: Option<Arc<Node>>,
}

impl Inner {
    /// Makes the entry from `new` if the object is active.
    fn enter(&mut self, id: ObjectId, new: Spill) -> &mut Live {
        self.unsaved.insert(id);
        self.spills.entry(id).or_insert_with(|| Live {
            copier: None,
            spill: new,
            queue: None,
            lease: None,
            is_guarded: false,
            has_later_request: false,
            failures: 0,
            not_before: None,
            owed: 0,
            size_bytes: 0,
            received_bytes: 0,
            has_failed: false,
        })
    }

    /// For an object that has just been entered.
    fn live(&mut self, id: ObjectId) -> &mut Live {
        self.edit(id).expect("the lock has been kept since")
    }

    fn edit(&mut self, id: ObjectId) -> Option<&mut Live> {
        let live = self.spills.get_mut(&id)?;
        self.unsaved.insert(id);
        Some(live)
    }

    fn remove(&mut self, id: ObjectId) {
        self.drop_queue(id);
        self.spills.remove(&id);
    }
}

impl SyncStates {
    pub(crate) fn open(
        settings: SyncStatesSettings,
        node: Option<Arc<Node>>,
        history: Option<Arc<StoreHistory>>,
        problems: &Problems,
        news: watch::Sender<()>,
    ) -> Result<Self, Error> {
        let [spills_file, flags_file, store_resync_file, _] =
            (settings.store.state_files()).map(|name| settings.directory.join(name));
        let states = Self {
            spills_file: StateTable::new(spills_file),
            flags_file: StateTable::new(flags_file),
            store_resync: StoreResync::open(store_resync_file)?,
            inner: Mutex::default(),
            is_empty: AtomicBool::new(false),
            is_catching_up: AtomicBool::new(false),
            is_copying_store: AtomicBool::new(false),
            // The last daemon may have left one, and the first review tells.
            has_unfinished_copy: AtomicBool::new(true),
            is_whole: AtomicBool::new(false),
            drops_changes: AtomicBool::new(false),
            diversions: AtomicU64::new(0),
            changed: Condvar::new(),
            is_settled: AtomicBool::new(false),
            news,
            copied_bytes: AtomicU64::new(0),
            store_meter: Mutex::default(),
            objects_meter: Mutex::default(),
            tampered: problems.alarm(Code::BackupChanged),
            waived: Mutex::default(),
            held: problems.alarm(Code::ObjectHeld),
            held_retry: problems.alarm(Code::HeldRetry),
            spilled: problems.alarm(Code::ObjectSpilled),
            syncing: problems.alarm(Code::Syncing),
            disturbances: AtomicU64::new(0),
            history,
            settings,
            node,
        };
        states.load().map(|()| states)
    }

    /// A queue that is not all there is given up.
    fn load(&self) -> Result<(), Error> {
        let inner = &mut *self.inner.lock();
        for (id, flag) in self.flags_file.load()? {
            inner.flags.insert(ObjectId(id), flag);
        }
        for (id, spill) in self.spills_file.load()? {
            inner.enter(ObjectId(id), spill);
        }
        inner.unsaved.clear();
        let queues = fs::read_dir(self.queues_directory()).into_iter();
        for entry in queues.flatten().flatten() {
            let Ok(id) = entry.file_name().to_string_lossy().parse().map(ObjectId) else {
                continue;
            };
            require_known_format(&entry.path())?;
            match inner.spills.get_mut(&id) {
                Some(live) if live.spill.has_stored_queue() => {
                    live.queue = Some(self.new_queue(id))
                }
                _ => inner.stale_queues.push(id),
            }
            inner.with_queue(id, Queue::recover);
        }
        for id in inner.spills.keys().copied().collect::<Vec<_>>() {
            let Live { spill, queue, .. } = &inner.spills[&id];
            let found = queue.as_ref().map_or(0..0, |queue| queue.segments());
            let expected = &spill.segments;
            if !expected.is_empty() && (found.start > expected.start || found.end < expected.end) {
                inner.give_up_queue(id, "a segment of its spill queue is missing");
            }
        }
        self.save(inner)?;
        self.review(inner);
        Ok(())
    }

    pub(crate) fn store(&self) -> StoreKind {
        self.settings.store
    }

    pub fn repairs_unasked(&self) -> bool {
        self.settings.auto_repair
    }

    /// Whether the object's changes go to [`SyncStates::divert`] rather than to the store.
    pub fn diverts(&self, id: ObjectId) -> bool {
        !self.is_empty() && self.inner.lock().spills.contains_key(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Ordering::Relaxed)
    }

    pub fn diverted(&self) -> Vec<ObjectId> {
        self.inner.lock().spills.keys().copied().collect()
    }

    /// Whether a copy of the whole store must leave the object as it is.
    pub fn stays_out(&self, id: ObjectId) -> bool {
        matches!(
            self.state(id),
            Some((ObjectState::Spilling | ObjectState::HeldRetry, _))
        )
    }

    /// Whether another group has yet to apply the entry that gave an object up.
    pub fn awaits(&self, handover: &Handover) -> bool {
        (self.node.as_ref())
            .and_then(|node| node.applied(&handover.group, self.settings.store))
            .is_some_and(|applied| applied < handover.end)
    }

    /// Takes the object out of `active`, as `new` has it. One that is out already stays as it is.
    fn enter(&self, id: ObjectId, new: &Spill) -> MutexGuard<'_, Inner> {
        self.note_break(BreakKind::Resync, id);
        let mut inner = self.inner.lock();
        self.is_empty.store(false, Ordering::Relaxed);
        // Not only at the next save, which a full disk can put off.
        self.is_whole.store(false, Ordering::SeqCst);
        self.drops_changes.store(true, Ordering::SeqCst);
        inner.enter(id, new.clone());
        inner
    }

    /// For an object whose apply has failed. `keeps_queue` if it has every change up to the failed
    /// one, which will be diverted.
    pub fn hold(&self, id: ObjectId, name: String, reason: String, keeps_queue: bool) {
        let new = Spill::new(name, reason, Step::Held, Continuity::Contiguous);
        let mut inner = self.enter(id, &new);
        let spill = &mut inner.live(id).spill;
        if spill.step == Step::CatchingUp {
            spill.step = Step::Held;
            spill.name = new.name;
            spill.reason = new.reason;
            spill.was_held = true;
        }
        if !keeps_queue {
            inner.drop_queue(id);
        }
    }

    /// The changes up to `discarded` are never applied.
    pub(crate) fn spill(
        &self,
        id: ObjectId,
        name: String,
        discarded: Option<Sequence>,
    ) -> Result<(), Error> {
        let reason = "`twinlog spill` was run".into();
        let new = Spill::new(name, reason, Step::Spilling, Continuity::Contiguous);
        let mut inner = self.enter(id, &new);
        if discarded.is_some() {
            inner.drop_queue(id);
        }
        let live = inner.live(id);
        live.spill.step = Step::Spilling;
        live.spill.reason = new.reason;
        live.lease = None;
        // The old queue's files must be gone before a new one is begun.
        if !inner.stale_queues.is_empty() {
            self.save(&mut inner)?;
        }
        if let Some((Live { spill, .. }, last)) = inner.edit(id).zip(discarded) {
            spill.continuity = Continuity::Partial;
            spill.skip = Skip::Through(last, Vec::new());
        }
        Ok(())
    }

    /// Has the queue applied, or else a copy made. `from` covers nothing after `horizon`.
    pub(crate) fn activate(&self, id: ObjectId, from: Option<&Skip>, horizon: Sequence) {
        if let Some(live) = self.inner.lock().edit(id) {
            live.spill.activate(from);
            live.spill.horizon = live.spill.horizon.max(horizon);
            live.lease = live.lease.filter(|_| live.spill.is_syncing());
            live.not_before = None;
        }
    }

    /// Calls off every copy, and has each queue applied that goes on from its object. One that was to be copied is
    /// flagged, so that it is still named, and is compared if the takeover comes to nothing.
    pub(crate) fn apply_queues(&self) {
        for id in self.diverted() {
            let mut inner = self.inner.lock();
            let Some(live) = inner.edit(id) else { continue };
            let was_wrong = matches!(live.spill.step, Step::Wanted | Step::Retrying);
            let reason = format!(
                "{} was not yet copied ({})",
                live.spill.name, live.spill.reason
            );
            live.spill.apply_queue();
            if live.spill.step == Step::CatchingUp {
                live.lease = None;
                drop(inner);
                if was_wrong {
                    self.flag(
                        id,
                        &Flag {
                            reason,
                            cause: FlagCause::Rewrite,
                        },
                    );
                }
            }
        }
    }

    pub fn rename(&self, id: ObjectId, name: String) {
        if let Some(live) = self.inner.lock().edit(id) {
            live.spill.name = name;
        }
    }

    /// Says why an object that awaits a copy cannot have one. It is held until [`Self::unblock`].
    pub fn block(&self, id: ObjectId, reason: String) {
        let mut inner = self.inner.lock();
        if let Some(live) = inner.edit(id).filter(|it| it.spill.wants_copy(true)) {
            live.spill.step = Step::Retrying;
            live.spill.reason = reason;
            live.has_failed = true;
        }
    }

    /// Has the copy of an object tried at once, since what was in its way has gone.
    pub fn unblock(&self, id: ObjectId) {
        if let Some(live) = self.inner.lock().edit(id) {
            live.not_before = None;
            if live.spill.step == Step::Retrying {
                live.spill.step = Step::Wanted;
            }
        }
    }

    /// Carries what is known of an object over to the id that a new primary has for it. Its queue is
    /// given up. The old id stays until it is released.
    pub(crate) fn renumber(&self, pairs: &[(ObjectId, ObjectId)]) {
        // All is read first, since one object's new id may be another's old one.
        let inner = self.inner.lock();
        let mut outdated = Vec::new();
        let mut flags = Vec::new();
        for &(old, new) in pairs {
            if let Some(live) = inner.spills.get(&old) {
                outdated.extend([old, new].map(|id| (id, live.spill.renumbered())));
            }
            flags.extend(inner.flags.get(&old).map(|flag| (new, flag.clone())));
        }
        drop(inner);
        for (id, spill) in outdated {
            self.outdate(id, spill);
        }
        flags.iter().for_each(|(id, flag)| self.flag(*id, flag));
    }

    /// For a copy from another database, whose ids stand for other objects. Only what the operator has spilled stays so.
    /// That goes by name, so it can be done again if the copy is cut short.
    pub fn forget_ids(&self, new: impl Iterator<Item = (ObjectId, ObjectName)>) {
        let inner = &mut *self.inner.lock();
        let spills = inner.spills.values().map(|live| &live.spill);
        let mut spilled: BTreeMap<_, _> = (spills.filter(|spill| spill.step == Step::Spilling))
            .map(|spill| (spill.name.clone(), spill.reason.clone()))
            .collect();
        for id in inner.spills.keys().copied().collect::<Vec<_>>() {
            inner.remove(id);
        }
        for (id, name) in new {
            if let Some((name, reason)) = spilled.remove_entry(&name.to_string()) {
                inner.enter(
                    id,
                    Spill::new(name, reason, Step::Spilling, Continuity::Off),
                );
            }
        }
    }

    /// For an object that is active again, is gone, or has left the namespace.
    pub fn release(&self, id: ObjectId) {
        if !self.is_empty() {
            self.inner.lock().remove(id);
        }
    }

    /// Makes every change so far durable, and shows it.
    pub fn sync(&self) -> Result<(), Error> {
        let mut inner = self.inner.lock();
        for id in std::mem::take(&mut inner.unsynced) {
            let synced = inner.with_queue(id, |queue| queue.sync().map(|()| queue.segments()));
            if let Some(segments) =
                synced.filter(|segments| inner.spills[&id].spill.segments != *segments)
                && let Some(live) = inner.edit(id)
            {
                live.spill.segments = segments;
            }
        }
        self.save(&mut inner)
    }

    fn save(&self, inner: &mut Inner) -> Result<(), Error> {
        if inner.unsaved.is_empty()
            && inner.unsaved_flags.is_empty()
            && inner.stale_queues.is_empty()
        {
            return Ok(());
        }
        // The spills go first: an object that a flag's audit has spilled must not lose both.
        let spill = |id: &ObjectId| (id.0, inner.spills.get(id).map(|live| &live.spill));
        self.spills_file.store(inner.unsaved.iter().map(spill))?;
        inner.unsaved.clear();
        let flag = |id: &ObjectId| (id.0, inner.flags.get(id));
        (self.flags_file).store(inner.unsaved_flags.iter().map(flag))?;
        inner.unsaved_flags.clear();
        while let Some(id) = inner.stale_queues.last() {
            let directory = self.queues_directory().join(id.to_string());
            match fs::remove_dir_all(&directory) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(io_error("remove", &directory, error).into());
                }
                _ => inner.stale_queues.pop(),
            };
        }
        self.review(inner);
        Ok(())
    }
}
