//! What has been applied, as the workers record it together with their data.
//!
//! A crash can leave a batch applied by only some workers. Their records say which changes those
//! were, whatever the number of workers is by then.

use serde::{Deserialize, Serialize};
use twinlog_journal::{CommitLsn, ObjectId, Sequence};

use super::{Item, Route};

/// A place in the commits. As the low-water mark, it is where all workers are done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watermark {
    /// Every commit up to this one is applied.
    pub lsn: CommitLsn,
    /// No cycle that is still to be applied has an entry up to here.
    pub needed_after: Sequence,
    /// The last entry that was read.
    pub position: Sequence,
}

/// Commits past the low-water mark that were applied ahead of their turn, for an audit. A store may keep it as JSON,
/// so the names of its fields are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutOfOrder {
    #[serde(rename = "stamps")]
    pub(super) lsns: Vec<CommitLsn>,
    /// These were spilled at the time, and their changes were left out.
    pub(super) except: Vec<ObjectId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// From 1. Worker 0 stands for a transaction that was not split.
    pub worker: u32,
    pub workers: u32,
    /// This worker has applied its share of every commit up to this one.
    pub worker_lsn: CommitLsn,
    pub low_water: Watermark,
    pub early: Option<OutOfOrder>,
}

impl Record {
    /// For a store that has every entry up to `last`, where the next primary's commits begin.
    pub fn after(last: Sequence) -> Self {
        Self::unsplit(Watermark {
            lsn: CommitLsn::default(),
            needed_after: last,
            position: last,
        })
    }

    pub fn unsplit(low_water: Watermark) -> Self {
        Self {
            worker: 0,
            workers: 1,
            worker_lsn: low_water.lsn,
            low_water,
            early: None,
        }
    }
}

pub(super) fn worker_of(hash: u32, workers: u32) -> u32 {
    hash % workers.max(1) + 1
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) low_water: Watermark,
    /// The records that a crash left ahead of the low-water mark.
    ahead: Vec<Record>,
    pub(super) early: OutOfOrder,
}

impl Progress {
    /// `None` if there are no records.
    pub(super) fn recover(mut records: Vec<Record>) -> Option<Self> {
        let mut low_water = records.iter().map(|record| record.low_water).max()?;
        low_water.position = records
            .iter()
            .map(|record| record.low_water.position)
            .max()?;
        let early = records
            .iter_mut()
            .find_map(|record| record.early.take())
            .unwrap_or_default();
        records.retain(|record| record.worker_lsn > low_water.lsn);
        let ahead = records;
        Some(Self {
            low_water,
            ahead,
            early,
        })
    }

    /// Until then nothing may be split, so that no such record is overwritten.
    pub(super) fn is_in_step(&self) -> bool {
        self.ahead
            .iter()
            .all(|record| record.worker_lsn <= self.low_water.lsn)
            && self.pending().is_none()
    }

    /// What a record must go on saying, until the low-water mark has passed it.
    pub(super) fn pending(&self) -> Option<&OutOfOrder> {
        Some(&self.early).filter(|early| early.lsns.iter().any(|&lsn| lsn > self.low_water.lsn))
    }

    pub(super) fn has_out_of_order(&self, lsn: CommitLsn, item: &Item) -> bool {
        self.early.lsns.contains(&lsn) && !self.early.except.contains(&item.object)
    }

    /// Whether a change of a commit past the low-water mark is in the store all the same.
    pub(super) fn has(&self, lsn: CommitLsn, route: Route) -> bool {
        let took = |record: &Record| match route {
            Route::Hashed(hash) => worker_of(hash, record.workers) == record.worker,
            _ => false,
        };
        self.ahead
            .iter()
            .any(|record| lsn <= record.worker_lsn && took(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn low_water(lsn: u64) -> Watermark {
        Watermark {
            lsn: CommitLsn(lsn),
            needed_after: Sequence(lsn * 10),
            position: Sequence(lsn * 10),
        }
    }

    #[test]
    fn out_of_order_commits_are_read_as_the_first_release_stored_them() {
        let stored: OutOfOrder = serde_json::from_str(r#"{"stamps":[7],"except":[3]}"#).unwrap();
        assert_eq!(
            (stored.lsns, stored.except),
            (vec![CommitLsn(7)], vec![ObjectId(3)])
        );
    }

    #[test]
    fn only_the_shares_that_were_committed_are_left_out_after_a_crash() {
        let record = |worker, worker_lsn, reached| Record {
            early: None,
            worker,
            workers: 3,
            worker_lsn: CommitLsn(worker_lsn),
            low_water: low_water(reached),
        };
        let records = vec![
            Record::unsplit(low_water(2)),
            record(1, 5, 2),
            record(2, 9, 5),
        ];
        let mut progress = Progress::recover(records).unwrap();
        assert_eq!(progress.low_water, low_water(5));
        assert!(!progress.is_in_step());
        let has = |lsn, hash| progress.has(CommitLsn(lsn), Route::Hashed(hash));
        assert_eq!(
            [has(9, 3), has(9, 4), has(9, 5), has(10, 4)],
            [false, true, false, false]
        );

        progress.low_water = low_water(9);
        assert!(progress.is_in_step());
        assert!(Progress::recover(Vec::new()).is_none());
    }
}
