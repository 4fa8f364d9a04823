//! How a [`Body`] lies on the disk. Add variants at the end, and change none.

use serde::{Deserialize, Serialize};

use crate::{
    Body, Change, CommitLsn, Cycle, CycleId, Discard, Mark, ObjectId, Sequence, StoreId, Timestamp,
};

/// The first release had one store with transactions, and left it out of the entries that end a cycle.
const IMPLIED: StoreId = StoreId(1);

#[derive(Serialize, Deserialize)]
pub(crate) enum StoredMark {
    Gap(StoreId),
    Barrier,
    Resumed,
    ImpliedAbandon,
    Abandon(StoreId),
    Downtime(StoreId, Timestamp),
    Heartbeat(StoreId, Timestamp),
    ConsistencyPoint(Option<Sequence>),
    Discard(Discard),
    Departure,
    Settled(Timestamp),
}

#[derive(Serialize, Deserialize)]
pub(crate) enum StoredBody<'a> {
    Change(#[serde(borrow)] Change<'a>),
    Mark(StoredMark),
    Start(StoreId, ObjectId, &'a [u8]),
    End(StoreId, ObjectId),
    ImpliedCommit(CycleId, CommitLsn),
    ImpliedRollback(Cycle),
    ImpliedHolder(CycleId, &'a [u8]),
    Takeover(StoreId, &'a [u8]),
    Commit(StoreId, CycleId, CommitLsn),
    Rollback(StoreId, Cycle),
    Holder(StoreId, CycleId, &'a [u8]),
    Label(&'a str),
}

impl<'a> From<Body<'a>> for StoredBody<'a> {
    fn from(body: Body<'a>) -> Self {
        match body {
            Body::Change(change) => Self::Change(change),
            Body::Mark(Mark::Gap(store)) => Self::Mark(StoredMark::Gap(store)),
            Body::Mark(Mark::Barrier) => Self::Mark(StoredMark::Barrier),
            Body::Mark(Mark::Resumed) => Self::Mark(StoredMark::Resumed),
            Body::Mark(Mark::Abandon(store)) => Self::Mark(StoredMark::Abandon(store)),
            Body::Mark(Mark::Downtime { store, since }) => {
                Self::Mark(StoredMark::Downtime(store, since))
            }
            Body::Mark(Mark::Heartbeat { store, as_of }) => {
                Self::Mark(StoredMark::Heartbeat(store, as_of))
            }
            Body::Mark(Mark::ConsistencyPoint { next_removal }) => {
                Self::Mark(StoredMark::ConsistencyPoint(next_removal))
            }
            Body::Mark(Mark::Departure) => Self::Mark(StoredMark::Departure),
            Body::Mark(Mark::Settled(time)) => Self::Mark(StoredMark::Settled(time)),
            Body::Mark(Mark::Discard(discard)) => Self::Mark(StoredMark::Discard(discard)),
            Body::Start {
                store,
                object,
                detail,
            } => Self::Start(store, object, detail),
            Body::End { store, object } => Self::End(store, object),
            Body::Commit { store, cycle, lsn } => Self::Commit(store, cycle, lsn),
            Body::Rollback { store, cycle } => Self::Rollback(store, cycle),
            Body::Holder {
                store,
                cycle,
                holder,
            } => Self::Holder(store, cycle, holder),
            Body::Takeover { store, detail } => Self::Takeover(store, detail),
            Body::Label(name) => Self::Label(name),
        }
    }
}

impl<'a> From<StoredBody<'a>> for Body<'a> {
    fn from(stored: StoredBody<'a>) -> Self {
        use StoredBody as Stored;
        match stored {
            Stored::Change(change) => Self::Change(change),
            Stored::Mark(StoredMark::Gap(store)) => Self::Mark(Mark::Gap(store)),
            Stored::Mark(StoredMark::Barrier) => Self::Mark(Mark::Barrier),
            Stored::Mark(StoredMark::Resumed) => Self::Mark(Mark::Resumed),
            Stored::Mark(StoredMark::Abandon(store)) => Self::Mark(Mark::Abandon(store)),
            Stored::Mark(StoredMark::Downtime(store, since)) => {
                Self::Mark(Mark::Downtime { store, since })
            }
            Stored::Mark(StoredMark::Heartbeat(store, as_of)) => {
                Self::Mark(Mark::Heartbeat { store, as_of })
            }
            Stored::Mark(StoredMark::ConsistencyPoint(next_removal)) => {
                Self::Mark(Mark::ConsistencyPoint { next_removal })
            }
            Stored::Mark(StoredMark::Departure) => Self::Mark(Mark::Departure),
            Stored::Mark(StoredMark::Settled(time)) => Self::Mark(Mark::Settled(time)),
            Stored::Mark(StoredMark::Discard(discard)) => Self::Mark(Mark::Discard(discard)),
            Stored::Start(store, object, detail) => Self::Start {
                store,
                object,
                detail,
            },
            Stored::End(store, object) => Self::End { store, object },
            Stored::Commit(store, cycle, lsn) => Self::Commit { store, cycle, lsn },
            Stored::Rollback(store, cycle) => Self::Rollback { store, cycle },
            Stored::Holder(store, cycle, holder) => Self::Holder {
                store,
                cycle,
                holder,
            },
            Stored::Takeover(store, detail) => Self::Takeover { store, detail },
            Stored::Label(name) => Self::Label(name),
            Stored::Mark(StoredMark::ImpliedAbandon) => Self::Mark(Mark::Abandon(IMPLIED)),
            Stored::ImpliedCommit(cycle, lsn) => Stored::Commit(IMPLIED, cycle, lsn).into(),
            Stored::ImpliedRollback(cycle) => Stored::Rollback(IMPLIED, cycle).into(),
            Stored::ImpliedHolder(cycle, holder) => Stored::Holder(IMPLIED, cycle, holder).into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_entries_that_end_a_cycle_get_the_store_that_they_implied() {
        let store = StoreId(1);
        let cycle = CycleId(7);
        let whole = Cycle {
            id: cycle,
            savepoint: None,
        };
        let cases: [(&[u8], Body<'_>); 4] = [
            (&[1, 3], Body::Mark(Mark::Abandon(store))),
            (
                &[4, 7, 9],
                Body::Commit {
                    store,
                    cycle,
                    lsn: CommitLsn(9),
                },
            ),
            (
                &[5, 7, 0],
                Body::Rollback {
                    store,
                    cycle: whole,
                },
            ),
            (
                &[6, 7, 1, b'x'],
                Body::Holder {
                    store,
                    cycle,
                    holder: b"x",
                },
            ),
        ];
        for (old, body) in cases {
            assert_eq!(postcard::from_bytes(old), Ok(body));
            let new = postcard::to_stdvec(&body).unwrap();
            assert_ne!(new, old);
            assert_eq!(postcard::from_bytes(&new), Ok(body));
        }
    }
}
