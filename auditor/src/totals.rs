//! Compares objects batch by batch, and adds up what that finds.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use twinlog_journal::ObjectId;
use twinlog_replicator::{DEFINITIONS, Difference, DifferenceKind, Error, ObjectState, Subject};

use crate::{Auditor, Progress, Report};

/// Bounds what one batch reads, and so how long it keeps a snapshot or a lock.
const BATCH_BYTES: u64 = 256 << 20;
const MOST_NAMES: usize = 20;

#[derive(Default)]
pub(crate) struct AuditTotals {
    /// It has no findings yet.
    pub(crate) report: Report,
    pub(crate) differences: Vec<Difference>,
    /// Those that were not active, or could not be compared.
    pub(crate) passed_over: BTreeSet<ObjectId>,
    /// The first few, for the history.
    pub(crate) names: Vec<String>,
}

fn batches(mut rest: &[Subject], most: usize) -> impl Iterator<Item = &[Subject]> {
    std::iter::from_fn(move || {
        let totals = rest.iter().take(most).scan(0, |total, subject| {
            *total += subject.bytes;
            Some(*total)
        });
        let count = totals.take_while(|&total| total <= BATCH_BYTES).count();
        rest.split_off(..count.max(1))
    })
}

impl AuditTotals {
    /// Batches are begun, and added up, in the order of `subjects`.
    pub(crate) fn of(
        auditor: &Auditor,
        subjects: &[Subject],
        progress: Progress<'_>,
    ) -> Result<Self, Error> {
        let size = auditor.verifier.batch();
        let waiting: VecDeque<_> = batches(subjects, size.compared).enumerate().collect();
        // The rate is kept for each line to the primary.
        let has_helper = size.overlaps && waiting.len() > 1 && !auditor.applier.is_throttled();
        let waiting = Mutex::new(waiting);
        let compared = Mutex::new(BTreeMap::new());
        let done = AtomicU64::new(0);
        let work = |progress: Progress<'_>| {
            for (index, batch) in std::iter::from_fn(|| waiting.lock().pop_front()) {
                let ids: Vec<_> = batch.iter().map(|subject| subject.id).collect();
                let mut totals = Self::default();
                progress(done.load(Relaxed), subjects.len() as u64)
                    .and_then(|()| totals.compare_or_split(auditor, &ids))
                    // That stops the other thread too.
                    .inspect_err(|_| waiting.lock().clear())?;
                compared.lock().insert(index, totals);
                done.fetch_add(batch.len() as u64, Relaxed);
            }
            Ok::<_, Error>(())
        };
        let runtime = Handle::current();
        let mut helped = Ok(());
        std::thread::scope(|scope| {
            if has_helper {
                scope.spawn(|| {
                    let _within = runtime.enter();
                    helped = work(&mut |_, _| Ok(()));
                });
            }
            work(progress)
        })?;
        let compared = compared.into_inner().into_values();
        helped.map(|()| compared.fold(Self::default(), Self::plus))
    }

    fn plus(mut self, other: Self) -> Self {
        self.report.audited += other.report.audited;
        self.report.skipped += other.report.skipped;
        self.differences.extend(other.differences);
        self.report.failures.extend(other.report.failures);
        self.passed_over.extend(other.passed_over);
        self.names.extend(other.names);
        self.names.truncate(MOST_NAMES);
        self
    }

    /// One object that cannot be read must not keep the others from being audited.
    fn compare_or_split(&mut self, auditor: &Auditor, ids: &[ObjectId]) -> Result<(), Error> {
        let applier = &auditor.applier;
        match applier.retrying(|| self.compare(auditor, ids)) {
            Err(error) if applier.require_flowing().is_err() || error.is_unreachable() => {
                Err(error)
            }
            Err(_) if ids.len() > 1 => ids
                .chunks(ids.len().div_ceil(2))
                .try_for_each(|half| self.compare_or_split(auditor, half)),
            Err(error) => {
                self.passed_over.extend(ids);
                let described = auditor.verifier.describe(ids)?;
                let name = described.last().map_or("", |(_, name)| name);
                (self.report.failures).push(format!("cannot audit {name}: {error}"));
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    fn compare(&mut self, auditor: &Auditor, ids: &[ObjectId]) -> Result<(), Error> {
        let verifier = &auditor.verifier;
        let records = &auditor.records;
        let mut audited = Vec::new();
        let mut active = Vec::new();
        let mut found = Vec::new();
        let mut skipped = 0;
        let comparison = records.begin_comparison();
        for subject in verifier.name(ids)? {
            match auditor.applier.states().state(subject.id) {
                None => active.push(subject.id),
                Some((ObjectState::Held, reason)) => {
                    let kind = match subject.id {
                        DEFINITIONS => DifferenceKind::Schema,
                        _ => verifier.kind_of_content(),
                    };
                    found.push(Difference {
                        id: subject.id,
                        name: subject.name.clone(),
                        kind,
                        detail: format!("it is held: {reason}"),
                    });
                }
                Some(_) => {
                    skipped += 1;
                    self.passed_over.insert(subject.id);
                    continue;
                }
            }
            audited.push(subject);
        }
        if !active.is_empty() {
            found.extend(verifier.compare(&active)?);
        }
        records.note_audited(comparison, &audited, &found)?;
        audited.retain(|subject| subject.id != DEFINITIONS);
        self.report.audited += audited.len() as u64;
        self.report.skipped += skipped;
        let room = MOST_NAMES.saturating_sub(self.names.len());
        self.names
            .extend(audited.into_iter().take(room).map(|subject| subject.name));
        self.differences.append(&mut found);
        Ok(())
    }
}
