//! Journals the states of sequences, which the stream never has.
//!
//! They are read before each batch of commits is journaled. So a backup that has a row also has
//! its sequence past that row's value. A poll of the catalog reads them too, for those that move with no commit.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Deserialize;
use twinlog_journal::{CommitLsn, Cycle, ObjectId, Sequence};

use super::migration::Migration;
use super::state::Capture;
use crate::Result;
use crate::change::{SequenceState, TableChange};
use crate::client::{Connection, MOST_LOCKED, number_array};

/// As `sql/sequences.sql` gives it, which is as an array in this order.
#[derive(Deserialize)]
struct SequenceRow {
    id: ObjectId,
    /// 0 if it belongs to none.
    table: ObjectId,
    last_value: Option<i64>,
    is_called: bool,
}

impl SequenceRow {
    fn state(&self) -> Option<SequenceState> {
        Some(SequenceState {
            last_value: self.last_value?,
            is_called: self.is_called,
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum IfLocked {
    Skip,
    Fail,
}

/// `read` gives those that follow an oid. Each call must be a transaction, so that few are locked at once.
fn in_pages(mut read: impl FnMut(u64) -> Result<Vec<SequenceRow>>) -> Result<Vec<SequenceRow>> {
    let mut all = Vec::<SequenceRow>::new();
    loop {
        let page = read(all.last().map_or(0, |last| last.id.0))?;
        let is_last = page.len() < MOST_LOCKED;
        all.extend(page);
        if is_last {
            return Ok(all);
        }
    }
}

fn read(connection: &mut Connection, if_locked: IfLocked) -> Result<Vec<SequenceRow>> {
    let skips = if_locked == IfLocked::Skip;
    in_pages(|after| {
        connection.list(&format!(
            "SELECT twinlog.sequences({skips}, {after}, {MOST_LOCKED})"
        ))
    })
}

fn being_written(connection: &mut Connection) -> Result<Vec<ObjectId>> {
    connection.list(include_str!("../sql/being_written.sql"))
}

/// On either node, by this server's own oids. Those that are locked are left out.
pub(crate) fn read_states(
    connection: &mut Connection,
) -> Result<BTreeMap<ObjectId, SequenceState>> {
    let rows = read(connection, IfLocked::Skip)?;
    let state = |row: &SequenceRow| Some((row.id, row.state()?));
    Ok(rows.iter().filter_map(state).collect())
}

#[derive(Default)]
pub(crate) struct Sequences {
    /// As they were last journaled, each with its table.
    journaled: HashMap<ObjectId, (ObjectId, SequenceState)>,
    /// They were read after every commit up to here.
    read_after: CommitLsn,
    is_empty: bool,
    /// No state has been journaled after this entry.
    pub(super) last_entry: Sequence,
    /// The next poll journals even those that have not changed.
    restates: bool,
}

/// A sequence goes with its table, or else with the owner group.
fn is_carried(capture: &Capture, table: ObjectId) -> bool {
    let mut groups = capture.rules().all().map(|(group, _)| group);
    let carrier = groups.find(|&group| capture.members(group).tables.contains_key(&table));
    carrier.map_or(capture.is_owner_group(), |group| group == capture.group)
}

/// Those that this group carries. It fails if one is locked, as by an open restart.
pub(crate) fn read_all(
    capture: &Capture,
    connection: &mut Connection,
) -> Result<Vec<(ObjectId, SequenceState)>> {
    let mut rows = read(connection, IfLocked::Fail)?;
    rows.retain(|row| is_carried(capture, row.table));
    let state = |row: &SequenceRow| Some((row.id, row.state()?));
    Ok(rows.iter().filter_map(state).collect())
}

/// Those that this group carries, and that are not locked.
pub(crate) fn read_carried(
    capture: &Capture,
    connection: &mut Connection,
) -> Result<BTreeMap<ObjectId, SequenceState>> {
    let mut rows = read(connection, IfLocked::Skip)?;
    rows.retain(|row| is_carried(capture, row.table));
    let state = |row: &SequenceRow| Some((row.id, row.state()?));
    Ok(rows.iter().filter_map(state).collect())
}

impl Sequences {
    fn journal(&mut self, capture: &Capture, rows: Vec<SequenceRow>) {
        for row in rows {
            if let Some(state) = row.state()
                && self.journaled.get(&row.id) != Some(&(row.table, state))
                && is_carried(capture, row.table)
            {
                self.journaled.insert(row.id, (row.table, state));
                capture.append(row.id, None, &TableChange::Sequence(state));
                self.last_entry = capture.appender.written();
            }
        }
    }

    pub(crate) fn restate(&mut self) {
        self.restates = true;
    }

    /// Also those that have been set, and not used since.
    pub(crate) fn journal_all(
        &mut self,
        capture: &Capture,
        connection: &mut Connection,
    ) -> Result<()> {
        let rows = read(connection, IfLocked::Skip)?;
        let readable = rows.iter().filter(|row| row.last_value.is_some());
        let present: HashSet<_> = readable.map(|row| row.id).collect();
        let restates = std::mem::take(&mut self.restates);
        self.journaled
            .retain(|id, _| present.contains(id) && !restates);
        self.is_empty &= rows.is_empty();
        self.journal(capture, rows);
        Ok(())
    }

    /// For a commit that waits, and is not in the stream. One that has moved a sequence still has its lock on that.
    pub(super) fn journal_if_in_use(
        &mut self,
        capture: &Capture,
        connection: &mut Connection,
    ) -> Result<()> {
        let written = being_written(connection)?;
        let query = format!(
            "SELECT 1 FROM pg_sequence WHERE seqrelid = ANY ({}) LIMIT 1",
            number_array(&written)
        );
        if !written.is_empty() && connection.exists(&query)? {
            self.journal_all(capture, connection)?;
        }
        Ok(())
    }

    pub(super) fn journal_before(
        &mut self,
        capture: &Capture,
        connection: &mut Connection,
        commit: CommitLsn,
        is_migration: bool,
    ) -> Result<()> {
        self.is_empty &= !is_migration;
        if commit > self.read_after && !self.is_empty {
            let mut read_after = None;
            let rows = in_pages(|after| {
                let query = format!("SELECT twinlog.used_sequences({after}, {MOST_LOCKED})");
                let (now, rows) = connection.json(&query)?;
                read_after.get_or_insert(now);
                Ok(rows)
            })?;
            self.read_after = read_after.unwrap_or_default();
            self.is_empty = rows.is_empty();
            let valueless = rows.iter().filter(|row| row.last_value.is_none());
            let valueless: HashSet<_> = valueless.map(|row| row.id).collect();
            self.journal(capture, rows);
            // An earlier commit may have set one of those, and is acknowledged along with this one.
            if capture.sync_acks.is_some()
                && !valueless.is_empty()
                && being_written(connection)?
                    .iter()
                    .any(|id| valueless.contains(id))
            {
                self.journal_all(capture, connection)?;
            }
        }
        Ok(())
    }

    /// What was journaled before a migration may have met no sequence, or been undone by its replay.
    pub(super) fn repeat_within(&mut self, capture: &Capture, cycle: Cycle, migration: &Migration) {
        let is_affected = |id| migration.has_rewritten || migration.relations.contains(&id);
        for (&id, &(table, state)) in &self.journaled {
            if is_affected(id) || is_affected(table) {
                capture.append(id, Some(cycle), &TableChange::Sequence(state));
            }
        }
    }
}
