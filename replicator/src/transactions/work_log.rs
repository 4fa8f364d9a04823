//! The bounded memory between the reader and the workers, and every decision about it.
//!
//! It does no I/O. Entries go in, and the driver asks what to do [next](WorkLog::next).

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use twinlog_journal::{Change, Cycle, CycleId, ObjectId, Scope, Sequence};

use super::{Item, Route};
use crate::status::{CycleState, Holder, OpenCycle};

/// About what an item takes besides its payload.
const ITEM_BYTES: usize = 96;
/// Bounds what one statement holds, on both sides of the connection.
const LARGEST_CHUNK_BYTES: usize = 8 << 20;
/// A transaction locks each object that it changes, and a server has room for only so many locks.
const MOST_OBJECTS: usize = 256;
/// Bounds `status`.
const MOST_SHOWN: usize = 100;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) bytes: usize,
    pub(super) batch_size: usize,
    /// How many open cycles may be applied as they arrive. None in delayed mode.
    pub(super) eager_cycles: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Chunk {
    pub(super) items: Vec<Item>,
    pub(super) bytes: usize,
    objects: BTreeSet<ObjectId>,
}

impl Chunk {
    pub(super) fn push(&mut self, item: Item) {
        self.bytes += ITEM_BYTES + item.payload.len();
        self.objects.insert(item.object);
        self.items.push(item);
    }

    pub(super) fn is_full(&self, limits: &Limits) -> bool {
        self.items.len() >= limits.batch_size
            || self.objects.len() >= MOST_OBJECTS
            || self.bytes >= LARGEST_CHUNK_BYTES.min(limits.bytes / 4)
    }
}

/// Joins the parts of a change that is too large for one entry.
#[derive(Default)]
pub(super) struct Assembler(Option<(Sequence, Vec<u8>)>);

impl Assembler {
    /// A whole payload, and its first entry.
    pub(super) fn push(
        &mut self,
        sequence: Sequence,
        change: &Change<'_>,
    ) -> Option<(Sequence, Box<[u8]>)> {
        if change.cycle.is_none() || (self.0.is_none() && change.scope != Scope::Part) {
            return Some((sequence, change.payload.into()));
        }
        let (_, bytes) = self.0.get_or_insert((sequence, Vec::new()));
        bytes.extend_from_slice(change.payload);
        let whole = self.0.take_if(|_| change.scope != Scope::Part);
        whole.map(|(first, bytes)| (first, bytes.into()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    /// All of it is in the work log.
    Waiting,
    /// It has a transaction on the backup, and the rest of it is in the work log.
    Eager,
    /// It is read from the journal again at its commit.
    Parked,
    /// Parked for want of room or because of a lock, with no outcome in sight.
    Deadlocked,
}

pub(super) struct Open {
    pub(super) first: Sequence,
    pub(super) place: Place,
    pub(super) unapplied: Chunk,
    /// Savepoints that were rolled back.
    pub(super) undone: HashSet<CycleId>,
    pub(super) holder: Option<Holder>,
    pub(super) entries: u64,
    pub(super) changes_schema: bool,
    pub(super) was_deadlocked: bool,
    applied_entries: u64,
    /// Spans the savepoints of what has been applied.
    applied_savepoints: Option<RangeInclusive<u64>>,
    may_be_eager: bool,
    /// It has been seen open when there was nothing else to do.
    lingers: bool,
}

impl Open {
    pub(super) fn is_live(&self, item: &Item) -> bool {
        item.savepoint
            .is_none_or(|savepoint| !self.undone.contains(&savepoint))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    ApplyBatch,
    ApplyChunk(CycleId),
    /// The work log is full, and nothing in it can be applied.
    Deadlock(CycleId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reader {
    Busy,
    CaughtUp,
}

pub(super) struct WorkLog {
    pub(super) limits: Limits,
    pub(super) assembler: Assembler,
    /// Committed changes, in the order of their commits.
    pub(super) batch: Chunk,
    cycles: HashMap<CycleId, Open>,
    /// Of all open cycles.
    unapplied_bytes: usize,
    eager: usize,
    /// The last cycle whose chunk has filled up.
    ripe: Option<CycleId>,
}

impl WorkLog {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            assembler: Assembler::default(),
            batch: Chunk::default(),
            cycles: HashMap::new(),
            unapplied_bytes: 0,
            eager: 0,
            ripe: None,
        }
    }

    pub(super) fn get(&self, id: CycleId) -> Option<&Open> {
        self.cycles.get(&id)
    }

    pub(super) fn ids(&self) -> Vec<CycleId> {
        self.cycles.keys().copied().collect()
    }

    /// The first entry of anything that has no outcome yet.
    pub(super) fn first_open(&self) -> Option<Sequence> {
        let firsts = self.cycles.values().map(|open| open.first);
        firsts
            .chain(self.assembler.0.as_ref().map(|(first, _)| *first))
            .min()
    }

    fn open(&mut self, id: CycleId, first: Sequence) -> &mut Open {
        self.cycles.entry(id).or_insert_with(|| Open {
            first,
            place: Place::Waiting,
            unapplied: Chunk::default(),
            undone: HashSet::new(),
            holder: None,
            entries: 0,
            changes_schema: false,
            was_deadlocked: false,
            applied_entries: 0,
            applied_savepoints: None,
            may_be_eager: true,
            lingers: false,
        })
    }

    pub(super) fn set_holder(&mut self, id: CycleId, sequence: Sequence, holder: Holder) {
        self.open(id, sequence).holder = Some(holder);
    }

    /// True if the cycle can no longer be applied as it arrives, and must be parked.
    #[must_use]
    pub(super) fn add(&mut self, id: CycleId, first: Sequence, item: Item) -> bool {
        let limits = self.limits;
        let open = self.open(id, first);
        open.entries += 1;
        open.changes_schema |= item.route == Route::Schema;
        open.may_be_eager &= matches!(item.route, Route::Hashed(_) | Route::Ordered);
        if matches!(open.place, Place::Parked | Place::Deadlocked) {
            return false;
        }
        // Its later changes can be read only once that is applied.
        if open.changes_schema {
            return true;
        }
        let before = open.unapplied.bytes;
        open.unapplied.push(item);
        let added = open.unapplied.bytes - before;
        let is_full = open.unapplied.is_full(&limits);
        let is_eager = open.place == Place::Eager;
        let may_be_eager = open.may_be_eager;
        self.unapplied_bytes += added;
        self.ripe = Some(id).filter(|_| is_full);
        // In immediate mode, a large cycle that must wait for its commit need not fill the log.
        !may_be_eager && (is_eager || (is_full && limits.eager_cycles > 0))
    }

    /// For a cycle with a change that may not be applied at all. True if it must be parked.
    #[must_use]
    pub(super) fn defer(&mut self, id: CycleId, first: Sequence) -> bool {
        let open = self.open(id, first);
        open.may_be_eager = false;
        open.place == Place::Eager
    }

    /// Undoes a savepoint. True if part of that may have been applied, so that it must be parked.
    #[must_use]
    pub(super) fn undo(&mut self, Cycle { id, savepoint }: Cycle) -> bool {
        let Some((open, savepoint)) = self.cycles.get_mut(&id).zip(savepoint) else {
            return false;
        };
        open.undone.insert(savepoint);
        let applied = open.applied_savepoints.as_ref();
        applied.is_some_and(|span| span.contains(&savepoint.0))
    }

    pub(super) fn note_deadlock(&mut self, id: CycleId) {
        self.cycles
            .entry(id)
            .and_modify(|open| open.was_deadlocked = true);
    }

    /// Drops all that is held or applied of a cycle.
    pub(super) fn park(&mut self, id: CycleId, place: Place) {
        if let Some(open) = self.cycles.get_mut(&id) {
            self.unapplied_bytes -= std::mem::take(&mut open.unapplied).bytes;
            self.eager -= usize::from(open.place == Place::Eager);
            open.place = place;
            open.applied_entries = 0;
            open.applied_savepoints = None;
        }
    }

    pub(super) fn close(&mut self, id: CycleId) -> Option<Open> {
        let open = self.cycles.remove(&id)?;
        self.unapplied_bytes -= open.unapplied.bytes;
        self.eager -= usize::from(open.place == Place::Eager);
        Some(open)
    }

    /// Hands over what has arrived of a cycle, which from now on is applied as it arrives.
    pub(super) fn take_chunk(&mut self, id: CycleId) -> Chunk {
        let Some(open) = self.cycles.get_mut(&id) else {
            return Chunk::default();
        };
        let mut chunk = std::mem::take(&mut open.unapplied);
        self.unapplied_bytes -= chunk.bytes;
        self.eager += usize::from(open.place != Place::Eager);
        open.place = Place::Eager;
        chunk.items.retain(|item| open.is_live(item));
        for CycleId(new) in chunk.items.iter().filter_map(|item| item.savepoint) {
            let span = open.applied_savepoints.take().unwrap_or(new..=new);
            open.applied_savepoints = Some(new.min(*span.start())..=new.max(*span.end()));
        }
        chunk
    }

    pub(super) fn note_applied(&mut self, id: CycleId, entries: u64) {
        if let Some(open) = self
            .cycles
            .get_mut(&id)
            .filter(|open| open.place == Place::Eager)
        {
            open.applied_entries += entries;
        }
    }

    /// A cycle that is still open at the next call is not one whose commit is just behind it.
    /// True if any is new.
    pub(super) fn note_lingering(&mut self) -> bool {
        let newly = self
            .cycles
            .values_mut()
            .map(|open| !std::mem::replace(&mut open.lingers, true));
        newly.filter(|is_new| *is_new).count() > 0
    }

    fn can_apply(&self, open: &Open, is_in_step: bool) -> bool {
        let has_worker = match open.place {
            Place::Eager => true,
            Place::Waiting => self.eager < self.limits.eager_cycles && is_in_step,
            Place::Parked | Place::Deadlocked => false,
        };
        has_worker && open.may_be_eager && !open.unapplied.items.is_empty()
    }

    /// `None` if the reader should go on. An open cycle is applied only if the workers are in step.
    pub(super) fn next(&self, reader: Reader, is_in_step: bool) -> Option<Next> {
        let is_full = self.unapplied_bytes + self.batch.bytes > self.limits.bytes;
        let is_idle = reader == Reader::CaughtUp;
        let largest = |wanted: &dyn Fn(&Open) -> bool| {
            let cycles = self.cycles.iter().filter(|(_, open)| wanted(open));
            let size = |(_, open): &(_, &Open)| (open.unapplied.bytes, open.first);
            cycles.max_by_key(size).map(|(id, _)| *id)
        };
        let chunk = if is_full || is_idle {
            largest(&|open| self.can_apply(open, is_in_step) && (is_full || open.lingers))
        } else {
            let is_ripe = |open: &Open| {
                open.unapplied.is_full(&self.limits) && self.can_apply(open, is_in_step)
            };
            self.ripe
                .filter(|id| self.cycles.get(id).is_some_and(is_ripe))
        };
        let is_due = is_full || is_idle || chunk.is_some() || self.batch.is_full(&self.limits);
        if is_due && !self.batch.items.is_empty() {
            return Some(Next::ApplyBatch);
        }
        let deadlock = || is_full.then(|| largest(&|_| true)).flatten();
        chunk
            .map(Next::ApplyChunk)
            .or_else(|| deadlock().map(Next::Deadlock))
    }

    /// Oldest first. One whose commit may be just behind it is left out.
    pub(super) fn shown(&self) -> Vec<OpenCycle> {
        let is_known =
            |open: &Open| open.lingers || open.holder.is_some() || open.place != Place::Waiting;
        let mut all: Vec<_> = self
            .cycles
            .iter()
            .filter(|(_, open)| is_known(open))
            .collect();
        all.sort_by_key(|(_, open)| (open.place != Place::Deadlocked, open.first));
        let show = |(id, open): (&CycleId, &Open)| OpenCycle {
            id: id.0,
            state: match open.place {
                Place::Deadlocked => CycleState::Deadlocked,
                _ => CycleState::Open,
            },
            entries: open.entries,
            applied_entries: open.applied_entries,
            holder: open.holder.clone(),
        };
        all.into_iter().take(MOST_SHOWN).map(show).collect()
    }
}

#[cfg(test)]
mod tests {
    use twinlog_journal::ObjectId;

    use super::*;

    /// Room for 100 items, in chunks of 10.
    fn log(eager_cycles: usize) -> WorkLog {
        WorkLog::new(Limits {
            bytes: 100 * ITEM_BYTES,
            batch_size: 10,
            eager_cycles,
        })
    }

    fn item(savepoint: Option<u64>, route: Route) -> Item {
        Item {
            object: ObjectId(1),
            payload: Box::default(),
            savepoint: savepoint.map(CycleId),
            route,
        }
    }

    fn feed(log: &mut WorkLog, id: u64, count: usize) -> Option<Next> {
        for _ in 0..count {
            assert!(!log.add(CycleId(id), Sequence(id), item(None, Route::Hashed(0))));
        }
        log.next(Reader::Busy, true)
    }

    #[test]
    fn in_delayed_mode_commits_go_first_and_then_the_largest_cycle_is_the_deadlock() {
        let mut log = log(0);
        assert_eq!(feed(&mut log, 1, 30), None);
        assert_eq!(feed(&mut log, 2, 70), None);
        log.batch.push(item(None, Route::Ordered));
        assert_eq!(log.next(Reader::Busy, true), Some(Next::ApplyBatch));
        log.batch = Chunk::default();
        assert_eq!(feed(&mut log, 1, 1), Some(Next::Deadlock(CycleId(2))));
        log.park(CycleId(2), Place::Deadlocked);
        assert_eq!(feed(&mut log, 2, 1000), None);
        assert_eq!(log.first_open(), Some(Sequence(1)));
    }

    #[test]
    fn in_immediate_mode_a_deadlock_takes_more_open_cycles_than_workers() {
        let mut log = log(1);
        assert_eq!(feed(&mut log, 1, 10), Some(Next::ApplyChunk(CycleId(1))));
        assert_eq!(
            log.next(Reader::Busy, false),
            None,
            "not before the workers are in step"
        );
        assert_eq!(log.take_chunk(CycleId(1)).items.len(), 10);
        assert_eq!(feed(&mut log, 2, 100), None);
        assert_eq!(feed(&mut log, 1, 1), Some(Next::ApplyChunk(CycleId(1))));
        log.take_chunk(CycleId(1));
        assert_eq!(feed(&mut log, 2, 1), Some(Next::Deadlock(CycleId(2))));
        log.close(CycleId(1));
        assert_eq!(feed(&mut log, 2, 1), Some(Next::ApplyChunk(CycleId(2))));
    }

    #[test]
    fn a_small_cycle_gets_a_transaction_only_if_it_stays_open() {
        let mut log = log(1);
        feed(&mut log, 1, 2);
        assert_eq!(log.next(Reader::CaughtUp, true), None);
        assert!(log.note_lingering());
        assert_eq!(
            log.next(Reader::CaughtUp, true),
            Some(Next::ApplyChunk(CycleId(1)))
        );
    }

    #[test]
    fn a_cycle_is_parked_if_what_was_applied_is_undone_or_if_it_would_lock_readers_out() {
        let mut log = log(1);
        let id = CycleId(1);
        let undo = |log: &mut WorkLog, savepoint| {
            let savepoint = Some(CycleId(savepoint));
            log.undo(Cycle { id, savepoint })
        };
        for savepoint in [None, Some(5), Some(6)] {
            assert!(!log.add(id, Sequence(1), item(savepoint, Route::Ordered)));
        }
        assert!(!undo(&mut log, 6));
        assert_eq!(log.take_chunk(id).items.len(), 2);
        assert!(!undo(&mut log, 7));
        assert!(undo(&mut log, 5));
        assert!(log.add(id, Sequence(1), item(None, Route::Exclusive)));
    }
}
