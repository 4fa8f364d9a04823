//! Tells a group's journal which tables have joined or left its publication.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, ObjectId, Sequence};
use twinlog_replicator::state_file::{self, encode};
use twinlog_replicator::{GroupIndex, Handover, Selection};

use super::boundary;
use super::namespace::Namespace;
use super::state::Shared;
use super::stream::require_durable;
use crate::Error;
use crate::catalog::Catalog;
use crate::change::STORE;
use crate::client::Connection;
use crate::describe::remember_names;

pub(crate) const FILE: &str = "members.state";
/// How long a start waits for short transactions, before it is left to the next survey.
const BRIEF: Duration = Duration::from_millis(500);
/// The token of a table whose entry may or may not have been written.
const IN_DOUBT: u64 = 0;

/// It is stored: add no fields.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Members {
    /// Each with its token, and the groups that had it before.
    pub(crate) tables: BTreeMap<ObjectId, (u64, Vec<Handover>)>,
    /// Each with the entry that ended its journaling.
    left: BTreeMap<ObjectId, Sequence>,
}

impl Members {
    pub(crate) fn load(directory: &Path) -> Result<Self, Error> {
        Ok(state_file::load(&directory.join(FILE))?.unwrap_or_default())
    }

    /// For a database that has just become the primary's. Each table has its token.
    pub(crate) fn begin(
        shared: &Shared,
        tables: impl Iterator<Item = (ObjectId, u64)>,
    ) -> Result<Self, Error> {
        let members = Self {
            tables: tables
                .map(|(id, token)| (id, (token, Vec::new())))
                .collect(),
            left: BTreeMap::new(),
        };
        members.save(shared).map(|()| members)
    }

    fn save(&self, shared: &Shared) -> Result<(), Error> {
        state_file::save(&shared.state_directory().join(FILE), self)?;
        *shared.database.members[shared.group.get()].lock() = self.clone();
        Ok(())
    }
}

/// Adding a table to a publication does not wait for its writers, and their rows so far are never
/// sent. So its start entry waits until the transactions that were writing it have ended.
#[derive(Default)]
pub(crate) struct Straddlers(BTreeMap<(ObjectId, u64), BTreeSet<String>>);

impl Straddlers {
    /// Leaves in `starts` only the tables that are ready.
    fn sift(
        &mut self,
        connection: &mut Connection,
        starts: &mut Vec<(ObjectId, u64)>,
    ) -> Result<(), Error> {
        self.0.retain(|table, _| starts.contains(table));
        let timeout = if starts.iter().all(|table| self.0.contains_key(table)) {
            Duration::ZERO
        } else {
            BRIEF
        };
        let began = Instant::now();
        loop {
            let writers: Vec<(ObjectId, String)> = connection.json(
                "SELECT coalesce(json_agg(json_build_array(relation::bigint, virtualtransaction)), '[]') FROM pg_locks \
                 WHERE locktype = 'relation' AND granted AND mode NOT IN ('AccessShareLock', 'RowShareLock', 'ShareUpdateExclusiveLock', 'SIReadLock') \
                 AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
            )?;
            for &table in &*starts {
                let now = BTreeSet::from_iter(
                    writers
                        .iter()
                        .filter(|(id, _)| *id == table.0)
                        .map(|(_, writer)| writer.clone()),
                );
                self.0
                    .entry(table)
                    .or_insert_with(|| now.clone())
                    .retain(|writer| now.contains(writer));
            }
            if self.0.values().all(BTreeSet::is_empty) || began.elapsed() >= timeout {
                starts.retain(|table| self.0[table].is_empty());
                return Ok(());
            }
            std::thread::sleep(BRIEF / 50);
        }
    }
}

/// False if some table must still wait for its start.
pub(crate) fn journal_changes(
    shared: &Shared,
    connection: &mut Connection,
    namespace: &Namespace<'_>,
    straddlers: &mut Straddlers,
) -> Result<bool, Error> {
    let all = &shared.database.members;
    let store = STORE;
    let wanted = BTreeMap::from_iter(namespace.members(shared.group));
    let mut members = all[shared.group.get()].lock().clone();
    let known = members.tables.len();
    for (id, token) in namespace
        .born(shared.group)
        .filter(|(id, _)| !members.left.contains_key(id))
    {
        members.tables.entry(id).or_insert((token, Vec::new()));
    }
    if members.tables.len() > known {
        remember_names(shared.state_directory(), &Catalog::read(connection)?)?;
        members.save(shared)?;
    }
    let ends: Vec<_> = members
        .tables
        .keys()
        .copied()
        .filter(|id| !wanted.contains_key(id))
        .collect();
    let is_new = |(id, token): &(ObjectId, u64)| {
        members
            .tables
            .get(id)
            .is_none_or(|(known, _)| known != token)
    };
    let mut starts: Vec<_> = wanted.into_iter().filter(is_new).collect();
    let due = starts.len();
    if due == 0 && ends.is_empty() {
        return Ok(true);
    }
    let neighbours = || {
        shared
            .rules()
            .all()
            .filter(|&(group, _)| group != shared.group)
    };
    starts.retain(|(id, _)| {
        neighbours().all(|(group, _)| !all[group.get()].lock().tables.contains_key(id))
    });
    straddlers.sift(connection, &mut starts)?;
    if starts.is_empty() && ends.is_empty() {
        return Ok(false);
    }
    // An end follows every row that was committed before it.
    boundary::until_journaled(shared, connection, None)?;
    let catalog = Catalog::read(connection)?;
    remember_names(shared.state_directory(), &catalog)?;
    // No start may follow its table's DROP.
    starts.retain(|(id, _)| catalog.tables.contains_key(id));

    for &id in ends.iter().chain(starts.iter().map(|(id, _)| id)) {
        members.tables.entry(id).or_default().0 = IN_DOUBT;
    }
    members.save(shared)?;
    for object in ends {
        members.tables.remove(&object);
        members
            .left
            .insert(object, shared.appender.append(Body::End { store, object }));
    }
    for &(object, token) in &starts {
        let handover = |(group, selection): (GroupIndex, &Selection)| {
            let end = *all[group.get()].lock().left.get(&object)?;
            Some(Handover {
                group: selection.group.clone(),
                end,
            })
        };
        let after: Vec<_> = neighbours().filter_map(handover).collect();
        shared.appender.append(Body::Start {
            store,
            object,
            detail: &encode(&after),
        });
        members.tables.insert(object, (token, after));
    }
    members
        .left
        .retain(|id, _| namespace.tables.iter().any(|table| table.id == *id));
    require_durable(shared, shared.appender.written())?;
    members.save(shared).map(|()| starts.len() == due)
}
