//! Asks the server for what the stream does not tell: which tables are journaled, sequences, and
//! what cannot be replicated.

use std::collections::HashMap;

use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, Code, Listed, ObjectState, Problems, first_few};

use super::members::{Straddlers, journal_changes};
use super::namespace::Namespace;
use super::publish::publish_new;
use super::{Shared, cut, setup, stream};
use crate::Error;
use crate::change::{SequenceState, TableChange};
use crate::client::{Connection, Purpose};

pub(super) struct Survey {
    /// Dropped after any error.
    connection: Option<Connection>,
    /// As they were last journaled.
    sequences: HashMap<ObjectId, SequenceState>,
    straddlers: Straddlers,
    unprotected: Alarm,
}

/// Each with whether this group carries it: it goes with its table, or else with the steward. A
/// sequence is locked while a transaction that has restarted it is open.
pub(super) fn read_sequences(
    shared: &Shared,
    connection: &mut Connection,
    skip_locked: bool,
) -> Result<Vec<(ObjectId, SequenceState, bool)>, Error> {
    let all: Vec<(ObjectId, ObjectId, i64, bool)> = connection.json(&format!(
        "SELECT coalesce(json_agg(s), '[]') FROM twinlog.sequences({skip_locked}) AS s"
    ))?;
    let state = |(id, table, last_value, is_called)| {
        let mut groups = shared.rules().all().map(|(group, _)| group);
        let carrier = groups.find(|group| {
            shared.database.members[group.get()]
                .lock()
                .tables
                .contains_key(&table)
        });
        (
            id,
            SequenceState {
                last_value,
                is_called,
            },
            carrier.unwrap_or(shared.rules().steward()) == shared.group,
        )
    };
    Ok(all.into_iter().map(state).collect())
}

impl Survey {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            connection: None,
            sequences: HashMap::new(),
            straddlers: Straddlers::default(),
            unprotected: problems.alarm(Code::Unprotected),
        }
    }

    /// False if a table still waits for the start of its journaling.
    pub(super) fn run(&mut self, shared: &Shared) -> Result<bool, Error> {
        let connection = self.connection.take();
        let mut connection = connection.map_or_else(|| shared.connect(Purpose::Queries), Ok)?;
        let watcher = shared.flow.lock().watcher;
        if !shared.takes_snapshots() && setup::watcher(&mut connection)? != watcher {
            shared.update_flow(|flow| flow.is_stale = true);
            return Err(Error::Interrupted);
        }
        let (namespace, is_published) = publish_new(shared, &mut connection)?;
        let is_journaled =
            journal_changes(shared, &mut connection, &namespace, &mut self.straddlers)?;
        if !shared.takes_snapshots() {
            self.journal_sequences(shared, &mut connection)?;
        }
        self.report(shared, &namespace);
        self.connection = Some(connection);
        Ok(is_published && is_journaled)
    }

    /// As `run`, and every commit so far is then in the journal.
    pub(super) fn settle(&mut self, shared: &Shared) -> Result<bool, Error> {
        let is_done = self.run(shared)?;
        let mut connection = self.connection.take().ok_or(Error::Interrupted)?;
        cut::until_journaled(shared, &mut connection, None)?;
        self.connection = Some(connection);
        Ok(is_done)
    }

    fn journal_sequences(
        &mut self,
        shared: &Shared,
        connection: &mut Connection,
    ) -> Result<(), Error> {
        let own = read_sequences(shared, connection, true)?
            .into_iter()
            .filter(|(.., is_own)| *is_own);
        let sequences = HashMap::from_iter(own.map(|(id, state, _)| (id, state)));
        for (&id, &state) in sequences
            .iter()
            .filter(|(id, state)| self.sequences.get(id) != Some(state))
        {
            stream::append(shared, id, None, &TableChange::Sequence(state));
        }
        self.sequences = sequences;
        Ok(())
    }

    fn report(&self, shared: &Shared, namespace: &Namespace<'_>) {
        let listed = namespace.listed(None);
        shared.database.errors.show(shared.rules(), &listed);
        let unprotected = listed
            .into_iter()
            .filter_map(|Listed { name, standing, .. }| {
                let is_ours = standing.state == ObjectState::Unprotected
                    && standing.group.as_deref() == Some(shared.name());
                Some(name + standing.reason.filter(|_| is_ours)?.strip_prefix("it")?)
            });
        let general = namespace
            .general_defects()
            .filter(|_| shared.group == shared.rules().steward());
        match first_few(unprotected.chain(general)).replace(char::is_control, " ") {
            all if all.is_empty() => self.unprotected.clear(),
            all => self.unprotected.raise(format!(
                "{all}. See \"Limits\" in docs/tables.md, or `exclude` it"
            )),
        }
    }
}
