//! The primary's half of a copy or an audit.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, CommitLsn, Mark, Sequence};
use twinlog_replicator::{Channel, CopySpan, DialogueMessage, Error, Handover, SnapshotBoundary};

use super::Rows;
use super::capture::{Shared, require_durable};
use crate::kernel;

const POLL: Duration = Duration::from_millis(100);

/// A copy of the whole store, with just the commits up to `lsn`.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) origin: usize,
    pub(super) members: Vec<(usize, Vec<Handover>)>,
    pub(super) rows: Rows,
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

/// The tables that a backup wants a snapshot of.
#[derive(Serialize, Deserialize)]
pub(super) struct Wanted(pub(super) Vec<usize>);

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
        let as_of = self.appender.append(Body::Mark(Mark::Barrier));
        drop(alone);
        require_durable(&self.appender, as_of)?;
        self.until_straddlers_end(&connection)?;
        let (rows, lsn) = connection.run(|server| (server.contents.rows, server.wal_end()))?;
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
        let Wanted(tables) = channel.receive()?;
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
        };
        let is_usable = boundary.through >= journaled
            && unseen.iter().all(|lsn| *lsn > flow.began_at)
            && tables.iter().all(|&table| publication[table] == self.group);
        drop(flow);
        require_durable(&self.appender, boundary.end)?;
        channel.send(&if is_usable {
            ToBackup::Snapshot(boundary, rows)
        } else {
            ToBackup::NoSnapshot
        })
    }
}
