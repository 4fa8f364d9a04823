//! The primary's half of a copy or an audit.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, CommitLsn, Mark, Sequence};
use twinlog_replicator::{
    Channel, CopySpan, DialogueMessage, Error, Handover, QueueStart, SnapshotBoundary,
};

use super::capture::{Shared, require_durable};
use super::{Rows, Server};
use crate::kernel;

const POLL: Duration = Duration::from_millis(100);

/// A copy of the whole store, with just the commits up to `lsn`.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) origin: usize,
    pub(super) members: Vec<(usize, Vec<Handover>)>,
    /// Absent where commits wait for the copy. Each table is then copied by itself.
    pub(super) rows: Option<Rows>,
    pub(super) span: CopySpan,
    pub(super) lsn: CommitLsn,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToBackup {
    Copy(Manifest),
    /// The last entry so far, which the backup applies before it asks for a snapshot.
    Written(Sequence),
    Snapshot(SnapshotBoundary, Rows),
    /// There is none to be had just now.
    NoSnapshot,
}

/// What a backup wants a snapshot of.
#[derive(Serialize, Deserialize)]
pub(super) struct Wanted {
    pub(super) tables: Vec<usize>,
    /// Present for a copy.
    pub(super) queue_start: Option<QueueStart>,
}

impl DialogueMessage for ToBackup {}
impl DialogueMessage for Wanted {}

impl Shared {
    fn until_streaming(&self, channel: &mut Channel) -> Result<(), Error> {
        while !self.flow.lock().is_streaming {
            channel.idle(POLL)?;
        }
        Ok(())
    }

    pub(super) fn serve_copy(&self, channel: &mut Channel) -> Result<CopySpan, Error> {
        self.until_streaming(channel)?;
        let connection = self.connect()?;
        let alone = self.polling.lock();
        self.poll()?;
        let members = self.common.members.lock()[self.group].tables.clone();
        let queue_start = self.sync_acks.as_ref().map(|it| it.queue_start());
        let (as_of, place) = match queue_start {
            Some(QueueStart::StoreCopy) => self.rewind().map(|(as_of, lsn)| (as_of, Some(lsn)))?,
            _ => (self.appender.append(Body::Mark(Mark::Barrier)), None),
        };
        drop(alone);
        require_durable(&self.appender, as_of)?;
        let (rows, lsn) = if let Some(lsn) = place {
            let is_seen = |server: &mut Server| server.snapshot().1.iter().all(|it| *it > lsn);
            while !connection.until(POLL, is_seen)? {
                channel.idle(POLL)?;
            }
            (None, lsn)
        } else {
            self.until_straddlers_end(&connection)?;
            connection.run(|server| (Some(server.contents.rows), server.wal_end()))?
        };
        let members = members
            .into_iter()
            .map(|(table, after)| (table, after.unwrap_or_default()))
            .collect();
        self.until_journaled()?;
        let end = self.appender.written();
        require_durable(&self.appender, end)?;
        let span = CopySpan { as_of, end };
        channel.send(&ToBackup::Copy(Manifest {
            origin: connection.machine,
            members,
            rows,
            span,
            lsn,
        }))?;
        Ok(span)
    }

    pub(super) fn serve_snapshot(&self, channel: &mut Channel) -> Result<(), Error> {
        self.until_streaming(channel)?;
        self.until_journaled()?;
        channel.send(&ToBackup::Written(self.appender.written()))?;
        let Wanted {
            tables,
            queue_start,
        } = channel.receive()?;
        let journaled = self.appender.written();
        // A server may be slow to take it, and commits are made meanwhile.
        kernel::step(Duration::from_millis(300));
        let ((rows, unseen), end, publication) = self
            .connect()?
            .run(|server| (server.snapshot(), server.wal_end(), server.publication))?;
        self.until_journaled()?;

        let flow = self.flow.lock();
        let is_seen = |lsn: &CommitLsn| *lsn <= end && !unseen.contains(lsn);
        let later = || flow.commits.iter().skip_while(|(lsn, _)| is_seen(lsn));
        let boundary = SnapshotBoundary {
            through: later()
                .next()
                .map_or(flow.written, |(_, entry)| entry.previous()),
            out_of_order: later().map(|(lsn, _)| *lsn).filter(is_seen).collect(),
            end: flow.written,
            unseen: later()
                .map(|(lsn, _)| *lsn)
                .filter(|lsn| !is_seen(lsn))
                .collect(),
        };
        let has_earlier = queue_start == Some(QueueStart::StoreCopy)
            || (boundary.through >= journaled && unseen.iter().all(|lsn| *lsn > flow.began_at));
        let is_usable = has_earlier && tables.iter().all(|&table| publication[table] == self.group);
        drop(flow);
        if let Some(sync_acks) = &self.sync_acks
            && queue_start.is_some()
            && !has_earlier
        {
            sync_acks.waive_copy(self.appender.written());
        }
        require_durable(&self.appender, boundary.end)?;
        channel.send(&if is_usable {
            ToBackup::Snapshot(boundary, rows)
        } else {
            ToBackup::NoSnapshot
        })
    }
}
