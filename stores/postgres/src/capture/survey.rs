//! Asks the server for what the stream does not tell: which tables are journaled, sequences, and
//! what cannot be replicated.

use twinlog_replicator::{Alarm, Code, Listed, ObjectState, Problems, first_few};

use super::members::{Straddlers, journal_changes};
use super::namespace::Namespace;
use super::publish::publish_new;
use super::schema::send_roles;
use super::{Shared, cut, setup};
use crate::Error;
use crate::client::{Connection, Purpose};

pub(super) struct Survey {
    /// Dropped after any error.
    connection: Option<Connection>,
    straddlers: Straddlers,
    unprotected: Alarm,
}

impl Survey {
    pub(super) fn new(problems: &Problems) -> Self {
        Self {
            connection: None,

            straddlers: Straddlers::default(),
            unprotected: problems.alarm(Code::Unprotected),
        }
    }

    /// False if a table still waits for the start of its journaling.
    pub(super) fn run(&mut self, shared: &Shared) -> Result<bool, Error> {
        let connection = self.connection.take();
        let mut connection = connection.map_or_else(|| shared.connect(Purpose::Queries), Ok)?;
        let known = {
            let flow = shared.flow.lock();
            (flow.watcher, flow.publication)
        };
        if !shared.takes_snapshots()
            && (
                setup::watcher(&mut connection)?,
                setup::publication(shared, &mut connection)?,
            ) != known
        {
            shared.update_flow(|flow| flow.is_stale = true);
            return Err(Error::Interrupted);
        }
        let (namespace, is_published) = publish_new(shared, &mut connection)?;
        let is_journaled =
            journal_changes(shared, &mut connection, &namespace, &mut self.straddlers)?;
        if !shared.takes_snapshots() {
            shared
                .sequences
                .lock()
                .journal_all(shared, &mut connection)?;
            send_roles(shared, &mut connection)?;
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

    /// An idle stream would notice a stop only at its next tick, and in a switchover production waits for that.
    pub(super) fn wake_stream(&mut self) {
        if let Some(mut connection) = self.connection.take() {
            let _ = connection.run("SELECT pg_logical_emit_message(true, 'twinlog', 'wait'::text)");
        }
    }

    pub(super) fn poll_roles(&mut self, shared: &Shared) -> Result<(), Error> {
        if !shared.takes_snapshots() {
            let mut connection = self
                .connection
                .take()
                .map_or_else(|| shared.connect(Purpose::Queries), Ok)?;
            send_roles(shared, &mut connection)?;
            self.connection = Some(connection);
        }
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
            all => self
                .unprotected
                .raise(format!("{all}. See docs/schema.md, or `exclude` it")),
        }
    }
}
