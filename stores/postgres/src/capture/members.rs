//! Journals a start entry for each table that joins a group's publication, and an end entry for each that leaves.
//!
//! A start comes after every write that the stream has missed, so the copy that it calls for has those. An end
//! comes after every row that was committed before it. A table is never in two groups' journals at once.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use twinlog_journal::{Body, Mark, ObjectId, Sequence};
use twinlog_replicator::Handover;
use twinlog_replicator::state_file::{self, encode};

use super::boundary;
use super::namespace::Namespace;
use super::state::Capture;
use crate::Result;
use crate::catalog::Catalog;
use crate::change::STORE;
use crate::client::Connection;
use crate::describe::remember_names;

pub(super) const FILE: &str = "members.state";
/// How long a start waits for short transactions, before it is left to the next poll.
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
    pub(crate) fn load(directory: &Path) -> Result<Self> {
        Ok(state_file::load(&directory.join(FILE))?.unwrap_or_default())
    }

    /// For a database that has just become the primary's. Each table has its token.
    pub(crate) fn begin(
        capture: &Capture,
        tables: impl Iterator<Item = (ObjectId, u64)>,
    ) -> Result<Self> {
        let mut members = Self::default();
        for (id, token) in tables {
            members.tables.insert(id, (token, Vec::new()));
        }
        members.save(capture)?;
        Ok(members)
    }

    fn save(&self, capture: &Capture) -> Result<()> {
        state_file::save(&capture.state_directory().join(FILE), self)?;
        *capture.members(capture.group) = self.clone();
        Ok(())
    }
}

/// Adding a table to a publication does not wait for its writers, and their rows so far are never
/// sent. So its start entry waits until the transactions that were writing it have ended.
#[derive(Default)]
pub(crate) struct EarlierWriters(BTreeMap<(ObjectId, u64), BTreeSet<String>>);

impl EarlierWriters {
    /// Leaves in `starts` only the tables that are ready.
    fn sift(
        &mut self,
        connection: &mut Connection,
        starts: &mut Vec<(ObjectId, u64)>,
    ) -> Result<()> {
        self.0.retain(|table, _| starts.contains(table));
        let timeout = if starts.iter().all(|table| self.0.contains_key(table)) {
            Duration::ZERO
        } else {
            BRIEF
        };
        let began = Instant::now();
        loop {
            let writers: Vec<(ObjectId, String)> =
                connection.list(include_str!("../sql/writers.sql"))?;
            for &table in &*starts {
                let now = writers.iter().filter(|(id, _)| *id == table.0);
                let now: BTreeSet<_> = now.map(|(_, writer)| writer.clone()).collect();
                let awaited = self.0.entry(table).or_insert_with(|| now.clone());
                awaited.retain(|writer| now.contains(writer));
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
pub(super) fn journal_changes(
    capture: &Capture,
    connection: &mut Connection,
    namespace: &Namespace<'_>,
    earlier_writers: &mut EarlierWriters,
) -> Result<bool> {
    let store = STORE;
    let wanted: BTreeMap<_, _> = namespace.members(capture.group).collect();
    let mut members = capture.members(capture.group).clone();
    let known = members.tables.len();
    for (id, token) in namespace.born(capture.group) {
        if !members.left.contains_key(&id) {
            members.tables.entry(id).or_insert((token, Vec::new()));
        }
    }
    if members.tables.len() > known {
        remember_names(capture.state_directory(), &Catalog::read(connection)?)?;
        members.save(capture)?;
    }
    let mut ends: Vec<_> = members.tables.keys().copied().collect();
    ends.retain(|id| !wanted.contains_key(id));
    let mut starts: Vec<_> = wanted.into_iter().collect();
    starts.retain(|(id, token)| members.tables.get(id).map(|(known, _)| known) != Some(token));
    let due = starts.len();
    if due == 0 && ends.is_empty() {
        return Ok(true);
    }
    let mut others: Vec<_> = capture.rules().all().collect();
    others.retain(|&(group, _)| group != capture.group);
    // A table starts here only once the group that had it has journaled its end.
    for &(group, _) in &others {
        starts.retain(|(id, _)| !capture.members(group).tables.contains_key(id));
    }
    for table in std::mem::take(&mut capture.flow.lock().published_before_slot) {
        earlier_writers.0.insert(table, BTreeSet::new());
    }
    earlier_writers.sift(connection, &mut starts)?;
    if starts.is_empty() && ends.is_empty() {
        return Ok(false);
    }
    // An end follows every row that was committed before it.
    boundary::until_journaled(capture, connection, None)?;
    let catalog = Catalog::read(connection)?;
    remember_names(capture.state_directory(), &catalog)?;
    // No start may follow its table's DROP.
    starts.retain(|(id, _)| catalog.tables.contains_key(id));

    // Recorded before the entries, so that after a crash between the two they are written again.
    for &id in ends.iter().chain(starts.iter().map(|(id, _)| id)) {
        members.tables.entry(id).or_default().0 = IN_DOUBT;
    }
    members.save(capture)?;
    let mut elsewhere = (others.iter()).flat_map(|&(group, _)| namespace.members(group));
    if elsewhere.any(|(id, _)| ends.contains(&id)) {
        capture.appender.append(Body::Mark(Mark::Departure));
    }
    for object in ends {
        members.tables.remove(&object);
        let end = capture.appender.append(Body::End { store, object });
        members.left.insert(object, end);
    }
    for &(object, token) in &starts {
        let mut after = Vec::new();
        for &(other, selection) in &others {
            if let Some(&end) = capture.members(other).left.get(&object) {
                let group = selection.group.clone();
                after.push(Handover { group, end });
            }
        }
        capture.appender.append(Body::Start {
            store,
            object,
            detail: &encode(&after),
        });
        members.tables.insert(object, (token, after));
    }
    members
        .left
        .retain(|id, _| namespace.tables.iter().any(|table| table.id == *id));
    capture.sync_journal()?;
    members.save(capture)?;
    Ok(starts.len() == due)
}
