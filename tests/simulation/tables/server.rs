//! The model of a database server: rows, a log of changes to them, a fence, and crashes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use twinlog_journal::{CommitLsn, Cycle, CycleId, ObjectId, Sequence};
use twinlog_replicator::{Record, SpillKey};

use crate::GROUPS;
use crate::ledger::Promise;

pub(crate) const TABLES: usize = 3;
pub(crate) const ROWS: usize = 32;

/// Each is the value of its last change, or zero.
pub(crate) type Rows = [[u64; ROWS]; TABLES];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub(crate) table: usize,
    pub(crate) row: usize,
    pub(crate) old: u64,
    /// No other change has it.
    pub(crate) new: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Logged {
    Change {
        cycle: Cycle,
        change: Change,
        padding_bytes: usize,
        group: usize,
    },
    Rollback(Cycle),
    Commit(CycleId),
}

/// What a backup stores of a group, in the same transactions as the rows.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// The machine whose ids it goes by.
    pub(super) origin: Option<usize>,
    pub(super) members: BTreeSet<usize>,
    pub(super) members_as_of: Sequence,
    pub(super) records: BTreeMap<u32, Record>,
    pub(super) drained: BTreeMap<ObjectId, SpillKey>,
}

#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub(crate) rows: Rows,
    /// Rows that someone has changed behind a backup's back, as a table and a row.
    pub(crate) tampered: BTreeSet<(usize, usize)>,
    pub(super) groups: [Progress; GROUPS.len()],
}

/// One of the application's transactions. It holds its rows until others can see it.
#[derive(Default)]
pub(super) struct Writer {
    /// Each with its savepoint, and the group that it was logged for.
    pub(super) changes: Vec<(Change, Option<CycleId>, usize)>,
    /// Present once it has committed.
    pub(super) lsn: Option<CommitLsn>,
}

/// One of a backup's sessions. A reader's id is negative.
#[derive(Default)]
pub(super) struct Applier {
    pub(super) group: usize,
    pub(super) locks: BTreeSet<u32>,
    pub(super) awaited: Option<u32>,
}

#[derive(Default)]
pub(crate) struct Server {
    pub(crate) is_up: bool,
    /// Counts its crashes.
    pub(crate) life: u32,
    /// A server that starts has no application until a daemon lifts its fence.
    pub(crate) takes_writes: bool,
    /// Commits wait until capture has said that they are `delivered`.
    pub(crate) is_synchronous: bool,
    pub(crate) delivered: CommitLsn,
    /// The last commit that was let go while `sync-degraded` may have been raised.
    pub(super) degraded_through: CommitLsn,
    /// Until then it decodes nothing, as behind a large transaction.
    pub(crate) busy_until: Duration,
    pub(crate) contents: Contents,
    /// The states that a crash can go back to, since not every commit waits for the disk.
    earlier: Vec<Contents>,
    /// A record's commit LSN is its number.
    pub(super) wal: Vec<Logged>,
    /// Each table's group.
    pub(super) publication: [usize; TABLES],
    pub(super) writers: BTreeMap<u64, Writer>,
    pub(super) appliers: BTreeMap<i64, Applier>,
}

impl Progress {
    pub(super) fn new(origin: usize, members: BTreeSet<usize>, record: Record) -> Self {
        Self {
            origin: Some(origin),
            members_as_of: record.low_water.position,
            records: [(record.worker, record)].into(),
            drained: BTreeMap::new(),
            members,
        }
    }
}

impl Server {
    pub(super) fn wal_end(&self) -> CommitLsn {
        CommitLsn(self.wal.len() as u64)
    }

    pub(crate) fn store<T>(
        &mut self,
        is_durable: bool,
        change: impl FnOnce(&mut Contents) -> T,
    ) -> T {
        if is_durable {
            self.earlier.clear()
        } else {
            self.earlier.push(self.contents.clone())
        }
        change(&mut self.contents)
    }

    pub(crate) fn crash(&mut self, random: &mut Rng) {
        self.fence();
        self.appliers.clear();
        if let Some(earlier) = self.earlier.drain(..).nth(random.usize(..8)) {
            self.contents = earlier;
        }
        self.is_up = false;
        self.life += 1;
    }

    /// Ends the application's sessions. What they have committed stays, though they are never told.
    pub(super) fn fence(&mut self) {
        self.takes_writes = false;
        for (id, writer) in std::mem::take(&mut self.writers) {
            if writer.lsn.is_none() {
                self.wal.push(Logged::Rollback(Cycle {
                    id: CycleId(id),
                    savepoint: None,
                }));
            }
        }
    }

    /// Publishes what each group has been applying, and returns that.
    pub(super) fn promote(&mut self) -> [Progress; GROUPS.len()] {
        self.appliers.clear();
        // Nobody could tell any more.
        self.store(true, |contents| contents.tampered.clear());
        let groups = self.contents.groups.clone();
        self.publication = std::array::from_fn(|table| {
            groups
                .iter()
                .rposition(|group| group.members.contains(&table))
                .unwrap_or(0)
        });
        groups
    }

    /// The rows that a snapshot sees, and the commits that it does not see yet.
    pub(super) fn snapshot(&self) -> (Rows, Vec<CommitLsn>) {
        let mut rows = self.contents.rows;
        let mut unseen = Vec::new();
        for Writer { changes, lsn } in self.writers.values().filter(|writer| writer.lsn.is_some()) {
            changes
                .iter()
                .rev()
                .for_each(|(change, ..)| rows[change.table][change.row] = change.old);
            unseen.extend(*lsn);
        }
        (rows, unseen)
    }

    pub(crate) fn begin(&mut self, id: CycleId) {
        self.writers.insert(id.0, Writer::default());
    }

    /// `None` while that commit must wait.
    pub(crate) fn promise_for(&self, lsn: CommitLsn) -> Option<Promise> {
        if !self.is_synchronous || lsn <= self.degraded_through.min(self.delivered) {
            return Some(Promise::Asynchronous);
        }
        (lsn <= self.delivered).then_some(Promise::Synchronous)
    }

    /// It keeps apply from a whole table.
    pub(crate) fn begin_reader(&mut self, table: usize) {
        let locks = (table * ROWS / 2..(table + 1) * ROWS / 2).map(|lock| lock as u32);
        let reader = Applier {
            group: GROUPS.len(),
            locks: locks.collect(),
            awaited: None,
        };
        self.appliers.insert(-1 - table as i64, reader);
    }

    pub(crate) fn end_readers(&mut self) {
        self.appliers.retain(|&id, _| id > 0);
    }

    /// Returns their ids.
    pub(super) fn end_readers_in_the_way(&mut self) -> Vec<i64> {
        let awaited: BTreeSet<_> = self.appliers.values().filter_map(|it| it.awaited).collect();
        let ended = self
            .appliers
            .extract_if(..0, |_, reader| !reader.locks.is_disjoint(&awaited));
        ended.map(|(id, _)| id).collect()
    }

    /// The application has no transaction.
    pub(crate) fn is_idle(&self) -> bool {
        self.writers.is_empty()
    }

    /// False once the fence or a crash has ended it.
    pub(crate) fn has_session(&self, id: CycleId) -> bool {
        self.writers.contains_key(&id.0)
    }

    /// It does nothing if another transaction holds the row.
    pub(crate) fn write(
        &mut self,
        cycle: Cycle,
        (table, row): (usize, usize),
        new: u64,
        padding_bytes: usize,
    ) {
        let last_change = |writer: &Writer| {
            writer
                .changes
                .iter()
                .rfind(|(change, ..)| (change.table, change.row) == (table, row))
                .map(|(change, ..)| change.new)
        };
        let old = match self
            .writers
            .iter()
            .find_map(|(id, writer)| Some((*id, last_change(writer)?)))
        {
            Some((holder, _)) if holder != cycle.id.0 => return,
            Some((_, own)) => own,
            None => self.contents.rows[table][row],
        };
        let change = Change {
            table,
            row,
            old,
            new,
        };
        let group = self.publication[table];
        self.writer(cycle.id)
            .changes
            .push((change, cycle.savepoint, group));
        self.wal.push(Logged::Change {
            cycle,
            change,
            padding_bytes,
            group,
        });
    }

    pub(crate) fn roll_back(&mut self, cycle: Cycle) {
        self.wal.push(Logged::Rollback(cycle));
        match cycle.savepoint {
            Some(_) => self
                .writer(cycle.id)
                .changes
                .retain(|(_, savepoint, _)| *savepoint != cycle.savepoint),
            None => self.end(cycle.id),
        }
    }

    /// Durable at once, and visible only at its end.
    pub(crate) fn commit(&mut self, id: CycleId) -> (CommitLsn, Vec<Change>) {
        self.wal.push(Logged::Commit(id));
        let lsn = self.wal_end();
        self.writer(id).lsn = Some(lsn);
        let changes: Vec<_> = self
            .writer(id)
            .changes
            .iter()
            .map(|(change, ..)| *change)
            .collect();
        self.store(true, |contents| {
            changes
                .iter()
                .for_each(|change| contents.rows[change.table][change.row] = change.new)
        });
        (lsn, changes)
    }

    pub(crate) fn end(&mut self, id: CycleId) {
        self.writers.remove(&id.0);
    }

    fn writer(&mut self, id: CycleId) -> &mut Writer {
        self.writers
            .get_mut(&id.0)
            .expect("its session is still there")
    }
}
