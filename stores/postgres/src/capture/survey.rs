//! Asks the server for what the stream does not tell: sequences, and what cannot be replicated.

use std::collections::HashMap;

use twinlog_journal::{ObjectId, Stamp};
use twinlog_replicator::{Alarm, Code, Problems};

use super::{Shared, setup, stream};
use crate::Error;
use crate::change::{SequenceState, TableChange};
use crate::client::{Connection, Purpose};

const MOST_NAMED: usize = 5;

pub(super) struct Survey {
    /// Dropped after any error.
    connection: Option<Connection>,
    /// As they were last journaled.
    sequences: HashMap<ObjectId, SequenceState>,
    unprotected: Alarm,
}

/// A sequence is locked while a transaction that has restarted it is open.
pub(super) fn read_sequences(
    connection: &mut Connection,
    skip_locked: bool,
) -> Result<Vec<(ObjectId, SequenceState)>, Error> {
    let all: Vec<(ObjectId, i64, bool)> = connection.json(&format!(
        "SELECT coalesce(json_agg(s), '[]') FROM twinlog.sequences({skip_locked}) AS s"
    ))?;
    let state = |(id, last_value, is_called)| {
        (
            id,
            SequenceState {
                last_value,
                is_called,
            },
        )
    };
    Ok(all.into_iter().map(state).collect())
}

impl Survey {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            connection: None,
            sequences: HashMap::new(),
            unprotected: problems.alarm(Code::Unprotected),
        }
    }

    pub(super) fn run(&mut self, shared: &Shared) -> Result<(), Error> {
        let connection = self.connection.take();
        let mut connection = connection.map_or_else(|| shared.connect(Purpose::Queries), Ok)?;
        if !setup::is_watched(&mut connection)? {
            shared.update_flow(|flow| flow.is_stale = true);
            return Err(Error::Interrupted);
        }
        let sequences = read_sequences(&mut connection, true)?;
        for &(id, state) in sequences
            .iter()
            .filter(|(id, state)| self.sequences.get(id) != Some(state))
        {
            stream::append(shared, id, None, &TableChange::Sequence(state));
        }
        self.sequences = sequences.into_iter().collect();

        let mut found: Vec<String> = connection.json(include_str!("../sql/unprotected.sql"))?;
        if found.len() > MOST_NAMED {
            let more = found.split_off(MOST_NAMED).len();
            found.push(format!("and {more} more"));
        }
        match found.join("; ").replace(char::is_control, " ") {
            all if all.is_empty() => self.unprotected.clear(),
            all => self
                .unprotected
                .raise(format!("{all}. See \"Limits\" in docs/tables.md")),
        }
        self.connection = Some(connection);
        Ok(())
    }

    /// Commits a message that the stream will carry, after every commit so far. Returns its place.
    pub(super) fn mark_now(&mut self, shared: &Shared) -> Result<Stamp, Error> {
        self.run(shared)?;
        let mut connection = self.connection.take().ok_or(Error::Interrupted)?;
        let place = connection
            .json("SELECT pg_logical_emit_message(true, 'twinlog', 'wait'::text) - '0/0'")?;
        self.connection = Some(connection);
        Ok(place)
    }
}
