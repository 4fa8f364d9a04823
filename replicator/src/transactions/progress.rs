//! What has been applied, as the workers record it together with their data.
//!
//! A crash can leave a batch applied by only some workers. Their records say which changes those
//! were, whatever the number of workers is by then.

use serde::{Deserialize, Serialize};
use twinlog_journal::{CommitLsn, ObjectId, Sequence};

use super::{Item, Route};

/// A point up to which all workers are done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level {
    /// Every commit up to this one is applied.
    pub lsn: CommitLsn,
    /// No cycle that is still to be applied has an entry up to here.
    pub needed_after: Sequence,
    /// The last entry that was read.
    pub position: Sequence,
}

/// Commits past the level that were applied ahead of their turn, for an audit. A store may keep it as JSON,
/// so the names of its fields are stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taken {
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
    pub share: CommitLsn,
    pub level: Level,
    pub taken: Option<Taken>,
}

impl Record {
    /// For a store that has every entry up to `last`, where the next primary's commits begin.
    pub fn after(last: Sequence) -> Self {
        Self::whole(Level {
            lsn: CommitLsn::default(),
            needed_after: last,
            position: last,
        })
    }

    pub fn whole(level: Level) -> Self {
        Self {
            worker: 0,
            workers: 1,
            share: level.lsn,
            level,
            taken: None,
        }
    }
}

pub(super) fn worker_of(hash: u32, workers: u32) -> u32 {
    hash % workers.max(1) + 1
}

#[derive(Default)]
pub(super) struct Progress {
    pub(super) level: Level,
    /// The records that a crash left ahead of the level.
    ahead: Vec<Record>,
    pub(super) taken: Taken,
}

impl Progress {
    /// `None` if there are no records.
    pub(super) fn recover(mut records: Vec<Record>) -> Option<Self> {
        let mut level = records.iter().map(|record| record.level).max()?;
        level.position = records.iter().map(|record| record.level.position).max()?;
        let taken = records
            .iter_mut()
            .find_map(|record| record.taken.take())
            .unwrap_or_default();
        records.retain(|record| record.share > level.lsn);
        let ahead = records;
        Some(Self {
            level,
            ahead,
            taken,
        })
    }

    /// Until then nothing may be split, so that no such record is overwritten.
    pub(super) fn is_in_step(&self) -> bool {
        self.ahead
            .iter()
            .all(|record| record.share <= self.level.lsn)
            && self.pending().is_none()
    }

    /// What a record must go on saying, until the level has passed it.
    pub(super) fn pending(&self) -> Option<&Taken> {
        Some(&self.taken).filter(|taken| taken.lsns.iter().any(|&lsn| lsn > self.level.lsn))
    }

    pub(super) fn has_out_of_order(&self, lsn: CommitLsn, item: &Item) -> bool {
        self.taken.lsns.contains(&lsn) && !self.taken.except.contains(&item.object)
    }

    /// Whether a change of a commit past the level is in the store all the same.
    pub(super) fn has(&self, lsn: CommitLsn, route: Route) -> bool {
        let took = |record: &Record| match route {
            Route::Hashed(hash) => worker_of(hash, record.workers) == record.worker,
            _ => false,
        };
        self.ahead
            .iter()
            .any(|record| lsn <= record.share && took(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level(lsn: u64) -> Level {
        Level {
            lsn: CommitLsn(lsn),
            needed_after: Sequence(lsn * 10),
            position: Sequence(lsn * 10),
        }
    }

    #[test]
    fn out_of_order_commits_are_read_as_the_first_release_stored_them() {
        let stored: Taken = serde_json::from_str(r#"{"stamps":[7],"except":[3]}"#).unwrap();
        assert_eq!(
            (stored.lsns, stored.except),
            (vec![CommitLsn(7)], vec![ObjectId(3)])
        );
    }

    #[test]
    fn only_the_shares_that_were_committed_are_left_out_after_a_crash() {
        let record = |worker, share, reached| Record {
            taken: None,
            worker,
            workers: 3,
            share: CommitLsn(share),
            level: level(reached),
        };
        let records = vec![Record::whole(level(2)), record(1, 5, 2), record(2, 9, 5)];
        let mut progress = Progress::recover(records).unwrap();
        assert_eq!(progress.level, level(5));
        assert!(!progress.is_in_step());
        let has = |lsn, hash| progress.has(CommitLsn(lsn), Route::Hashed(hash));
        assert_eq!(
            [has(9, 3), has(9, 4), has(9, 5), has(10, 4)],
            [false, true, false, false]
        );

        progress.level = level(9);
        assert!(progress.is_in_step());
        assert!(Progress::recover(Vec::new()).is_none());
    }
}
