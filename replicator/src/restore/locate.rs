//! Finds an instant in a line, and the bases from which it can be rebuilt. It refuses one that would not be exact.

use std::fs::File;
use std::ops::{ControlFlow, RangeInclusive};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Discard, Entry, EpochNumber, Journal, Position, Sequence, Timestamp};

use super::replay::{Monitor, Replay};
use super::scan::{Scan, Target};
use crate::history::{Base, BreakKind, Line};
use crate::{Backlog, Error, HEARTBEAT_EVERY, StoreKind};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum When {
    Time(Timestamp),
    /// Up to and including this entry.
    Entry(Option<EpochNumber>, Sequence),
    /// The latest with this name.
    Mark(String),
    /// All that the line has.
    End,
}

pub struct Located {
    pub position: Position,
    pub time: Timestamp,
    /// One for each store that was asked for.
    pub replays: Vec<Replay>,
    pub(super) line: Line,
    /// What was read of the line, or will be.
    pub(super) bases: Vec<Base>,
    pub(super) entries: RangeInclusive<Sequence>,
    _kept: File,
}

fn refused(reason: impl Into<String>) -> Error {
    Error::Refused(reason.into())
}

/// As `--at` takes it. It is rounded down, and so is no later than the time itself.
fn shown(time: Timestamp) -> String {
    format!("{:.3}", time.instant())
}

/// Visits the entries from the frame that holds `from` on.
fn read(
    journal: &Arc<Journal>,
    from: Sequence,
    monitor: &Monitor,
    mut visit: impl FnMut(Position, &Entry<'_>) -> ControlFlow<()>,
) -> Result<(), Error> {
    let mut reader = journal.reader(from);
    while let Some(frame) = reader.next_frame()? {
        monitor.check()?;
        let unknown = |_| Error::UnknownEntry(frame.first());
        for (position, entry) in frame.unpack().map_err(unknown)?.decode().map_err(unknown)? {
            if visit(position, &entry).is_break() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Most marks that are asked for are recent, so it begins with the newest segment.
fn find_mark(
    journal: &Arc<Journal>,
    name: &str,
    monitor: &Monitor,
) -> Result<Option<Position>, Error> {
    let starts = journal.segment_starts();
    for (place, &first) in starts.iter().enumerate().rev() {
        monitor.report(
            "looking for the mark",
            (starts.len() - place) as u64,
            starts.len() as u64,
        );
        let last = starts
            .get(place + 1)
            .map_or(Sequence::MAX, |next| next.previous());
        let mut found = None;
        read(journal, first, monitor, |position, entry| {
            if entry.body == Body::Label(name) {
                found = Some(position);
            }
            if position.sequence < last {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        })?;
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

impl When {
    /// Puts a mark's position in its place, if the group's history has it. Then no earlier one of that name can serve.
    pub fn resolve(&self, group_directory: &Path, monitor: &Monitor) -> Result<Self, Error> {
        if let Self::Mark(name) = self {
            for line in Line::all(group_directory)? {
                let _kept = line.keep()?;
                if let Some(found) = find_mark(&line.journal()?, name, monitor)
                    .map_err(|error| line.explain(error))?
                {
                    return Ok(Self::Entry(Some(found.epoch), found.sequence));
                }
            }
        }
        Ok(self.clone())
    }
}

/// `window` is how far back it may go.
pub fn locate(
    line: &Line,
    when: &When,
    stores: &[StoreKind],
    window: Option<Duration>,
    monitor: &Monitor,
) -> Result<Located, Error> {
    let kept = line.keep()?;
    let mut bases = Vec::new();
    for &store in stores {
        let all = line.bases(store)?;
        if all.iter().all(|base| base.span().is_partial) {
            return Err(refused(format!(
                "the history has no base of the {} yet; see `twinlog status`",
                store.objects()
            )));
        }
        bases.push((store, all));
    }
    // After the bases, so that it has the entries of each.
    let journal = line.journal()?;
    let locator = Locator {
        line,
        journal,
        bases,
        monitor,
        window,
    };
    locator.run(when, kept).map_err(|error| line.explain(error))
}

/// As [`locate`], in the newest line of a group that has the instant. `None` if it has no history.
pub fn locate_in_history(
    group_directory: &Path,
    when: &When,
    stores: &[StoreKind],
    window: Option<Duration>,
    monitor: &Monitor,
) -> Result<Option<Located>, Error> {
    let when = &when.resolve(group_directory, monitor)?;
    let mut refusal = None;
    for line in Line::all(group_directory)? {
        match locate(&line, when, stores, window, monitor) {
            // An older line ends before the present.
            Err(error @ Error::Refused(_)) if !matches!(when, When::End) => {
                _ = refusal.get_or_insert(error)
            }
            located => return located.map(Some),
        }
    }
    refusal.map_or(Ok(None), Err)
}

/// For a group that takes snapshots, whose journal has no changes: the line's first bases, as they are.
pub fn locate_bases(
    line: &Line,
    position: Position,
    stores: &[StoreKind],
    monitor: &Monitor,
) -> Result<Located, Error> {
    let journal = line.journal()?;
    let mut replays = Vec::new();
    let mut time = Timestamp::now();
    for &store in stores {
        let base = line
            .bases(store)?
            .into_iter()
            .next()
            .ok_or(Error::Cancelled)?;
        let through = base.span().exact_from;
        time = time.min(journal.time_of(through).unwrap_or(base.info.time));
        replays.push(Replay::new(
            line,
            store,
            base,
            Vec::new(),
            through,
            Backlog::of_history(&journal, &[], store),
            monitor,
        ));
    }
    Ok(Located {
        position,
        time,
        replays,
        line: line.clone(),
        bases: Vec::new(),
        entries: position.sequence..=position.sequence,
        _kept: line.keep()?,
    })
}

struct Locator<'a> {
    line: &'a Line,
    journal: Arc<Journal>,
    bases: Vec<(StoreKind, Vec<Base>)>,
    window: Option<Duration>,
    monitor: &'a Monitor,
}

fn whole(bases: &[Base]) -> impl DoubleEndedIterator<Item = &Base> + Clone {
    bases.iter().filter(|base| !base.span().is_partial)
}

/// The last base that is surely before the instant, or else the first.
fn first_scanned(bases: &[Base], target: Target) -> Option<&Base> {
    let is_before = |base: &&Base| match target {
        Target::Time(time) => base.info.time <= time,
        Target::Entry(entry) => base.info.received <= entry,
    };
    whole(bases).rfind(is_before).or(whole(bases).next())
}

impl Locator<'_> {
    fn run(&self, when: &When, kept: File) -> Result<Located, Error> {
        let last = self.journal.extent().durable;
        let target = match when {
            When::Time(time) if *time > Timestamp::now() => {
                return Err(refused("that instant is in the future"));
            }
            When::Time(time) => Target::Time(self.require_in_window(*time)?),
            When::Entry(_, entry) if *entry > last => {
                return Err(refused(format!("the history ends at entry {last}")));
            }
            When::Entry(_, entry) => Target::Entry(*entry),
            When::Mark(name) => match find_mark(&self.journal, name, self.monitor)? {
                Some(found) => Target::Entry(found.sequence),
                None => {
                    return Err(refused(format!(
                        "the history has no mark named {name:?}. To give a time, write it like \"2030-01-31 14:05\" or 10m"
                    )));
                }
            },
            When::End => Target::Entry(last),
        };
        let scan = self.scan(target)?;
        let (position, mut time) = match (scan.found, target) {
            (Some(found), Target::Time(_)) => found,
            (Some(found), Target::Entry(entry)) if found.0.sequence == entry => found,
            _ => return Err(self.too_early()),
        };
        if let When::Entry(Some(epoch), entry) = when
            && *epoch != position.epoch
        {
            return Err(refused(format!(
                "the history has no position {}:{entry}; that entry is {position}",
                epoch.0
            )));
        }
        let is_discarded = |it: &Discard| {
            (it.files_after.max(it.tables_after).next()..=it.through).contains(&position.sequence)
        };
        if scan.discards.iter().any(is_discarded) {
            return Err(refused(
                "a failover has left out the changes just before that instant; try an earlier one",
            ));
        }
        if let Target::Time(instant) = target {
            time = instant;
        }
        if !matches!(when, When::End) {
            self.require_in_window(time)?;
        }

        let mut replays = Vec::new();
        let mut used = Vec::new();
        for (store, bases) in &self.bases {
            if let Target::Time(instant) = target {
                self.require_known(&scan, *store, position.sequence, instant)?;
            }
            let base = self.choose(&scan, *store, bases)?;
            let later = bases
                .iter()
                .filter(|it| it.number > base.number)
                .cloned()
                .collect();
            let through = scan.ends().of(*store);
            let first =
                first_scanned(bases, target).map_or(base.number, |it| it.number.min(base.number));
            let is_used = |it: &&Base| it.number <= base.number || it.span().is_partial;
            used.extend(
                bases
                    .iter()
                    .skip_while(|it| it.number < first)
                    .take_while(is_used)
                    .cloned(),
            );
            let backlog = Backlog::of_history(&self.journal, &scan.discards, *store);
            replays.push(Replay::new(
                self.line,
                *store,
                base.clone(),
                later,
                through,
                backlog,
                self.monitor,
            ));
        }
        Ok(Located {
            position,
            time: scan.held_since().unwrap_or(time),
            replays,
            line: self.line.clone(),
            entries: used
                .iter()
                .map(|it| it.span().replay_after)
                .min()
                .unwrap_or_default()
                ..=used
                    .iter()
                    .map(|it| it.info.received)
                    .fold(scan.read, Sequence::max),
            bases: used,
            _kept: kept,
        })
    }

    /// It has some slack, so that the start which `status` has just shown is still taken.
    fn require_in_window(&self, time: Timestamp) -> Result<Timestamp, Error> {
        match self.window {
            Some(window) if time < Timestamp::now().before(window + window / 2) => {
                Err(self.too_early())
            }
            _ => Ok(time),
        }
    }

    fn too_early(&self) -> Error {
        let oldest = self
            .bases
            .iter()
            .filter_map(|(_, bases)| Some(whole(bases).next()?.info.time));
        let start = oldest
            .chain(self.window.map(|it| Timestamp::now().before(it)))
            .max();
        let start = start.unwrap_or_default().after(Duration::from_millis(1));
        refused(format!(
            "that instant is outside the window, which begins at {}",
            shown(start)
        ))
    }

    fn scan(&self, target: Target) -> Result<Scan, Error> {
        let start_of =
            |(_, bases): &(_, Vec<Base>)| Some(first_scanned(bases, target)?.span().replay_after);
        let start = self
            .bases
            .iter()
            .filter_map(start_of)
            .min()
            .unwrap_or_default();
        let stores: Vec<_> = self.bases.iter().map(|(store, _)| *store).collect();
        let mut scan = Scan::new(target, &stores, start);
        self.monitor.report("finding the instant", 0, 0);
        read(&self.journal, start, self.monitor, |position, entry| {
            scan.take(position, entry);
            if scan.is_done() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
        Ok(scan)
    }

    /// The journal must be known to have the store's changes up to the instant. `entry` is the last before that.
    fn require_known(
        &self,
        scan: &Scan,
        store: StoreKind,
        entry: Sequence,
        instant: Timestamp,
    ) -> Result<(), Error> {
        let found = scan.store(store);
        let mut until = found.known_until;
        if until < instant && !found.is_closed_cleanly {
            let silence = entry..=found.closed_at.unwrap_or(scan.read);
            let heard = self
                .line
                .heard()?
                .into_iter()
                .filter(|(last, _)| silence.contains(last));
            // With no word of when the link was lost, the next heartbeat may be all that is missing.
            let guess = until.after(HEARTBEAT_EVERY * 2);
            until = heard
                .map(|(_, time)| time.max(until))
                .max()
                .unwrap_or(guess);
        }
        if until >= instant {
            return Ok(());
        }
        Err(refused(format!(
            "the primary was not heard from at that instant, so the {} may have changed unseen. The last instant before it is {}",
            store.objects(),
            shown(until)
        )))
    }

    fn choose<'b>(
        &self,
        scan: &Scan,
        store: StoreKind,
        bases: &'b [Base],
    ) -> Result<&'b Base, Error> {
        let through = scan.ends().of(store);
        let is_gated = store == StoreKind::Files && self.bases.len() > 1;
        let last_point = scan
            .store(StoreKind::Tables)
            .closed_at
            .filter(|_| is_gated)
            .unwrap_or(scan.read);
        let fits = |base: &&Base| {
            base.span().exact_from <= through && (!is_gated || base.info.received <= last_point)
        };
        let base = whole(bases).rfind(fits).ok_or_else(|| self.too_early())?;

        let gap = scan
            .store(store)
            .broken_at
            .filter(|(entry, _)| *entry > base.span().replay_after && *entry <= through);
        let breaks = self.line.breaks(store)?;
        let is_wrong = breaks.iter().any(|it| {
            it.kind == BreakKind::WrongDefinitions
                && it.last_base >= base.number
                && scan.last_migration > it.after.max(base.span().exact_from)
        });
        let reason = match gap {
            Some((_, time)) => format!(
                "the journal lacks changes to the {} from before {}",
                store.objects(),
                shown(time)
            ),
            None if is_wrong => {
                "a migration shortly before it did not replay as it ran on the primary".into()
            }
            None => return Ok(base),
        };
        Err(unrestorable(
            &reason,
            whole(bases).find(|it| it.number > base.number),
        ))
    }
}

/// `next` is the base that has mended the break.
pub(super) fn unrestorable(reason: &str, next: Option<&Base>) -> Error {
    let advice = match next {
        Some(base) => format!(
            "Try an earlier one, or {} or later",
            shown(base.info.time.after(Duration::from_millis(1)))
        ),
        None => "Try an earlier one".into(),
    };
    refused(format!(
        "that instant cannot be rebuilt exactly: {reason}. {advice}"
    ))
}
