//! Finds exactly which of the journal's commits a snapshot sees. It waits for no open transaction.
//!
//! A snapshot is not a position in the journal. A commit is decoded as soon as it is in the WAL, but becomes
//! visible only later, so a snapshot may see a later commit and not an earlier one. Capture therefore keeps
//! the recent commits with their transaction ids, and each is tested against the snapshot.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use twinlog_journal::{CommitLsn, Sequence};
use twinlog_replicator::{QueueStart, SnapshotBoundary};

use super::heartbeat::flush_wal;
use super::state::Capture;
use crate::client::Connection;
use crate::error::protocol;
use crate::{Error, Result};

/// A backup holds its apply meanwhile.
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub(crate) struct Commit {
    pub(super) xid: u32,
    pub(crate) lsn: CommitLsn,
    pub(crate) entry: Sequence,
    /// It is known to have only changes to rows, and to the roles.
    pub(super) is_plain: bool,
}

/// The transactions that a snapshot sees, by the low half of their ids.
pub(super) struct Visible {
    before: u32,
    except: Vec<u32>,
}

impl Visible {
    pub(super) fn read(connection: &mut Connection, prelude: &str) -> Result<Self> {
        let text = connection.text(&format!("{prelude} SELECT pg_current_snapshot()"))?;
        Self::parse(&text.unwrap_or_default()).ok_or_else(|| protocol("a malformed snapshot"))
    }

    fn parse(text: &str) -> Option<Self> {
        let mut ids = text
            .split([':', ','])
            .filter(|id| !id.is_empty())
            .skip(1)
            .map(|id| Some(id.parse::<u64>().ok()? as u32));
        Some(Self {
            before: ids.next()??,
            except: ids.collect::<Option<_>>()?,
        })
    }

    /// Ids wrap around, so they are compared by their distance, as the server does.
    fn has(&self, commit: &Commit) -> bool {
        commit.xid.wrapping_sub(self.before).cast_signed() < 0 && !self.except.contains(&commit.xid)
    }

    /// Whether each commit up to `last` that it does not see is `excused`. One that is in `recent` more than once
    /// needs that only once.
    pub(super) fn lacks_only(
        &self,
        recent: &[Commit],
        last: Sequence,
        excused: impl Fn(&Commit) -> bool,
    ) -> bool {
        let unseen = || recent.iter().filter(|commit| !self.has(commit));
        let excused: HashSet<_> = unseen().filter(|it| excused(it)).map(|it| it.xid).collect();
        unseen().all(|commit| commit.entry > last || excused.contains(&commit.xid))
    }

    /// `recent` has every commit up to `end` that may be invisible.
    fn boundary(&self, recent: &[Commit], end: Sequence) -> SnapshotBoundary {
        let later = &recent[recent.iter().take_while(|commit| self.has(commit)).count()..];
        SnapshotBoundary {
            through: later.first().map_or(end, |first| first.entry.previous()),
            out_of_order: later
                .iter()
                .filter(|commit| self.has(commit))
                .map(|commit| commit.lsn)
                .collect(),
            end,
            unseen: later
                .iter()
                .filter(|commit| !self.has(commit))
                .map(|commit| commit.lsn)
                .collect(),
        }
    }
}

/// Whether every journaled commit that is not plain has become visible. One that waits for a synchronous standby has not.
pub(super) fn sees_special_commits(capture: &Capture, connection: &mut Connection) -> Result<bool> {
    if capture.flow.lock().recent.iter().all(|it| it.is_plain) {
        return Ok(true);
    }
    let visible = Visible::read(connection, "")?;
    let flow = capture.flow.lock();
    Ok(visible.lacks_only(&flow.recent, Sequence::MAX, |it| it.is_plain))
}

/// Forgets the commits that every later snapshot sees.
pub(super) fn prune(capture: &Capture, connection: &mut Connection) -> Result<()> {
    if !capture.flow.lock().recent.is_empty() {
        let visible = Visible::read(connection, "")?;
        if let Some(_nobody_needs_them) = capture.finding_boundary.try_write() {
            let mut flow = capture.flow.lock();
            flow.recent.retain(|commit| !visible.has(commit));
        }
    }
    Ok(())
}

/// An earlier run may have journaled a commit that still waits for a synchronous standby.
pub(super) fn note_waiting_commits(capture: &Capture, connection: &mut Connection) -> Result<()> {
    let waiting: Vec<u32> = connection.list(
        "SELECT backend_xid::text::bigint FROM pg_stat_activity \
         WHERE wait_event = 'SyncRep' AND backend_xid IS NOT NULL AND datname = current_database()",
    )?;
    let commits = waiting.into_iter().map(|xid| Commit {
        xid,
        lsn: CommitLsn::default(),
        entry: Sequence::NONE,
        is_plain: false,
    });
    capture.flow.lock().recent.splice(..0, commits);
    Ok(())
}

/// Returns once the journal has every commit that was made before the call.
pub(crate) fn until_journaled(
    capture: &Capture,
    connection: &mut Connection,
    timeout: Option<Duration>,
) -> Result<()> {
    if !capture.mode().journals_changes() {
        return Ok(());
    }
    let now = flush_wal(connection)?;
    let mut flow = capture.flow.lock();
    capture.flowed.wait_while_for(
        &mut flow,
        |flow| flow.is_streaming && flow.reached < now,
        timeout.unwrap_or(LONGEST_WAIT),
    );
    if flow.reached < now {
        return Err(Error::Failed(
            "capture has not caught up with the server".into(),
        ));
    }
    Ok(())
}

/// What a snapshot is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Usage {
    Comparison,
    Copy(QueueStart),
}

/// Leaves `reader` in a transaction whose snapshot sees every commit that is journaled by now, but for those
/// that the backup has in its queues, and that has run the statements `locks`. With those taken first, no TRUNCATE can come between.
pub(crate) fn take(
    capture: &Capture,
    reader: &mut Connection,
    side: &mut Connection,
    locks: &str,
    usage: Usage,
) -> Result<SnapshotBoundary> {
    let _keeps_recent = capture.finding_boundary.read();
    let began = Instant::now();
    let journaled = capture.appender.written();
    if usage == Usage::Copy(QueueStart::Lease) {
        capture.database.waive_copy();
    }
    loop {
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '100ms'; {locks}"
        );
        let visible = Visible::read(reader, &begin)?;
        until_journaled(capture, side, Some(TIMEOUT))?;
        let flow = capture.flow.lock();
        let boundary = visible.boundary(&flow.recent, flow.written);
        let is_queued = |it: &Commit| it.is_plain && usage == Usage::Copy(QueueStart::StoreCopy);
        let is_usable = visible.lacks_only(&flow.recent, journaled, is_queued);
        drop(flow);
        if is_usable {
            return capture.require_durable(boundary.end).map(|()| boundary);
        }
        reader.run("ROLLBACK")?;
        if began.elapsed() > TIMEOUT {
            if usage != Usage::Comparison {
                capture.database.waive_copy();
            }
            return Err(Error::Failed(
                "a commit is journaled and not yet visible; it may be waiting for a synchronous \
                 standby"
                    .into(),
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commits_that_pass_an_invisible_one_are_out_of_order_also_where_ids_wrap() {
        let commit = |xid, number| Commit {
            xid,
            lsn: CommitLsn(number),
            entry: Sequence(number),
            is_plain: true,
        };
        let recent = [
            commit(u32::MAX - 2, 10),
            commit(u32::MAX, 20),
            commit(4, 30),
            commit(9, 40),
            commit(3, 50),
        ];
        let boundary = |snapshot| {
            Visible::parse(snapshot)
                .unwrap()
                .boundary(&recent, Sequence(60))
        };
        let expected = |through, out_of_order: &[u64], unseen: &[u64]| SnapshotBoundary {
            through: Sequence(through),
            out_of_order: out_of_order.iter().copied().map(CommitLsn).collect(),
            end: Sequence(60),
            unseen: unseen.iter().copied().map(CommitLsn).collect(),
        };
        assert_eq!(
            boundary("4294967295:4294967305:4294967295"),
            expected(19, &[30, 50], &[20, 40])
        );
        assert_eq!(boundary("4294967306:4294967306:"), expected(60, &[], &[]));
    }
}
