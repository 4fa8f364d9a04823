//! Keeps the spills, their queues and the flags for the auditor, in memory and on the disk.

mod claim;
mod flags;
mod queues;
mod report;
mod waiver;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;
use std::{fs, io};

use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;
use twinlog_journal::{ObjectId, Sequence, StoreKind};

pub use self::claim::Claim;
pub use self::flags::{Flag, FlagCause};
pub(crate) use self::queues::Slice;
pub use self::report::Census;
use super::queue::{Queue, require_known_format};
use super::state::{Continuity, Skip, Spill, Step};
use crate::state_file::io_error;
use crate::state_table::StateTable;
use crate::{Alarm, Brake, Code, Error, Handover, Node, ObjectState, Problems};

pub(crate) struct RosterSettings {
    pub(crate) store: StoreKind,
    /// The group's own.
    pub(crate) directory: PathBuf,
    pub(crate) limit_bytes: u64,
    pub(crate) segment_bytes: u64,
    pub(crate) auto_repair: bool,
}

/// A store's spills, flags and queues, within its group's directory.
pub(crate) fn state_files(store: StoreKind) -> [String; 3] {
    let store = store.objects();
    [
        format!("{store}-states.redb"),
        format!("{store}-flags.redb"),
        format!("spill/{store}"),
    ]
}

struct Live {
    spill: Spill,
    queue: Option<Box<Queue>>,
    /// The copy that counts.
    claim: Option<u64>,
    /// The brake has stopped its last copy.
    is_braked: bool,
    /// The copy that is under way, even if its claim has lapsed. No other begins meanwhile.
    copier: Option<u64>,
    failures: u32,
    not_before: Option<Instant>,
    /// How many queued changes must be applied before the journal goes on.
    owed: usize,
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
    /// The lane is stopping, so nobody waits.
    is_closed: bool,
}

pub struct Roster {
    settings: RosterSettings,
    inner: Mutex<Inner>,
    /// Spares the reader the lock.
    is_empty: AtomicBool,
    is_catching_up: AtomicBool,
    changed: Condvar,
    /// Whether all is active, and no known change awaits its audit.
    is_settled: AtomicBool,
    /// Has the primary told.
    news: watch::Sender<()>,
    copied_bytes: AtomicU64,
    /// Each object once for every [`waiver::Waiver`] that names it.
    waived: Mutex<Vec<ObjectId>>,
    spills_file: StateTable<Spill>,
    flags_file: StateTable<Flag>,
    tampered: Alarm,
    held: Alarm,
    held_retry: Alarm,
    spilled: Alarm,
    syncing: Alarm,
    node: Arc<Node>,
}

impl Inner {
    /// Makes the entry from `new` if the object is active.
    fn enter(&mut self, id: ObjectId, new: Spill) -> &mut Live {
        self.unsaved.insert(id);
        self.spills.entry(id).or_insert_with(|| Live {
            copier: None,
            spill: new,
            queue: None,
            claim: None,
            is_braked: false,
            failures: 0,
            not_before: None,
            owed: 0,
        })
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

impl Roster {
    pub(crate) fn open(
        settings: RosterSettings,
        node: Arc<Node>,
        problems: &Problems,
        news: watch::Sender<()>,
    ) -> Result<Self, Error> {
        let [spills_file, flags_file, _] =
            state_files(settings.store).map(|name| settings.directory.join(name));
        let roster = Self {
            spills_file: StateTable::new(spills_file),
            flags_file: StateTable::new(flags_file),
            inner: Mutex::default(),
            is_empty: AtomicBool::new(false),
            is_catching_up: AtomicBool::new(false),
            changed: Condvar::new(),
            is_settled: AtomicBool::new(false),
            news,
            copied_bytes: AtomicU64::new(0),
            tampered: problems.alarm(Code::BackupChanged),
            waived: Mutex::default(),
            held: problems.alarm(Code::ObjectHeld),
            held_retry: problems.alarm(Code::HeldRetry),
            spilled: problems.alarm(Code::ObjectSpilled),
            syncing: problems.alarm(Code::Syncing),
            settings,
            node,
        };
        let mut inner = roster.inner.lock();
        inner.flags.extend(
            roster
                .flags_file
                .load()?
                .into_iter()
                .map(|(id, flag)| (ObjectId(id), flag)),
        );
        for (id, spill) in roster.spills_file.load()? {
            inner.enter(ObjectId(id), spill);
        }
        inner.unsaved.clear();
        for entry in fs::read_dir(roster.queues_directory())
            .into_iter()
            .flatten()
            .flatten()
        {
            let Some(id) = entry
                .file_name()
                .to_str()
                .and_then(|name| name.parse().ok())
                .map(ObjectId)
            else {
                continue;
            };
            require_known_format(&entry.path())?;
            match inner
                .spills
                .get_mut(&id)
                .filter(|live| live.spill.has_stored_queue())
            {
                Some(live) => live.queue = Some(roster.new_queue(id)),
                None => inner.stale_queues.push(id),
            }
            inner.with_queue(id, Queue::recover);
        }
        let lacks_segments = |Live { spill, queue, .. }: &Live| {
            let found = queue.as_ref().map_or(0..0, |queue| queue.segments());
            !spill.segments.is_empty()
                && (found.start > spill.segments.start || found.end < spill.segments.end)
        };
        for id in inner
            .spills
            .iter()
            .filter(|(_, live)| lacks_segments(live))
            .map(|(&id, _)| id)
            .collect::<Vec<_>>()
        {
            inner.give_up_queue(id, "a segment of its spill queue is missing");
        }
        roster.save(&mut inner)?;
        roster.review(&inner);
        drop(inner);
        Ok(roster)
    }

    pub fn repairs_unasked(&self) -> bool {
        self.settings.auto_repair
    }

    /// Whether the object's changes go to [`Roster::divert`] rather than to the store.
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
        self.node
            .applied(&handover.group, self.settings.store)
            .is_some_and(|applied| applied < handover.end)
    }

    fn enter(&self, id: ObjectId, new: Spill, change: impl FnOnce(&mut Inner, Spill)) {
        let mut inner = self.inner.lock();
        self.is_empty.store(false, Ordering::Relaxed);
        inner.enter(id, new.clone());
        change(&mut inner, new);
    }

    /// For an object whose apply has failed. `keeps_queue` if it has every change up to the failed
    /// one, which will be diverted.
    pub fn hold(&self, id: ObjectId, name: String, reason: String, keeps_queue: bool) {
        self.enter(
            id,
            Spill::new(name, reason, Step::Held, Continuity::Whole),
            |inner, new| {
                if let Some(Live { spill, .. }) = inner
                    .edit(id)
                    .filter(|live| live.spill.step == Step::CatchingUp)
                {
                    spill.step = Step::Held;
                    spill.name = new.name;
                    spill.reason = new.reason;
                    spill.was_held = true;
                }
                if !keeps_queue {
                    inner.drop_queue(id);
                }
            },
        );
    }

    /// For an object that the journal itself has made stale. One that the operator has spilled stays so.
    pub fn outdate(&self, id: ObjectId, name: String, reason: String) {
        self.enter(
            id,
            Spill::new(name, reason, Step::Wanted, Continuity::Off),
            |inner, new| {
                inner.drop_queue(id);
                if let Some(Live { spill, .. }) = inner.edit(id) {
                    spill.name = new.name;
                    spill.reason = new.reason;
                    spill.is_forced = true;
                }
            },
        );
    }

    /// For an object whose journaling starts.
    pub fn start(&self, id: ObjectId, name: String, mut after: Vec<Handover>) {
        after.retain(|handover| self.awaits(handover));
        let reason = match after.first() {
            Some(Handover { group, .. }) => {
                format!("group {group} has yet to apply the end of its journaling there")
            }
            None => "its journaling has started".into(),
        };
        let new = Spill {
            after,
            ..Spill::new(name, reason, Step::Wanted, Continuity::Off)
        };
        self.begin_anew(id, new);
    }

    /// For an object that a copy of the whole store has had to leave as it was.
    pub fn copy_later(&self, id: ObjectId, name: String, reason: String) {
        self.begin_anew(id, Spill::new(name, reason, Step::Wanted, Continuity::Off));
    }

    /// Forgets the object's queue, and whatever state it was in.
    fn begin_anew(&self, id: ObjectId, new: Spill) {
        self.enter(id, new, |inner, new| {
            inner.drop_queue(id);
            if let Some(live) = inner.edit(id) {
                live.spill = new;
            }
        });
    }

    /// The changes up to `discarded` are never applied.
    pub(crate) fn spill(
        &self,
        id: ObjectId,
        name: String,
        discarded: Option<Sequence>,
    ) -> Result<(), Error> {
        let new = Spill::new(
            name,
            "`twinlog spill` was run".into(),
            Step::Spilling,
            Continuity::Whole,
        );
        self.enter(id, new, |inner, new| {
            if discarded.is_some() {
                inner.drop_queue(id);
            }
            if let Some(live) = inner.edit(id) {
                live.spill.step = Step::Spilling;
                live.spill.reason = new.reason;
                live.claim = None;
            }
        });
        let mut inner = self.inner.lock();
        if !inner.stale_queues.is_empty() {
            self.save(&mut inner)?;
        }
        if let Some((Live { spill, .. }, last)) = inner.edit(id).zip(discarded) {
            spill.continuity = Continuity::Partial;
            spill.skip = Skip::Through(last, Vec::new());
        }
        Ok(())
    }

    pub(crate) fn resync(&self, id: ObjectId, name: String, reason: &str, brake: Brake) {
        self.enter(
            id,
            Spill::new(name, reason.into(), Step::Wanted, Continuity::Whole),
            |inner, new| {
                if let Some(live) = inner.edit(id) {
                    if live.spill.step != Step::Held && live.spill.after.is_empty() {
                        live.spill.reason = new.reason;
                    }
                    live.spill.step = Step::Wanted;
                    live.not_before = None;
                    if brake == Brake::Off {
                        live.spill.is_forced = true;
                        live.claim = None;
                    }
                }
            },
        );
    }

    /// Has the queue applied, or else a copy made. `from` covers nothing after `horizon`.
    pub(crate) fn activate(&self, id: ObjectId, from: Option<&Skip>, horizon: Sequence) {
        if let Some(live) = self.inner.lock().edit(id) {
            live.spill.activate(from);
            live.spill.horizon = live.spill.horizon.max(horizon);
            live.claim = live.claim.filter(|_| live.spill.step == Step::Wanted);
            live.not_before = None;
        }
    }

    pub fn rename(&self, id: ObjectId, name: String) {
        if let Some(live) = self.inner.lock().edit(id) {
            live.spill.name = name;
        }
    }

    /// Carries what is known of an object over to the id that a new primary has for it. Its queue is
    /// given up. The old id stays until it is released.
    pub(crate) fn renumber(&self, pairs: &[(ObjectId, ObjectId)]) {
        let inner = self.inner.lock();
        let name = |id| Some(inner.spills.get(id)?.spill.name.clone());
        let known: Vec<_> = pairs
            .iter()
            .map(|(old, new)| (*old, *new, name(old), inner.flags.get(old).cloned()))
            .collect();
        drop(inner);
        for (old, new, name, flag) in known {
            for (id, name) in name.iter().flat_map(|name| [(old, name), (new, name)]) {
                self.outdate(
                    id,
                    name.clone(),
                    "another node has become the primary".into(),
                );
            }
            flag.iter().for_each(|flag| self.flag(new, flag));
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
        self.spills_file.store(
            inner
                .unsaved
                .iter()
                .map(|id| (id.0, inner.spills.get(id).map(|live| &live.spill))),
        )?;
        inner.unsaved.clear();
        self.flags_file.store(
            inner
                .unsaved_flags
                .iter()
                .map(|id| (id.0, inner.flags.get(id))),
        )?;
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
