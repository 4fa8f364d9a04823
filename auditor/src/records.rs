//! Each object's last audit. It is stored as an audit goes, so one that is cut short resumes.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::state_table::StateTable;
use twinlog_replicator::{Alarm, Code, Difference, Error, Named, Problems, Subject, first_few};

use crate::priority::Record;

/// Its record has the time of the last scheduled audit.
const SCHEDULE: ObjectId = ObjectId(u64::MAX);

/// Only what differs is kept in memory.
#[derive(Default)]
struct Known {
    outstanding: BTreeMap<ObjectId, String>,
    last_scheduled: Option<Timestamp>,
    /// The object that was last found to differ, with its name.
    latest: Option<(ObjectId, String)>,
    comparisons: Vec<Weak<Mutex<HashSet<ObjectId>>>>,
}

/// The objects that have been repaired since a comparison began.
pub(crate) struct Comparison(Arc<Mutex<HashSet<ObjectId>>>);

pub(crate) struct Records {
    file: StateTable<Record>,
    known: Mutex<Known>,
    differences: Alarm,
}

impl Records {
    pub(crate) fn open(path: PathBuf, problems: &Problems) -> Result<Self, Error> {
        let records = Self {
            file: StateTable::new(path),
            known: Mutex::default(),
            differences: problems.alarm(Code::AuditDifferences),
        };
        let rows = records
            .file
            .select(|id, record| id == SCHEDULE.0 || record.outstanding.is_some())?
            .into_iter()
            .map(|(id, record)| (ObjectId(id), Some(record)));
        records.take_in(&mut records.known.lock(), rows.collect());
        Ok(records)
    }

    pub(crate) fn get(
        &self,
        ids: impl Iterator<Item = ObjectId>,
    ) -> Result<Vec<Option<Record>>, Error> {
        Ok(self.file.get(ids.map(|id| id.0))?)
    }

    pub(crate) fn begin_comparison(&self) -> Comparison {
        let repaired = Arc::default();
        let comparisons = &mut self.known.lock().comparisons;
        comparisons.retain(|other| other.strong_count() > 0);
        comparisons.push(Arc::downgrade(&repaired));
        Comparison(repaired)
    }

    /// `Busy` if a difference may be one that has been repaired meanwhile, since nothing would clear it.
    pub(crate) fn note_audited(
        &self,
        Comparison(repaired): Comparison,
        audited: &[Named],
        differences: &[Difference],
    ) -> Result<(), Error> {
        let describe = |found: &Difference| {
            let detail = found.detail.replace('\n', " ");
            (found.id, format!("{} ({detail})", found.name))
        };
        let words: BTreeMap<_, _> = differences.iter().map(describe).collect();
        if let Some(first) = differences.first() {
            self.known.lock().latest = Some((first.id, first.name.clone()));
        }
        let now = Timestamp::now();
        self.change(|_| {
            if differences
                .iter()
                .any(|found| repaired.lock().contains(&found.id))
            {
                return Err(Error::Busy("a repair has overtaken the comparison".into()));
            }
            let row = |(&Named { id, version, .. }, before): (_, Option<Record>)| {
                (
                    id,
                    Some(Record::after(
                        before.as_ref(),
                        version,
                        words.get(&id).cloned(),
                        now,
                    )),
                )
            };
            Ok(audited
                .iter()
                .zip(self.get(audited.iter().map(|subject| subject.id))?)
                .map(row)
                .collect())
        })
    }

    /// How many objects differ, and await a repair.
    pub(crate) fn outstanding(&self) -> usize {
        self.known.lock().outstanding.len()
    }

    pub(crate) fn note_repaired(&self, ids: impl Iterator<Item = ObjectId>) -> Result<(), Error> {
        self.change(|known| {
            let mut ids: Vec<_> = ids.collect();
            for repaired in known.comparisons.iter().filter_map(Weak::upgrade) {
                repaired.lock().extend(&ids);
            }
            ids.retain(|id| known.outstanding.contains_key(id));
            let repaired_ids = |(id, record): (&ObjectId, Option<Record>)| {
                let mut record = record?;
                record.outstanding = None;
                Some((*id, Some(record)))
            };
            Ok(ids
                .iter()
                .zip(self.get(ids.iter().copied())?)
                .filter_map(repaired_ids)
                .collect())
        })
    }

    /// Forgets the objects that are gone.
    pub(crate) fn keep_only(&self, subjects: &[Subject]) -> Result<(), Error> {
        let ids = subjects.iter().map(|subject| subject.id);
        let kept: HashSet<_> = ids.chain([SCHEDULE]).collect();
        let gone = self.file.select(|id, _| !kept.contains(&ObjectId(id)))?;
        self.change(|_| {
            Ok(gone
                .into_iter()
                .map(|(id, _)| (ObjectId(id), None))
                .collect())
        })
    }

    pub(crate) fn last_scheduled(&self) -> Option<Timestamp> {
        self.known.lock().last_scheduled
    }

    pub(crate) fn note_scheduled(&self) -> Result<(), Error> {
        self.change(|_| {
            Ok(vec![(
                SCHEDULE,
                Some(Record::after(None, 0, None, Timestamp::now())),
            )])
        })
    }

    fn change(
        &self,
        rows: impl FnOnce(&Known) -> Result<Vec<(ObjectId, Option<Record>)>, Error>,
    ) -> Result<(), Error> {
        let mut known = self.known.lock();
        let rows = rows(&known)?;
        self.file
            .store(rows.iter().map(|(id, record)| (id.0, record.as_ref())))?;
        self.take_in(&mut known, rows);
        Ok(())
    }

    fn take_in(&self, known: &mut Known, rows: Vec<(ObjectId, Option<Record>)>) {
        for (id, record) in rows {
            if id == SCHEDULE {
                known.last_scheduled = record.as_ref().map(|record| record.time);
            }
            match record.and_then(|record| record.outstanding) {
                Some(found) => known.outstanding.insert(id, found),
                None => known.outstanding.remove(&id),
            };
        }
        known
            .latest
            .take_if(|(id, _)| !known.outstanding.contains_key(id));
        match first_few(known.outstanding.values().cloned()) {
            all if all.is_empty() => self.differences.mark_mended(),
            all => self.differences.raise_about(
                known.latest.as_ref().map(|(_, name)| &**name),
                format!("an audit has found differences: {all}. Run `twinlog audit --repair`"),
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use twinlog_replicator::DifferenceKind;

    #[test]
    fn a_difference_is_not_recorded_if_its_repair_ended_during_the_comparison() {
        let directory = tempfile::tempdir().unwrap();
        let records =
            Records::open(directory.path().join("audits"), &Problems::of_node("beta")).unwrap();
        let id = ObjectId(7);
        let name = String::new;
        let note = |comparison| {
            let found = Difference {
                id,
                name: name(),
                kind: DifferenceKind::Content,
                detail: name(),
            };
            records.note_audited(
                comparison,
                &[Named {
                    id,
                    version: 1,
                    name: name(),
                }],
                &[found],
            )
        };
        let overtaken = records.begin_comparison();
        records.note_repaired([id].into_iter()).unwrap();
        assert!(matches!(note(overtaken), Err(Error::Busy(_))));
        assert_eq!(records.outstanding(), 0);

        let later = records.begin_comparison();
        records.note_repaired([ObjectId(8)].into_iter()).unwrap();
        note(later).unwrap();
        assert_eq!(records.outstanding(), 1);
    }
}
