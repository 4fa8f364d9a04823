//! Audits and copies single tables. A difference that nobody has caused fails the simulation.

use twinlog_journal::ObjectId;
use twinlog_replicator::{
    AfterCheckpoint, BatchSizes, Channel, CopyLease, CycleReplica, DeleteGuard, Difference,
    DifferenceKind, Error, Pattern, QueueStart, ReplicaAccess, SnapshotBoundary, StoreApplier,
    Subject, Verifier,
};

use super::compare::{ToBackup, Wanted};
use super::{Progress, ROWS, Rows, TABLES, id_on, name_of, obstacle, progress, table_of};
use crate::tally::{self, Event};
use crate::world::Connection;

pub(crate) struct TableVerifier {
    pub(super) applier: StoreApplier,
    pub(super) replica: ReplicaAccess<CycleReplica>,
    pub(super) machine: usize,
    pub(super) group: usize,
}

impl Progress {
    pub(super) fn ids(&self) -> Vec<ObjectId> {
        self.origin
            .iter()
            .flat_map(|&origin| self.members.iter().map(move |&table| id_on(origin, table)))
            .collect()
    }
}

fn snapshot(
    channel: &mut Channel,
    ids: &[ObjectId],
    queue_start: Option<QueueStart>,
) -> Result<(SnapshotBoundary, Rows), Error> {
    channel.send(&Wanted {
        tables: ids.iter().copied().map(table_of).collect(),
        queue_start,
    })?;
    match channel.receive()? {
        ToBackup::Snapshot(boundary, rows) => Ok((boundary, rows)),
        ToBackup::NoSnapshot => Err(Error::Busy("the primary has no snapshot".into())),
        _ => Err(Channel::unexpected()),
    }
}

impl TableVerifier {
    fn members(&self) -> Vec<ObjectId> {
        progress(self.machine, self.group, Progress::ids)
    }

    /// Returns once this backup is about where the primary is.
    fn ask(&self) -> Result<Channel, Error> {
        let mut channel = self.applier.compare()?;
        match channel.receive()? {
            ToBackup::Written(last) => self.applier.hold_after(last).map(|_| channel),
            _ => Err(Channel::unexpected()),
        }
    }

    fn copy(&self, lease: &CopyLease, id: ObjectId) -> Result<(), Error> {
        if !self
            .applier
            .hold()
            .map(|_hold| self.members().contains(&id))?
        {
            return Err(Error::Busy("the table is not known yet".into()));
        }
        let table = table_of(id);
        if let Some(reason) = obstacle(self.machine, self.group, table) {
            lease.failed(id, &Error::Busy(reason));
            return Ok(());
        }
        let connection = Connection::open(self.machine)?;
        let (boundary, rows) = snapshot(&mut self.ask()?, &[id], Some(lease.queue_start))?;
        let hold = self.applier.hold_after(boundary.end)?;
        hold.checkpoint(AfterCheckpoint::MoreChanges)?;
        if lease.holds(id) && self.members().contains(&id) {
            lease.overwrite(&[id])?;
            connection.run(|server| {
                server.store(true, |contents| contents.replace(table, rows[table]))
            })?;
            lease.copied(id, &boundary.skip());
            tally::count(Event::TableCopy);
        }
        Ok(())
    }
}

impl super::server::Contents {
    pub(super) fn replace(&mut self, table: usize, rows: [u64; ROWS]) {
        self.rows[table] = rows;
        self.tampered.retain(|(tampered, _)| *tampered != table);
    }
}

impl Verifier for TableVerifier {
    fn batch(&self) -> BatchSizes {
        BatchSizes {
            compared: TABLES,
            copied: 1,
            overlaps: false,
        }
    }

    fn kind_of_content(&self) -> DifferenceKind {
        DifferenceKind::Rows
    }

    fn subjects(&self, pattern: Option<&Pattern>) -> Result<Vec<Subject>, Error> {
        let mut ids = self.members();
        ids.retain(|&id| pattern.is_none_or(|pattern| pattern.matches(&name_of(table_of(id)))));
        Ok(self
            .describe(&ids)?
            .into_iter()
            .map(|(subject, _)| subject)
            .collect())
    }

    fn describe(&self, ids: &[ObjectId]) -> Result<Vec<(Subject, String)>, Error> {
        let members = self.applier.hold().map(|_hold| self.members())?;
        let rows = Connection::open(self.machine)?.run(|server| server.contents.rows)?;
        let describe = |&id: &ObjectId| {
            let version = rows[table_of(id)].iter().sum();
            (
                Subject {
                    id,
                    version,
                    bytes: 1,
                    is_suspect: false,
                },
                name_of(table_of(id)).to_string(),
            )
        };
        Ok(ids
            .iter()
            .filter(|id| members.contains(id))
            .map(describe)
            .collect())
    }

    fn compare(&self, ids: &[ObjectId]) -> Result<Vec<Difference>, Error> {
        let connection = Connection::open(self.machine)?;
        let mut channel = self.ask()?;
        let mut theirs = Rows::default();
        let ask = || {
            let boundary;
            (boundary, theirs) = snapshot(&mut channel, ids, None)?;
            Ok(boundary)
        };
        let ours = SnapshotBoundary::meet(&self.applier, &self.replica, ask, || {
            if ids
                .iter()
                .any(|id| self.applier.states().diverts(*id) || !self.members().contains(id))
            {
                Err(Error::Busy("a table is no longer active".into()))
            } else {
                connection.run(|server| server.contents.clone())
            }
        })?;
        tally::count(Event::Comparison);
        let judge = |&id: &ObjectId| {
            let table = table_of(id);
            assert_eq!(
                ours.rows[table], theirs[table],
                "an audit has found t{table} different"
            );
            ours.tampered
                .iter()
                .any(|(tampered, _)| *tampered == table)
                .then(|| Difference {
                    name: name_of(table).to_string(),
                    kind: DifferenceKind::Rows,
                    detail: "its rows differ".into(),
                    id,
                })
        };
        Ok(ids.iter().filter_map(judge).collect())
    }

    /// Only a rewrite calls for it.
    fn differs(&self, _: ObjectId) -> Result<bool, Error> {
        Ok(true)
    }

    fn prepare_repair(&self, _: &[Difference], _: DeleteGuard) -> Result<(), Error> {
        Ok(())
    }

    fn resync(&self, lease: &CopyLease) -> Result<(), Error> {
        lease.ids().try_for_each(|id| self.copy(lease, id))
    }
}
