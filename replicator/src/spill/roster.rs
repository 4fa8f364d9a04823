//! Keeps the spills, their queues and the flags for the auditor, in memory and on the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use twinlog_journal::{ObjectId, Sequence, StoreKind};

use super::queue::{Bookmark, Queue, Spilled};
use super::state::{Continuity, Skip, Spill, Step};
use crate::state_file::io_error;
use crate::state_table::StateTable;
use crate::{Alarm, Brake, Code, Error, Handover, Node, ObjectState, Problems, first_few};

/// Bounds the memory of changes that wait to be written.
const UNWRITTEN_BYTES: u64 = 4 << 20;
const SLICE_BYTES: u64 = 1 << 20;

pub(crate) struct RosterSettings {
    pub(crate) store: StoreKind,
    /// The group's own.
    pub(crate) directory: PathBuf,
    pub(crate) limit_bytes: u64,
    pub(crate) segment_bytes: u64,
    pub(crate) auto_repair: bool,
}

/// A call for an audit. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flag {
    pub reason: String,
    /// Someone else is known to have changed the object. Otherwise it is a precaution.
    pub is_changed: bool,
}

pub(super) struct Live {
    pub(super) spill: Spill,
    queue: Option<Box<Queue>>,
    /// The copy that counts.
    pub(super) claim: Option<u64>,
    pub(super) brake: Brake,
    /// The brake has stopped its last copy.
    pub(super) is_braked: bool,
    /// The copy that is under way, even if its claim has lapsed. No other begins meanwhile.
    pub(super) copier: Option<u64>,
    pub(super) failures: u32,
    pub(super) not_before: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Inner {
    pub(super) spills: BTreeMap<ObjectId, Live>,
    flags: BTreeMap<ObjectId, Flag>,
    pub(super) unsaved: BTreeSet<ObjectId>,
    unsaved_flags: BTreeSet<ObjectId>,
    /// Flags that have not been raised again since their audit began.
    being_audited: BTreeSet<ObjectId>,
    unsynced: BTreeSet<ObjectId>,
    /// Their files go once it is recorded that they are worthless.
    stale_queues: Vec<ObjectId>,
    queued_bytes: u64,
    unwritten_bytes: u64,
}

/// What is next in an object's queue.
pub(crate) enum Slice {
    Changes(Vec<Spilled>, Passed),
    Drained,
}

pub(crate) struct Passed(Bookmark);

pub struct Roster {
    pub(super) settings: RosterSettings,
    node: Arc<Node>,
    pub(super) inner: Mutex<Inner>,
    /// Spares the reader the lock.
    is_empty: AtomicBool,
    is_catching_up: AtomicBool,
    pub(super) changed: Condvar,
    /// Whether all is active, and no known change awaits its repair.
    is_settled: AtomicBool,
    /// Has the primary told.
    news: watch::Sender<()>,
    pub(super) copied_bytes: AtomicU64,
    spills_file: StateTable<Spill>,
    flags_file: StateTable<Flag>,
    tampered: Alarm,
    held: Alarm,
    held_retry: Alarm,
    spilled: Alarm,
    syncing: Alarm,
}

impl Inner {
    /// The flag of an object that is on its way back waits until it can be audited.
    fn due_flags(&self) -> impl Iterator<Item = (&ObjectId, &Flag)> {
        let is_due = |id| {
            self.spills
                .get(id)
                .is_none_or(|live| live.spill.state() == ObjectState::Held)
        };
        self.flags.iter().filter(move |(id, _)| is_due(*id))
    }

    /// Makes the entry from `new` if the object is active.
    fn enter(&mut self, id: ObjectId, new: Spill) -> &mut Live {
        self.unsaved.insert(id);
        self.spills.entry(id).or_insert_with(|| Live {
            copier: None,
            spill: new,
            queue: None,
            claim: None,
            brake: Brake::On,
            is_braked: false,
            failures: 0,
            not_before: None,
        })
    }

    pub(super) fn edit(&mut self, id: ObjectId) -> Option<&mut Live> {
        let live = self.spills.get_mut(&id)?;
        self.unsaved.insert(id);
        Some(live)
    }

    /// A copy that is under way relied on it, and so is void too.
    fn drop_queue(&mut self, id: ObjectId) {
        let Some(live) = self.edit(id) else { return };
        live.spill.lose_queue();
        live.claim = None;
        if let Some(queue) = live.queue.take() {
            self.queued_bytes = self.queued_bytes.saturating_sub(queue.bytes());
            self.stale_queues.push(id);
        }
    }

    fn remove(&mut self, id: ObjectId) {
        self.drop_queue(id);
        self.spills.remove(&id);
    }

    /// A queue that fails is given up. `None` then, or if there is none.
    fn with_queue<T>(
        &mut self,
        id: ObjectId,
        work: impl FnOnce(&mut Queue) -> io::Result<T>,
    ) -> Option<T> {
        let live = self.spills.get_mut(&id)?;
        let queue = live.queue.as_mut()?;
        let (before, done) = (queue.bytes(), work(queue));
        self.queued_bytes = (self.queued_bytes + queue.bytes()).saturating_sub(before);
        done.inspect_err(|error| {
            self.give_up_queue(id, &format!("its spill queue failed ({error})"))
        })
        .ok()
    }

    fn give_up_queue(&mut self, id: ObjectId, cause: &str) {
        let was_copying = self
            .spills
            .get(&id)
            .is_some_and(|live| live.claim.is_some());
        self.drop_queue(id);
        if let Some(Live { spill, .. }) = self.edit(id) {
            spill.reason = format!("{cause}, so it needs a copy");
            if was_copying {
                spill.step = Step::Retrying;
            }
            tracing::warn!("{}: {}", spill.name, spill.reason);
        }
    }
}

impl Roster {
    pub(crate) fn open(
        settings: RosterSettings,
        node: Arc<Node>,
        problems: &Problems,
        news: watch::Sender<()>,
    ) -> Result<Self, Error> {
        let file = |name| {
            settings
                .directory
                .join(format!("{}-{name}.redb", settings.store.objects()))
        };
        let roster = Self {
            spills_file: StateTable::new(file("states")),
            flags_file: StateTable::new(file("flags")),
            inner: Mutex::default(),
            is_empty: AtomicBool::new(false),
            is_catching_up: AtomicBool::new(false),
            changed: Condvar::new(),
            is_settled: AtomicBool::new(false),
            news,
            copied_bytes: AtomicU64::new(0),
            tampered: problems.alarm(Code::BackupChanged),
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
            match inner
                .spills
                .get_mut(&id)
                .filter(|live| live.spill.continuity != Continuity::Off)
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
        for id in Vec::from_iter(
            inner
                .spills
                .iter()
                .filter(|(_, live)| lacks_segments(live))
                .map(|(&id, _)| id),
        ) {
            inner.give_up_queue(id, "a segment of its spill queue is missing");
        }
        roster.save(&mut inner)?;
        roster.review(&inner);
        drop(inner);
        Ok(roster)
    }

    fn queues_directory(&self) -> PathBuf {
        self.settings
            .directory
            .join("spill")
            .join(self.settings.store.objects())
    }

    fn new_queue(&self, id: ObjectId) -> Box<Queue> {
        Box::new(Queue::empty(
            self.queues_directory().join(id.to_string()),
            self.settings.segment_bytes,
        ))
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

    /// Each by name, with its state and the reason.
    pub fn inactive(&self) -> Vec<(String, ObjectState, String)> {
        let inner = self.inner.lock();
        inner
            .spills
            .values()
            .map(|Live { spill, .. }| (spill.name.clone(), spill.state(), spill.reason.clone()))
            .collect()
    }

    /// With the reason, unless it is active.
    pub fn state(&self, id: ObjectId) -> Option<(ObjectState, String)> {
        let inner = self.inner.lock();
        inner
            .spills
            .get(&id)
            .map(|live| (live.spill.state(), live.spill.reason.clone()))
    }

    /// `None` while the object is on its way to being active. Otherwise, why it is not.
    pub fn outcome(&self, id: ObjectId) -> Option<Result<(), Error>> {
        let inner = self.inner.lock();
        let Some(Live {
            spill,
            is_braked,
            failures,
            ..
        }) = inner.spills.get(&id)
        else {
            return Some(Ok(()));
        };
        let (name, reason) = (spill.name.clone(), spill.reason.clone());
        match spill.state() {
            ObjectState::Syncing | ObjectState::CatchingUp => None,
            _ if spill.step == Step::Held && self.settings.auto_repair && *failures == 0 => None,
            ObjectState::Held if *is_braked => {
                Some(Err(Error::Braked(format!("{name}: {reason}"))))
            }
            _ => Some(Err(Error::Object { id, name, reason })),
        }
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

    pub fn divert(&self, id: ObjectId, change: &Spilled) {
        let mut inner = self.inner.lock();
        match inner.spills.get_mut(&id) {
            Some(live) if live.spill.continuity != Continuity::Off => {
                live.queue.get_or_insert_with(|| self.new_queue(id))
            }
            _ => return,
        };
        inner.with_queue(id, |queue| queue.push(change));
        inner.unsynced.insert(id);
        inner.unwritten_bytes += change.payload.len() as u64 + 64;
        if inner.unwritten_bytes > UNWRITTEN_BYTES {
            inner.unwritten_bytes = 0;
            for id in inner.unsynced.clone() {
                inner.with_queue(id, Queue::flush);
            }
        }
        if inner.queued_bytes > self.settings.limit_bytes {
            let sizes = inner
                .spills
                .iter()
                .filter_map(|(&id, live)| Some((live.queue.as_ref()?.bytes(), id)));
            if let Some((_, largest)) = sizes.max() {
                inner.give_up_queue(largest, "its spill queue grew past spill_limit");
            }
        }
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
                    (spill.step, spill.name, spill.reason, spill.was_held) =
                        (Step::Held, new.name, new.reason, true);
                }
                if !keeps_queue {
                    inner.drop_queue(id);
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
                (live.spill.step, live.spill.reason, live.claim) =
                    (Step::Spilling, new.reason, None);
            }
        });
        let mut inner = self.inner.lock();
        if !inner.stale_queues.is_empty() {
            self.save(&mut inner)?;
        }
        if let Some((Live { spill, .. }, last)) = inner.edit(id).zip(discarded) {
            (spill.continuity, spill.skip) = (Continuity::Partial, Skip::Through(last, Vec::new()));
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
                    (live.spill.step, live.not_before) = (Step::Wanted, None);
                    if brake == Brake::Off {
                        (live.brake, live.claim) = (brake, None);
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

    /// For an object that is active again, is gone, or has left the namespace.
    pub fn release(&self, id: ObjectId) {
        if !self.is_empty() {
            self.inner.lock().remove(id);
        }
    }

    /// To be called before a copy of the whole store is committed to. No queue goes on from that.
    pub fn drop_queues(&self) -> Result<(), Error> {
        let mut inner = self.inner.lock();
        for id in Vec::from_iter(inner.spills.keys().copied()) {
            inner.drop_queue(id);
        }
        self.save(&mut inner)
    }

    pub(crate) fn catching_up(&self) -> Vec<ObjectId> {
        let inner = self.inner.lock();
        let due = inner
            .spills
            .iter()
            .filter(|(_, live)| live.spill.state() == ObjectState::CatchingUp);
        due.map(|(&id, _)| id).collect()
    }

    pub(crate) fn is_catching_up(&self) -> bool {
        self.is_catching_up.load(Ordering::Relaxed)
    }

    /// The changes that were committed up to `through`. `None` if it is no longer catching up, or must wait.
    pub(crate) fn next_slice(&self, id: ObjectId, through: Sequence) -> Option<Slice> {
        let mut inner = self.inner.lock();
        let live = inner
            .spills
            .get(&id)
            .filter(|live| live.spill.step == Step::CatchingUp)?;
        let drained = (through >= live.spill.horizon).then_some(Slice::Drained);
        if live.queue.is_none() {
            return drained;
        }
        let skip = live.spill.skip.clone();
        let Some((mut changes, bookmark)) =
            inner.with_queue(id, |queue| queue.peek(through, SLICE_BYTES))?
        else {
            return drained;
        };
        changes.retain(|change| !skip.covers(change));
        Some(Slice::Changes(changes, Passed(bookmark)))
    }

    /// To be called once a slice is durably applied. False if that was no step forward.
    pub(crate) fn pass(&self, id: ObjectId, Passed(bookmark): Passed) -> Result<bool, Error> {
        let mut inner = self.inner.lock();
        // A segment is no longer expected before it is deleted.
        if inner
            .spills
            .get(&id)
            .is_some_and(|live| live.spill.segments.start < bookmark.segment)
            && let Some(live) = inner.edit(id)
        {
            live.spill.segments.start = bookmark.segment;
            self.save(&mut inner)?;
        }
        Ok(inner
            .with_queue(id, |queue| queue.pass(bookmark))
            .unwrap_or(false))
    }

    pub fn flag(&self, id: ObjectId, flag: &Flag) {
        let mut inner = self.inner.lock();
        inner.being_audited.remove(&id);
        if flag.is_changed || !inner.flags.contains_key(&id) {
            inner.flags.insert(id, flag.clone());
            inner.unsaved_flags.insert(id);
        }
    }

    /// Returns the flags, which `unflag` can then clear.
    pub fn begin_audit_of_flags(&self) -> BTreeMap<ObjectId, Flag> {
        let flags = self.flags();
        self.inner.lock().being_audited = flags.keys().copied().collect();
        flags
    }

    pub fn unflag(&self, id: ObjectId) {
        let mut inner = self.inner.lock();
        if inner.being_audited.remove(&id) && inner.flags.remove(&id).is_some() {
            inner.unsaved_flags.insert(id);
        }
    }

    pub fn has_flags(&self) -> bool {
        self.inner.lock().due_flags().next().is_some()
    }

    pub fn flags(&self) -> BTreeMap<ObjectId, Flag> {
        self.inner
            .lock()
            .due_flags()
            .map(|(&id, flag)| (id, flag.clone()))
            .collect()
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

    pub(super) fn save(&self, inner: &mut Inner) -> Result<(), Error> {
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

    fn review(&self, inner: &Inner) {
        let named = |wanted: &[ObjectState]| {
            let spills = inner
                .spills
                .values()
                .map(|live| &live.spill)
                .filter(|spill| wanted.contains(&spill.state()));
            Some(first_few(
                spills.map(|spill| format!("{} ({})", spill.name, spill.reason)),
            ))
            .filter(|all| !all.is_empty())
        };
        let next = match self.settings.auto_repair {
            true => "It is repaired from the primary, and retried if that fails",
            false => "Run `twinlog audit --repair`",
        };
        match named(&[ObjectState::Held]) {
            Some(all) => self
                .held
                .raise(format!("held, while all else goes on: {all}. {next}")),
            None => self.held.mark_mended(),
        }
        match named(&[ObjectState::HeldRetry]) {
            Some(all) => self
                .held_retry
                .raise(format!("waiting after a move: {all}")),
            None => self.held_retry.clear(),
        }
        match named(&[ObjectState::Spilling]) {
            Some(all) => self
                .spilled
                .raise(format!("spilling: {all}. Run `twinlog activate` to go on")),
            None => self.spilled.clear(),
        }
        match named(&[ObjectState::Syncing, ObjectState::CatchingUp]) {
            Some(all) => self.syncing.update(&format!(
                "being brought up to date: {all}; `twinlog wait` returns when that is done"
            )),
            None => self.syncing.clear(),
        }
        let change = inner.flags.values().find(|flag| flag.is_changed);
        match change {
            Some(flag) => self.tampered.raise(flag.reason.clone()),
            None if self.settings.auto_repair => self.tampered.mark_mended(),
            // Their audit reports what is left.
            None => self.tampered.clear(),
        }
        let awaits_repair = self.settings.auto_repair && change.is_some();
        let is_catching_up = inner
            .spills
            .values()
            .any(|live| live.spill.state() == ObjectState::CatchingUp);
        self.is_catching_up.store(is_catching_up, Ordering::Relaxed);
        self.is_empty
            .store(inner.spills.is_empty(), Ordering::Relaxed);
        self.is_settled
            .store(inner.spills.is_empty() && !awaits_repair, Ordering::SeqCst);
        self.news.send_replace(());
        self.changed.notify_all();
    }

    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled.load(Ordering::SeqCst)
    }

    /// Returns at the next change, or after `patience`.
    pub fn wait(&self, patience: Duration) {
        self.changed.wait_for(&mut self.inner.lock(), patience);
    }

    /// All that copies of single objects have brought since the daemon started.
    pub fn copied_bytes(&self) -> u64 {
        self.copied_bytes.load(Ordering::Relaxed)
    }
}
