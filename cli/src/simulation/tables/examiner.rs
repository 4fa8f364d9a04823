//! Audits and copies single tables. A difference that nobody has caused fails the simulation.

use twinlog_auditor::{Batch, Difference, Examiner, Kind, Subject};
use twinlog_journal::ObjectId;
use twinlog_replicator::{AfterCheckpoint, Brake, Channel, Claim, Cut, Error, Lane, Pattern};

use super::compare::Snapshot;
use super::{Progress, ROWS, Rows, TABLES, id_on, name_of, progress, table_of};
use crate::simulation::tally::{self, Event};
use crate::simulation::world::Connection;

pub(crate) struct TableExaminer {
    pub(super) lane: Lane,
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

fn snapshot(channel: &mut Channel, ids: &[ObjectId]) -> Result<(Cut, Rows), Error> {
    channel.send(&ids.iter().copied().map(table_of).collect::<Vec<_>>())?;
    channel
        .receive::<Snapshot>()?
        .ok_or_else(|| Error::Busy("the primary has no snapshot".into()))
}

impl TableExaminer {
    fn members(&self) -> Vec<ObjectId> {
        progress(self.machine, self.group, Progress::ids)
    }

    /// Returns once this backup is about where the primary is.
    fn ask(&self) -> Result<Channel, Error> {
        let mut channel = self.lane.compare()?;
        self.lane
            .after(channel.receive()?, |_| Ok(()))
            .map(|()| channel)
    }

    fn copy(&self, claim: &Claim, id: ObjectId) -> Result<(), Error> {
        if !self.lane.with(|_| Ok(self.members().contains(&id)))? {
            return Err(Error::Busy("the table is not known yet".into()));
        }
        let connection = Connection::open(self.machine)?;
        let table = table_of(id);
        let (cut, rows) = snapshot(&mut self.ask()?, &[id])?;
        self.lane.after(cut.end, |turn| {
            turn.change(|turn| turn.checkpoint(AfterCheckpoint::MoreChanges))?;
            if claim.holds(id) && self.members().contains(&id) {
                claim.overwrite(id)?;
                connection.run(|server| {
                    server.store(true, |contents| contents.replace(table, rows[table]))
                })?;
                claim.copied(id, &cut.skip());
                tally::count(Event::TableCopy);
            }
            Ok(())
        })
    }
}

impl super::server::Contents {
    pub(super) fn replace(&mut self, table: usize, rows: [u64; ROWS]) {
        self.rows[table] = rows;
        self.tampered.retain(|(tampered, _)| *tampered != table);
    }
}

impl Examiner for TableExaminer {
    fn batch(&self) -> Batch {
        Batch {
            compared: TABLES,
            copied: 1,
            overlaps: false,
        }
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
        let members = self.lane.with(|_| Ok(self.members()))?;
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
            let cut;
            (cut, theirs) = snapshot(&mut channel, ids)?;
            Ok(cut)
        };
        let ours = Cut::meet(&self.lane, ask, || {
            if ids
                .iter()
                .any(|id| self.lane.roster().diverts(*id) || !self.members().contains(id))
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
                    kind: Kind::Rows,
                    detail: "its rows differ".into(),
                    id,
                })
        };
        Ok(ids.iter().filter_map(judge).collect())
    }

    fn prepare_repair(&self, _: &[Difference], _: Brake) -> Result<(), Error> {
        Ok(())
    }

    fn resync(&self, claim: &Claim) -> Result<(), Error> {
        claim.ids().try_for_each(|id| self.copy(claim, id))
    }
}
