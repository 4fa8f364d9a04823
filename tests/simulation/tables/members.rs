//! Tells a group's journal which tables have joined or left its publication.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Mark, Sequence};
use twinlog_replicator::state_file::{self, encode};
use twinlog_replicator::{Error, Handover};

use super::capture::{Shared, require_durable};
use super::{STORE, TABLES, id_on};
use crate::GROUPS;

pub(super) const FILE: &str = "members.state";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Members {
    /// Each with the groups that had it before. Those are absent while its entry may or may not have been written.
    pub(super) tables: BTreeMap<usize, Option<Vec<Handover>>>,
    /// Each with the entry that ended its journaling.
    left: BTreeMap<usize, Sequence>,
}

impl Members {
    pub(super) fn of(tables: &BTreeSet<usize>) -> Self {
        Self {
            tables: tables
                .iter()
                .map(|&table| (table, Some(Vec::new())))
                .collect(),
            left: BTreeMap::new(),
        }
    }

    pub(super) fn load(directory: &Path) -> Result<Self, Error> {
        Ok(state_file::load(&directory.join(FILE))?.unwrap_or_default())
    }

    pub(super) fn store(&self, directory: &Path) -> Result<(), Error> {
        Ok(state_file::save(&directory.join(FILE), self)?)
    }

    /// The tables whose journaling is to end, and those whose journaling is to start.
    pub(super) fn due(
        &self,
        group: usize,
        publication: [usize; TABLES],
    ) -> (Vec<usize>, Vec<usize>) {
        let ends = self
            .tables
            .keys()
            .copied()
            .filter(|&table| publication[table] != group);
        let is_new = |table: &usize| {
            publication[*table] == group && self.tables.get(table).is_none_or(Option::is_none)
        };
        (ends.collect(), (0..TABLES).filter(is_new).collect())
    }
}

impl Shared {
    fn save(&self, members: &Members) -> Result<(), Error> {
        members.store(self.directory())?;
        self.common.members.lock()[self.group] = members.clone();
        Ok(())
    }

    /// False if a table must still wait for its start. The caller holds `polling`.
    pub(super) fn poll(&self) -> Result<bool, Error> {
        let connection = self.connect()?;
        let store = STORE;
        let publication = connection.run(|server| server.publication)?;
        let all = self.common.members.lock().clone();
        let mut members = all[self.group].clone();
        let neighbours = || {
            all.iter()
                .zip(GROUPS)
                .filter(|(_, name)| *name != GROUPS[self.group])
        };
        let (ends, mut starts) = members.due(self.group, publication);
        let due = starts.len();
        connection.run(|server| {
            let written = || server.writers.values().flat_map(|writer| &writer.changes);
            starts.retain(|table| {
                !written().any(|(change, _, group)| change.table == *table && *group != self.group)
                    && neighbours().all(|(other, _)| !other.tables.contains_key(table))
            })
        })?;
        if starts.is_empty() && ends.is_empty() {
            return Ok(due == 0);
        }
        self.until_journaled()?;
        members
            .tables
            .extend(ends.iter().chain(&starts).map(|&table| (table, None)));
        self.save(&members)?;
        if !ends.is_empty() {
            self.appender.append(Body::Mark(Mark::Departure));
        }
        for table in ends {
            members.tables.remove(&table);
            members.left.insert(
                table,
                self.appender.append(Body::End {
                    store,
                    object: id_on(connection.machine, table),
                }),
            );
        }
        for &table in &starts {
            let handover = |(other, name): (&Members, &str)| {
                Some(Handover {
                    group: name.into(),
                    end: *other.left.get(&table)?,
                })
            };
            let after: Vec<_> = neighbours().filter_map(handover).collect();
            self.appender.append(Body::Start {
                store,
                object: id_on(connection.machine, table),
                detail: &encode(&after),
            });
            members.tables.insert(table, Some(after));
        }
        require_durable(&self.appender, self.appender.written())?;
        self.save(&members).map(|()| starts.len() == due)
    }
}
