//! Reads a backup's journal as it arrives, ahead of apply, and so knows what a takeover would come to.
//!
//! The [`gate`] says how far each store may be applied, and the [`forecast`] what that keeps. Both are worked
//! out again from the journal at each start. Only what the journal cannot tell is stored.

mod departures;
mod forecast;
mod gate;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use twinlog_journal::{
    Body, CycleId, Discard, Entry, Frame, Journal, Mark, Scope, Sequence, Timestamp,
};

use self::departures::Outlook;
pub(crate) use self::departures::Outlooks;
use self::forecast::{Forecast, Hindrance};
pub(crate) use self::forecast::{Prospect, StoreState};

pub(crate) use self::gate::{Gate, Positions};
use crate::heartbeats::Heartbeat;
use crate::{Alarm, Code, Error, Problems, StoreKind, state_file};

pub(crate) const LOOKAHEAD_FILE: &str = "lookahead.state";
pub(crate) const OUT_OF_ORDER: &str =
    "files have been removed here ahead of the primary's tables, so a row may lack its file";

/// It is stored: add no fields.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Stored {
    has_given_way: bool,
    /// What a takeover leaves out, if the journal still ends there.
    held_back: Option<Discard>,
    /// Where each store's last snapshot stands, and when it was begun.
    snapshots: BTreeMap<StoreKind, (Sequence, Timestamp)>,
    /// When an object last left that another group may have yet to copy.
    departed_at: Option<Timestamp>,
}

/// What the takeover that a group has prepared for leaves out. `last` is its journal's last entry.
pub(crate) fn held_back(group_directory: &Path, last: Sequence) -> Result<Option<Discard>, Error> {
    let stored: Option<Stored> = state_file::load(&group_directory.join(LOOKAHEAD_FILE))?;
    Ok(stored
        .and_then(|it| it.held_back)
        .filter(|it| it.through == last))
}

#[derive(Default)]
struct Inner {
    /// The last entry that has been read.
    last: Sequence,
    gate: Gate,
    forecast: Forecast,
    /// The open cycles that change definitions.
    migrations: HashSet<CycleId>,
    /// Where the stores stop for each downtime mark that came while some removal was not covered.
    early_stops: Vec<Positions>,
    /// Where a pause is to stop.
    ceiling: Option<Positions>,
}

pub(crate) struct Lookahead {
    journal: Arc<Journal>,
    file: PathBuf,
    out_of_order: Alarm,
    /// The group journals both files and rows.
    is_ordered: bool,
    /// Held while the journal is being read. It is false until that has been done once.
    has_begun: Mutex<bool>,
    stored: Mutex<Stored>,
    inner: Mutex<Inner>,
    /// How far each store may be applied now.
    limits: watch::Sender<Positions>,
}

impl Inner {
    /// For a journal that is to be read from the entry after `last`.
    fn new(last: Sequence, stored: &Stored, is_ordered: bool) -> Self {
        let mut inner = Self {
            last,
            ..Self::default()
        };
        if stored.has_given_way && is_ordered {
            inner.gate = Gate::open_from(last);
        }
        for (&store, &(through, as_of)) in &stored.snapshots {
            inner.forecast.note_heartbeat(store, through, as_of);
        }
        if let Some(at) = stored.departed_at {
            inner.forecast.note_departure(at);
        }
        inner
    }

    fn take(&mut self, frame: &Frame, is_ordered: bool) {
        let follows_hole = frame.first() > self.last.next();
        let may_hide_departure = follows_hole && self.last != Sequence::NONE;
        if follows_hole {
            self.note_hole(frame.first().previous(), is_ordered);
        }
        let unpacked = frame.unpack().ok();
        let Some(entries) = unpacked.as_ref().and_then(|it| it.decode().ok()) else {
            // Apply reports it.
            return self.note_hole(frame.last(), is_ordered);
        };
        for (position, entry) in entries {
            if position.sequence > self.last {
                self.last = position.sequence;
                if may_hide_departure || entry.body == Body::Mark(Mark::Departure) {
                    self.forecast.note_departure(entry.time);
                }
                self.take_entry(&entry, is_ordered);
            }
        }
    }

    /// Every store is resynced, so no removal waits for a point that may have been lost. But the hole may hide
    /// one, so what follows it does.
    fn note_hole(&mut self, through: Sequence, is_ordered: bool) {
        for store in StoreKind::ALL {
            self.forecast
                .note_obstacle(store, Hindrance::Break, self.last, through);
        }
        self.gate
            .note_point(through, is_ordered.then(|| through.next()));
        self.last = through;
    }

    fn take_entry(&mut self, entry: &Entry<'_>, is_ordered: bool) {
        let sequence = self.last;
        let store = entry.body.store().and_then(StoreKind::of);
        let mut after = sequence.previous();
        let mut hindrance = None;
        let mut is_removal = false;
        match entry.body {
            Body::Change(change) => match (change.scope, change.cycle) {
                (Scope::Removal, _) => is_removal = true,
                (Scope::Names, Some(cycle)) => _ = self.migrations.insert(cycle.id),
                _ => {}
            },
            Body::Commit { cycle, .. } if self.migrations.remove(&cycle) => {
                hindrance = Some(Hindrance::Doubt)
            }
            Body::Rollback { cycle, .. } if cycle.savepoint.is_none() => {
                _ = self.migrations.remove(&cycle.id)
            }
            Body::Mark(Mark::Abandon(_)) => self.migrations.clear(),
            Body::Start { .. } => hindrance = Some(Hindrance::Doubt),
            Body::Mark(mark @ (Mark::Gap(_) | Mark::Downtime { .. })) => {
                if matches!(mark, Mark::Downtime { .. }) && self.gate.held_back(after).is_some() {
                    let stop = self.gate.limits(after);
                    after = stop.files;
                    self.early_stops.push(stop);
                }
                hindrance = Some(Hindrance::Break);
                is_removal = store == Some(StoreKind::Files);
            }
            Body::Mark(Mark::Heartbeat { store, as_of }) => {
                if let Some(store) = StoreKind::of(store) {
                    // It was true before its own entry, so it also holds for a store that stops there.
                    self.forecast
                        .note_heartbeat(store, sequence.previous(), as_of);
                }
                self.gate.note_time(entry.time);
            }
            Body::Mark(Mark::ConsistencyPoint { next_removal }) if is_ordered => {
                self.gate.note_point(sequence, next_removal)
            }
            Body::Mark(Mark::Discard(discard)) => self.gate.note_discard(sequence, discard),
            _ => {}
        }
        if is_removal && is_ordered {
            self.gate.note_removal(sequence);
        }
        if let Some((store, hindrance)) = store.zip(hindrance) {
            self.forecast
                .note_obstacle(store, hindrance, after, sequence);
        }
    }
}

impl Lookahead {
    /// Nothing may be applied until `catch_up` has been called.
    pub(crate) fn open(
        journal: &Arc<Journal>,
        group_directory: &Path,
        is_ordered: bool,
        problems: &Problems,
    ) -> Result<Self, Error> {
        let file = group_directory.join(LOOKAHEAD_FILE);
        let stored = state_file::load(&file)?.unwrap_or_default();
        Ok(Self {
            journal: Arc::clone(journal),
            inner: Mutex::new(Inner::new(Sequence::NONE, &stored, is_ordered)),
            stored: Mutex::new(stored),
            has_begun: Mutex::new(false),
            out_of_order: problems.alarm(Code::OutOfOrder),
            limits: watch::Sender::new(Positions::both(Sequence::NONE)),
            is_ordered,
            file,
        })
    }

    pub(crate) fn is_ordered(&self) -> bool {
        self.is_ordered
    }

    /// Reads the journal, at a start and after damage has cut its end off. No store needs the entries up to
    /// `needed_after`. It blocks.
    pub(crate) fn catch_up(&self, needed_after: Sequence) {
        let mut has_begun = self.has_begun.lock();
        let durable = self.journal.extent().durable;
        if *has_begun && self.inner.lock().last <= durable {
            return;
        }
        let stored = self.stored.lock().clone();
        let mut inner = Inner::new(needed_after.min(durable), &stored, self.is_ordered);
        let mut reader = self.journal.reader(inner.last.next());
        while let Ok(Some(frame)) = reader.next_frame() {
            inner.take(&frame, self.is_ordered);
        }
        if inner.last < durable {
            inner.note_hole(durable, self.is_ordered);
        }
        // The points that were read again may all be from before it gave way.
        if stored.has_given_way {
            inner.gate.give_way();
        }
        self.change(|old| {
            *old = Inner {
                ceiling: old.ceiling,
                ..inner
            }
        });
        *has_begun = true;
    }

    /// For frames that have just become durable. It blocks.
    pub(crate) fn take(&self, frames: &[Frame]) {
        let _alone = self.has_begun.lock();
        self.change(|inner| {
            frames
                .iter()
                .for_each(|frame| inner.take(frame, self.is_ordered))
        });
    }

    /// Those that the link has carried. One whose entry has yet to arrive is dropped, since a crash of the
    /// primary could give its number to another.
    pub(crate) fn note_heartbeats(&self, heartbeats: &[Heartbeat]) {
        self.change(|inner| {
            for beat in heartbeats.iter().filter(|beat| beat.through <= inner.last) {
                inner
                    .forecast
                    .note_heartbeat(beat.store, beat.through, beat.as_of);
                inner.gate.note_time(beat.as_of);
            }
        });
    }

    /// A store that journals no changes has its snapshots for heartbeats.
    pub(crate) fn note_snapshot(
        &self,
        store: StoreKind,
        through: Sequence,
        as_of: Timestamp,
    ) -> Result<(), Error> {
        self.inner
            .lock()
            .forecast
            .note_heartbeat(store, through, as_of);
        self.remember(|stored| _ = stored.snapshots.insert(store, (through, as_of)))
    }

    /// For a backup that cannot wait for a consistency point, or has no state to keep consistent.
    pub(crate) fn give_way(&self) {
        self.change(|inner| inner.gate.give_way());
    }

    /// Whether files may have been removed ahead of the tables.
    pub(crate) fn has_given_way(&self) -> bool {
        self.inner.lock().gate.has_given_way()
    }

    /// The places before a downtime mark where the stores last went together. They are to act there as at the mark.
    pub(crate) fn early_stops(&self) -> Vec<Positions> {
        self.inner.lock().early_stops.clone()
    }

    pub(crate) fn limit(&self, store: StoreKind) -> Sequence {
        self.limits.borrow().of(store)
    }

    /// Returns once the store may apply `entry`.
    pub(crate) async fn until_allowed(&self, store: StoreKind, entry: Sequence) {
        let _ = self
            .limits
            .subscribe()
            .wait_for(|it| it.of(store) >= entry)
            .await;
    }

    /// It tells of every arrival.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Positions> {
        self.limits.subscribe()
    }

    /// Whether some removal waits for a consistency point.
    pub(crate) fn is_holding(&self) -> bool {
        let inner = self.inner.lock();
        inner.gate.held_back(inner.last).is_some()
    }

    /// The entries that a new primary has left out, and that this backup can skip.
    pub(crate) fn discards(&self) -> Vec<Discard> {
        self.inner.lock().gate.discards().to_vec()
    }

    /// Records what a takeover leaves out, once nothing more arrives.
    pub(crate) fn prepare_takeover(&self) -> Result<(), Error> {
        let inner = self.inner.lock();
        let held_back = inner.gate.held_back(inner.last);
        drop(inner);
        self.remember(|stored| stored.held_back = held_back)
    }

    /// Has the stores stop at the first place from `from` on where they go together, and returns that.
    pub(crate) fn stop_after(&self, from: Positions) -> Option<Positions> {
        self.change(|inner| {
            inner.ceiling = inner.gate.next_stop(from, inner.last);
            inner.ceiling
        })
    }

    pub(crate) fn lift_ceiling(&self) {
        self.change(|inner| inner.ceiling = None);
    }

    pub(crate) fn prospect(
        &self,
        stores: &[StoreState],
        group: &str,
        outlooks: &Mutex<Outlooks>,
    ) -> Prospect {
        let applied = |kind| {
            let mut all = stores.iter();
            all.find(|it| it.kind == kind)
                .map_or(Sequence::NONE, |it| it.applied)
        };
        let durable = self.journal.extent().durable;
        let inner = &mut *self.inner.lock();
        (inner.early_stops).retain(|stop| {
            StoreKind::ALL
                .into_iter()
                .any(|kind| applied(kind) <= stop.of(kind))
        });
        inner.gate.forget_before(Positions {
            files: applied(StoreKind::Files),
            tables: applied(StoreKind::Tables),
        });
        let forecast = &mut inner.forecast;
        let mut prospect = forecast.review(stores, inner.gate.limits(inner.last.min(durable)));
        let outlook = Outlook {
            stores: stores.iter().map(|it| it.kind).collect(),
            as_of: prospect.as_of,
            departed_at: forecast.departure.map(|it| it.at),
        };
        if outlooks.lock().note(group, outlook) {
            forecast.departure = None;
        }
        if let Some(departure) = forecast.departure {
            prospect.as_of = prospect.as_of.min(departure.whole_as_of);
        }
        prospect
    }

    fn change<T>(&self, change: impl FnOnce(&mut Inner) -> T) -> T {
        let mut inner = self.inner.lock();
        let done = change(&mut inner);
        // Recorded before anything is applied by it. A full disk may be why it gives way, so it goes on without.
        let has_given_way = inner.gate.has_given_way();
        let recorded = self.remember(|stored| {
            stored.has_given_way = has_given_way;
            stored.departed_at = inner.forecast.departure.map(|it| it.at);
        });
        if let Err(error) = recorded {
            tracing::warn!("{error}");
        }
        if has_given_way {
            self.out_of_order.update(&format!(
                "{OUT_OF_ORDER}; `twinlog wait` returns once those have caught up"
            ));
        } else {
            self.out_of_order.clear();
        }
        let limits = inner.gate.limits(inner.last);
        let ceiling = inner.ceiling.unwrap_or(limits);
        self.limits.send_replace(Positions {
            files: limits.files.min(ceiling.files),
            tables: limits.tables.min(ceiling.tables),
        });
        done
    }

    fn remember(&self, change: impl FnOnce(&mut Stored)) -> Result<(), Error> {
        let mut stored = self.stored.lock();
        let mut changed = stored.clone();
        change(&mut changed);
        if changed != *stored {
            state_file::save(&self.file, &changed)?;
            *stored = changed;
        }
        Ok(())
    }
}
