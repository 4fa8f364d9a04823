//! Journals the states of sequences, which the stream never has.
//!
//! They are read before each batch of commits is journaled. So a backup that has a row also has
//! its sequence past that row's value. The survey reads them too, for those that move with no commit.

use std::collections::HashMap;

use twinlog_journal::{CommitLsn, Cycle, ObjectId};

use super::migration::Migration;
use super::state::Shared;
use super::stream::append;
use crate::Error;
use crate::change::{SequenceState, TableChange};
use crate::client::Connection;

/// Its id, its table's, its last value and whether that has been given out.
type Row = (ObjectId, ObjectId, Option<i64>, bool);

#[derive(Default)]
pub(crate) struct Sequences {
    /// As they were last journaled, each with its table.
    journaled: HashMap<ObjectId, (ObjectId, SequenceState)>,
    /// They were read after every commit up to here.
    read_after: CommitLsn,
    is_empty: bool,
    /// The next survey journals even those that have not changed.
    restates: bool,
}

/// A sequence goes with its table, or else with the steward.
fn is_carried(shared: &Shared, table: ObjectId) -> bool {
    let mut groups = shared.rules().all().map(|(group, _)| group);
    let carrier = groups.find(|group| {
        shared.database.members[group.get()]
            .lock()
            .tables
            .contains_key(&table)
    });
    carrier.unwrap_or(shared.rules().steward()) == shared.group
}

fn read(connection: &mut Connection, skip_locked: bool) -> Result<Vec<Row>, Error> {
    connection.json(&format!(
        "SELECT coalesce(json_agg(s), '[]') FROM twinlog.sequences({skip_locked}) AS s"
    ))
}

/// Each with whether this group carries it. It fails if one is locked, as by an open restart.
pub(crate) fn read_all(
    shared: &Shared,
    connection: &mut Connection,
) -> Result<Vec<(ObjectId, SequenceState, bool)>, Error> {
    let state = |(id, table, value, is_called): Row| {
        Some((
            id,
            SequenceState {
                last_value: value?,
                is_called,
            },
            is_carried(shared, table),
        ))
    };
    Ok(read(connection, false)?
        .into_iter()
        .filter_map(state)
        .collect())
}

/// Those that this group carries, and that are not locked.
pub(crate) fn read_carried(
    shared: &Shared,
    connection: &mut Connection,
) -> Result<Vec<(ObjectId, SequenceState)>, Error> {
    let carried = |(id, table, value, is_called): Row| {
        let last_value = value.filter(|_| is_carried(shared, table))?;
        Some((
            id,
            SequenceState {
                last_value,
                is_called,
            },
        ))
    };
    Ok(read(connection, true)?
        .into_iter()
        .filter_map(carried)
        .collect())
}

impl Sequences {
    fn journal(&mut self, shared: &Shared, rows: Vec<Row>) {
        for (id, table, value, is_called) in rows {
            let Some(state) = value.map(|last_value| SequenceState {
                last_value,
                is_called,
            }) else {
                continue;
            };
            if self.journaled.get(&id) != Some(&(table, state)) && is_carried(shared, table) {
                self.journaled.insert(id, (table, state));
                append(shared, id, None, &TableChange::Sequence(state));
            }
        }
    }

    pub(crate) fn restate(&mut self) {
        self.restates = true;
    }

    /// Also those that have been set, and not used since.
    pub(crate) fn journal_all(
        &mut self,
        shared: &Shared,
        connection: &mut Connection,
    ) -> Result<(), Error> {
        let rows = read(connection, true)?;
        let present = std::collections::HashSet::<_>::from_iter(rows.iter().map(|(id, ..)| *id));
        let restates = std::mem::take(&mut self.restates);
        self.journaled
            .retain(|id, _| present.contains(id) && !restates);
        self.is_empty &= rows.is_empty();
        self.journal(shared, rows);
        Ok(())
    }

    pub(crate) fn journal_before(
        &mut self,
        shared: &Shared,
        connection: &mut Connection,
        commit: CommitLsn,
        is_migration: bool,
    ) -> Result<(), Error> {
        self.is_empty &= !is_migration;
        if commit > self.read_after && !self.is_empty {
            let rows: Vec<Row>;
            (self.read_after, rows) = connection.json("SELECT twinlog.used_sequences()")?;
            self.is_empty = rows.is_empty();
            self.journal(shared, rows);
        }
        Ok(())
    }

    /// What was journaled before a migration may have met no sequence, or been undone by its replay.
    pub(crate) fn repeat_within(&mut self, shared: &Shared, cycle: Cycle, migration: &Migration) {
        let is_affected = |id| migration.has_rewritten || migration.relations.contains(&id);
        for (&id, &(table, state)) in &self.journaled {
            if is_affected(id) || is_affected(table) {
                append(shared, id, Some(cycle), &TableChange::Sequence(state));
            }
        }
    }
}
