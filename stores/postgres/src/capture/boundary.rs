//! Finds which of the journal's commits a snapshot sees. It waits for no open transaction.

use std::time::{Duration, Instant};

use twinlog_journal::{CommitLsn, Sequence};
use twinlog_replicator::SnapshotBoundary;

use super::state::Shared;
use super::stream::require_durable;
use crate::Error;
use crate::client::Connection;
use crate::error::protocol;

/// A backup holds its apply meanwhile.
const TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy)]
pub(crate) struct Commit {
    pub(crate) xid: u32,
    pub(crate) lsn: CommitLsn,
    pub(crate) entry: Sequence,
}

/// The transactions that a snapshot sees, by the low half of their ids.
struct Visible {
    before: u32,
    except: Vec<u32>,
}

impl Visible {
    fn read(connection: &mut Connection, prelude: &str) -> Result<Self, Error> {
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

    fn has(&self, commit: &Commit) -> bool {
        commit.xid.wrapping_sub(self.before).cast_signed() < 0 && !self.except.contains(&commit.xid)
    }

    /// `recent` has every commit up to `end` that may be invisible.
    fn cut(&self, recent: &[Commit], end: Sequence) -> SnapshotBoundary {
        let later = &recent[recent.iter().take_while(|commit| self.has(commit)).count()..];
        SnapshotBoundary {
            through: later.first().map_or(end, |first| first.entry.previous()),
            out_of_order: later
                .iter()
                .filter(|commit| self.has(commit))
                .map(|commit| commit.lsn)
                .collect(),
            end,
        }
    }
}

/// Forgets the commits that every later snapshot sees.
pub(crate) fn prune(shared: &Shared, connection: &mut Connection) -> Result<(), Error> {
    if !shared.flow.lock().recent.is_empty() {
        let visible = Visible::read(connection, "")?;
        if let Some(_nobody_cuts) = shared.cutting.try_write() {
            shared
                .flow
                .lock()
                .recent
                .retain(|commit| !visible.has(commit));
        }
    }
    Ok(())
}

/// An earlier run may have journaled a commit that still waits for a synchronous standby.
pub(crate) fn note_waiting_commits(
    shared: &Shared,
    connection: &mut Connection,
) -> Result<(), Error> {
    let waiting: Vec<u32> = connection.json(
        "SELECT coalesce(json_agg(backend_xid::text::bigint), '[]') FROM pg_stat_activity \
         WHERE wait_event = 'SyncRep' AND backend_xid IS NOT NULL AND datname = current_database()",
    )?;
    let commits = waiting.into_iter().map(|xid| Commit {
        xid,
        lsn: CommitLsn::default(),
        entry: Sequence::NONE,
    });
    shared.flow.lock().recent.splice(..0, commits);
    Ok(())
}

/// Returns once the journal has every commit that was made before the call.
pub(crate) fn until_journaled(
    shared: &Shared,
    connection: &mut Connection,
    timeout: Option<Duration>,
) -> Result<(), Error> {
    if shared.takes_snapshots() {
        return Ok(());
    }
    let now: CommitLsn =
        connection.json("SELECT pg_logical_emit_message(true, 'twinlog', 'wait'::text) - '0/0'")?;
    let mut flow = shared.flow.lock();
    shared.flowed.wait_while_for(
        &mut flow,
        |flow| flow.is_streaming && flow.reached < now,
        timeout.unwrap_or(LONGEST_WAIT),
    );
    if flow.reached >= now {
        Ok(())
    } else {
        Err(Error::Failed(
            "capture has not caught up with the server".into(),
        ))
    }
}

/// Leaves `reader` in a transaction whose snapshot sees every commit that is journaled by now, and
/// that has run the statements `locks`. With those taken first, no TRUNCATE can come between.
pub(crate) fn take(
    shared: &Shared,
    reader: &mut Connection,
    side: &mut Connection,
    locks: &str,
) -> Result<SnapshotBoundary, Error> {
    let _keeps_recent = shared.cutting.read();
    let began = Instant::now();
    let journaled = shared.appender.written();
    loop {
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL lock_timeout = '100ms'; {locks}"
        );
        let visible = Visible::read(reader, &begin)?;
        until_journaled(shared, side, Some(TIMEOUT))?;
        let flow = shared.flow.lock();
        let cut = visible.cut(&flow.recent, flow.written);
        drop(flow);
        if cut.through >= journaled {
            return require_durable(shared, cut.end).map(|()| cut);
        }
        reader.run("ROLLBACK")?;
        if began.elapsed() > TIMEOUT {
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
    fn commits_that_pass_an_invisible_one_are_stragglers_also_where_ids_wrap() {
        let commit = |xid, number| Commit {
            xid,
            lsn: CommitLsn(number),
            entry: Sequence(number),
        };
        let recent = [
            commit(u32::MAX - 2, 10),
            commit(u32::MAX, 20),
            commit(4, 30),
            commit(9, 40),
            commit(3, 50),
        ];
        let cut = |snapshot| Visible::parse(snapshot).unwrap().cut(&recent, Sequence(60));
        let expected = |through, out_of_order: &[u64]| SnapshotBoundary {
            through: Sequence(through),
            out_of_order: out_of_order.iter().copied().map(CommitLsn).collect(),
            end: Sequence(60),
        };
        assert_eq!(
            cut("4294967295:4294967305:4294967295"),
            expected(19, &[30, 50])
        );
        assert_eq!(cut("4294967306:4294967306:"), expected(60, &[]));
    }
}
