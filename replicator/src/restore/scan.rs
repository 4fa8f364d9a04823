//! Works out where each store stands at one instant, from the entries around it. It does no I/O.
//!
//! A file's change is journaled as it is made, so the files stop before the first one that is later. A commit is
//! journaled some time after it was made, so the tables go on through every commit that is dated earlier. Where both
//! are wanted, the [`Gate`] keeps a removal from getting ahead of them.
//!
//! Each store also goes on over entries that do not change it. A base from just after the instant can then serve.

use std::time::Duration;

use twinlog_journal::{Body, CycleId, Discard, Entry, Mark, Position, Scope, Sequence, Timestamp};

use crate::StoreKind;
use crate::lookahead::{Gate, Positions};

/// How far past the instant a store that does not change is followed.
pub(super) const HORIZON: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(super) enum Target {
    Time(Timestamp),
    Entry(Sequence),
}

#[derive(Clone, Copy, Default)]
pub(super) struct StoreScan {
    is_wanted: bool,
    /// The last entry before one that is too late. A commit from before the instant takes that back.
    end: Option<Sequence>,
    /// Nothing after this entry counts.
    pub(super) closed_at: Option<Sequence>,
    /// The journal is known to have its changes up to this time.
    pub(super) known_until: Timestamp,
    /// It is closed by a stop of the primary's daemon, whose time is known.
    pub(super) is_closed_cleanly: bool,
    /// The last gap or hole before the instant.
    pub(super) broken_at: Option<(Sequence, Timestamp)>,
}

pub(super) struct Scan {
    target: Target,
    stores: [StoreScan; 2],
    gate: Option<Gate>,
    /// When the removal was made at which the gate holds.
    held_since: Option<Timestamp>,
    migrations: Vec<CycleId>,
    /// The last commit before the instant that has changed definitions.
    pub(super) last_migration: Sequence,
    pub(super) discards: Vec<Discard>,
    /// The last entry that was taken.
    pub(super) read: Sequence,
    read_at: Timestamp,
    /// The last one that is not later than the instant.
    pub(super) found: Option<(Position, Timestamp)>,
}

impl Scan {
    pub(super) fn new(target: Target, wanted: &[StoreKind], after: Sequence) -> Self {
        let stores = StoreKind::ALL.map(|kind| StoreScan {
            is_wanted: wanted.contains(&kind),
            ..StoreScan::default()
        });
        Self {
            target,
            gate: stores
                .iter()
                .all(|store| store.is_wanted)
                .then(Gate::default),
            stores,
            held_since: None,
            migrations: Vec::new(),
            last_migration: Sequence::NONE,
            discards: Vec::new(),
            read: after,
            read_at: Timestamp::default(),
            found: None,
        }
    }

    pub(super) fn store(&self, kind: StoreKind) -> StoreScan {
        self.stores[kind as usize]
    }

    /// Whether later entries can change nothing.
    pub(super) fn is_done(&self) -> bool {
        let (instant, needs_proof) = match (self.target, self.found) {
            (Target::Time(time), _) => (time, true),
            (Target::Entry(entry), Some((_, time))) if self.read >= entry => (time, false),
            (Target::Entry(entry), _) => return self.read >= entry,
        };
        let is_far = self.read_at.since(instant) > HORIZON;
        let mut open = self
            .stores
            .iter()
            .filter(|store| store.is_wanted && store.closed_at.is_none());
        open.all(|store| is_far && (!needs_proof || store.known_until >= instant))
    }

    pub(super) fn take(&mut self, position: Position, entry: &Entry<'_>) {
        let sequence = position.sequence;
        let is_later = match self.target {
            Target::Time(time) => entry.time > time,
            Target::Entry(last) => sequence > last,
        };
        if sequence > self.read.next() {
            for kind in StoreKind::ALL {
                self.note_break(kind, is_later, sequence.previous(), entry.time);
            }
        }
        // A new primary cannot vouch for the time before it.
        if is_later
            && self
                .found
                .is_some_and(|(found, _)| found.epoch != position.epoch)
        {
            StoreKind::ALL.into_iter().for_each(|kind| self.close(kind));
        }
        let kind = entry.body.store().and_then(StoreKind::of);
        match (entry.body, kind) {
            (Body::Mark(Mark::Gap(_)), Some(kind)) => {
                self.note_break(kind, is_later, sequence, entry.time)
            }
            (Body::Mark(Mark::Downtime { since, .. }), Some(kind)) => {
                if is_later && self.store(kind).closed_at.is_none() {
                    self.vouch(kind, since);
                    self.stores[kind as usize].is_closed_cleanly = true;
                }
                self.note_break(kind, is_later, sequence, entry.time);
            }
            (Body::Mark(Mark::Heartbeat { store, as_of }), _) => StoreKind::of(store)
                .into_iter()
                .for_each(|kind| self.vouch(kind, as_of)),
            (Body::Mark(Mark::Settled(time)), _) => StoreKind::ALL
                .into_iter()
                .for_each(|kind| self.vouch(kind, time)),
            (Body::Mark(Mark::ConsistencyPoint { next_removal }), _) => {
                self.note_point(sequence, next_removal)
            }
            (Body::Mark(Mark::Discard(discard)), _) => {
                self.discards.push(discard);
                self.note_point(sequence, None);
            }
            (_, Some(StoreKind::Files)) => self.take_of_files(sequence, entry, is_later),
            (_, Some(StoreKind::Tables)) => self.take_of_tables(sequence, entry, is_later),
            (_, None) => {}
        }
        if !is_later
            && self
                .stores
                .iter()
                .any(|it| it.is_wanted && it.closed_at.is_none())
        {
            self.found = Some((position, entry.time));
        }
        self.read = sequence;
        self.read_at = self.read_at.max(entry.time);
    }

    fn vouch(&mut self, kind: StoreKind, time: Timestamp) {
        let store = &mut self.stores[kind as usize];
        if store.closed_at.is_none() {
            store.known_until = store.known_until.max(time);
        }
    }

    fn close(&mut self, kind: StoreKind) {
        let store = &mut self.stores[kind as usize];
        store.end.get_or_insert(self.read);
        store.closed_at.get_or_insert(self.read);
    }

    fn note_break(&mut self, kind: StoreKind, is_later: bool, entry: Sequence, time: Timestamp) {
        if is_later {
            self.close(kind);
        } else if self.store(kind).closed_at.is_none() {
            self.stores[kind as usize].broken_at = Some((entry, time));
        }
    }

    fn note_point(&mut self, point: Sequence, next_removal: Option<Sequence>) {
        let files_end = self.store(StoreKind::Files).end.unwrap_or(Sequence::MAX);
        if self.store(StoreKind::Tables).closed_at.is_none()
            && let Some(gate) = &mut self.gate
        {
            gate.note_point(point, next_removal.filter(|&it| it <= files_end));
            gate.forget_before(Positions::both(Sequence::MAX));
            self.held_since.take_if(|_| !gate.is_holding());
        }
    }

    fn take_of_files(&mut self, sequence: Sequence, entry: &Entry<'_>, is_later: bool) {
        self.vouch(StoreKind::Files, entry.time);
        if is_later || self.store(StoreKind::Files).closed_at.is_some() {
            self.close(StoreKind::Files);
        } else if let (Body::Change(change), Some(gate)) = (entry.body, &mut self.gate)
            && change.scope == Scope::Removal
        {
            gate.note_removal(sequence);
            self.held_since.get_or_insert(entry.time);
        }
    }

    fn take_of_tables(&mut self, sequence: Sequence, entry: &Entry<'_>, is_later: bool) {
        const TABLES: StoreKind = StoreKind::Tables;
        if self.store(TABLES).closed_at.is_some() {
            return;
        }
        match entry.body {
            Body::Commit { .. } | Body::Takeover { .. } if is_later => {
                self.vouch(TABLES, entry.time);
                self.close(TABLES);
            }
            Body::Commit { cycle, .. } => {
                self.vouch(TABLES, entry.time);
                self.stores[TABLES as usize].end = None;
                if self.migrations.extract_if(.., |it| *it == cycle).count() > 0 {
                    self.last_migration = sequence;
                }
            }
            Body::Change(change) if let Some(cycle) = change.cycle => {
                let is_new = change.scope == Scope::Names && !self.migrations.contains(&cycle.id);
                self.migrations.extend(is_new.then_some(cycle.id));
            }
            Body::Change(_) | Body::Start { .. } | Body::End { .. } if is_later => {
                self.stores[TABLES as usize].end.get_or_insert(self.read);
            }
            _ => {}
        }
    }

    /// The last entry that each store is to replay.
    pub(super) fn ends(&self) -> Positions {
        let [files, tables] = self.stores.map(|store| store.end.unwrap_or(self.read));
        match &self.gate {
            None => Positions { files, tables },
            Some(gate) if gate.is_holding() => {
                let limits = gate.limits(files);
                let closed_at = self
                    .store(StoreKind::Tables)
                    .closed_at
                    .unwrap_or(Sequence::MAX);
                Positions {
                    tables: limits.tables.min(closed_at),
                    ..limits
                }
            }
            Some(gate) => Positions {
                files,
                tables: tables.max(gate.limits(Sequence::NONE).tables),
            },
        }
    }

    /// If the stores stop short of the instant, about when that is.
    pub(super) fn held_since(&self) -> Option<Timestamp> {
        self.held_since
    }
}

#[cfg(test)]
mod tests {
    use twinlog_journal::{Change, CommitLsn, EpochNumber, ObjectId};

    use super::*;

    const POINT: Body<'_> = Body::Mark(Mark::ConsistencyPoint { next_removal: None });
    const COMMIT: Body<'_> = Body::Commit {
        store: StoreKind::Tables.id(),
        cycle: CycleId(1),
        lsn: CommitLsn(1),
    };

    fn file(scope: Scope) -> Body<'static> {
        Body::Change(Change {
            store: StoreKind::Files.id(),
            object: ObjectId(1),
            scope,
            cycle: None,
            payload: &[],
        })
    }

    /// The entries are numbered from 1, and each has its time. Returns the last of the files, and of the tables.
    fn ends_at(instant: i64, entries: &[(i64, Body<'_>)]) -> [u64; 2] {
        let mut scan = Scan::new(
            Target::Time(Timestamp(instant)),
            &StoreKind::ALL,
            Sequence::NONE,
        );
        for (number, &(time, body)) in (1..).zip(entries) {
            let position = Position {
                epoch: EpochNumber(1),
                sequence: Sequence(number),
            };
            scan.take(
                position,
                &Entry {
                    time: Timestamp(time),
                    body,
                },
            );
        }
        StoreKind::ALL.map(|store| scan.ends().of(store).0)
    }

    #[test]
    fn a_commit_that_is_journaled_after_a_later_write_still_counts() {
        let write = file(Scope::Content);
        assert_eq!(
            ends_at(25, &[(10, write), (30, write), (20, COMMIT), (40, COMMIT)]),
            [1, 3]
        );
    }

    #[test]
    fn a_removal_counts_only_with_its_consistency_point() {
        let entries = [
            (10, file(Scope::Names)),
            (20, file(Scope::Removal)),
            (15, COMMIT),
            (30, POINT),
        ];
        assert_eq!(ends_at(25, &entries), [4, 4]);
        assert_eq!(ends_at(25, &entries[..2])[0], 1);
    }
}
