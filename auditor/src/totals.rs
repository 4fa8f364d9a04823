//! Compares objects batch by batch, and adds up what that finds.

use std::collections::{BTreeSet, VecDeque};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use twinlog_journal::ObjectId;
use twinlog_replicator::{DEFINITIONS, Difference, DifferenceKind, Error, ObjectState, Subject};

use crate::{Auditor, Progress};

/// Bounds what one batch reads, and so how long it keeps a snapshot or a lock.
const BATCH_BYTES: u64 = 256 << 20;
const MOST_NAMES: usize = 20;

#[derive(Default)]
pub(crate) struct AuditTotals {
    pub(crate) audited: u64,
    pub(crate) skipped: u64,
    pub(crate) differences: Vec<Difference>,
    pub(crate) failures: Vec<String>,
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
        let waiting = Mutex::new(VecDeque::from_iter(
            batches(subjects, size.compared).enumerate(),
        ));
        // The rate is kept for each line to the primary.
        let has_helper =
            size.overlaps && waiting.lock().len() > 1 && !auditor.applier.is_throttled();
        let all_totals = Mutex::new(Vec::new());
        let done = Mutex::new(0);
        let work = |progress: Progress<'_>| -> Result<(), Error> {
            let mut step = || {
                let Some((index, batch)) = waiting.lock().pop_front() else {
                    return Ok(false);
                };
                let so_far = *done.lock();
                progress(so_far, subjects.len() as u64)?;
                let mut totals = Self::default();
                totals.compare_or_split(
                    auditor,
                    &batch.iter().map(|subject| subject.id).collect::<Vec<_>>(),
                )?;
                all_totals.lock().push((index, totals));
                *done.lock() += batch.len() as u64;
                Ok::<_, Error>(true)
            };
            while step().inspect_err(|_| waiting.lock().clear())? {}
            Ok(())
        };
        let runtime = Handle::current();
        std::thread::scope(|scope| {
            let helper = has_helper.then(|| {
                scope.spawn(|| {
                    let _within = runtime.enter();
                    work(&mut |_, _| Ok(()))
                })
            });
            work(progress).and(helper.map_or(Ok(()), |helper| {
                helper
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }))
        })?;
        let mut all_totals = all_totals.into_inner();
        all_totals.sort_by_key(|&(index, _)| index);
        Ok(all_totals
            .into_iter()
            .fold(Self::default(), |sum, (_, totals)| sum.plus(totals)))
    }

    fn plus(mut self, other: Self) -> Self {
        self.audited += other.audited;
        self.skipped += other.skipped;
        self.differences.extend(other.differences);
        self.failures.extend(other.failures);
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
                let name = auditor.verifier.describe(ids)?.pop().map(|(_, name)| name);
                self.failures.push(format!(
                    "cannot audit {}: {error}",
                    name.unwrap_or_default()
                ));
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    fn compare(&mut self, auditor: &Auditor, ids: &[ObjectId]) -> Result<(), Error> {
        let Auditor {
            applier,
            verifier,
            records,
            ..
        } = auditor;
        let mut audited = Vec::new();
        let mut active = Vec::new();
        let mut found = Vec::new();
        let mut skipped = 0;
        let comparison = records.begin_comparison();
        for subject in verifier.name(ids)? {
            match applier.states().state(subject.id) {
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
        self.audited += audited.len() as u64;
        self.skipped += skipped;
        let room = MOST_NAMES.saturating_sub(self.names.len());
        self.names
            .extend(audited.into_iter().take(room).map(|subject| subject.name));
        self.differences.append(&mut found);
        Ok(())
    }
}
