//! Asks the server for what the stream does not tell: which tables are journaled, sequences, roles,
//! changes to the schema that fire no trigger, and what cannot be replicated.

use std::time::{Duration, Instant};

use twinlog_journal::ObjectId;
use twinlog_replicator::{Alarm, Code, Listed, ObjectState, Problems, first_few};

use super::fingerprint::{Fingerprints, Urgency};
use super::members::{Straddlers, journal_changes};
use super::migration::send_roles;
use super::namespace::Namespace;
use super::publish::publish_new;
use super::state::Shared;
use super::{boundary, setup, wal_bound};
use crate::Error;
use crate::client::{Connection, Purpose};

/// Between two looks at what changes with no commit in the stream. It is longer where a look takes long.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The pause is this many times what the last look took.
const PAUSE_FACTOR: u32 = 100;

pub(crate) struct Survey {
    /// Dropped after any error.
    connection: Option<Connection>,
    straddlers: Straddlers,
    fingerprints: Fingerprints,
    wal_history: wal_bound::History,
    /// What could not be replicated at the last report.
    defects: Vec<(ObjectId, String)>,
    next_look: Instant,
    unprotected: Alarm,
    prepared: Alarm,
}

impl Survey {
    pub(crate) fn new(problems: &Problems) -> Self {
        Self {
            connection: None,
            straddlers: Straddlers::default(),
            fingerprints: Fingerprints::default(),
            wal_history: wal_bound::History::default(),
            defects: Vec::new(),
            next_look: Instant::now() + SHORTEST_PAUSE,
            unprotected: problems.alarm(Code::Unprotected),
            prepared: problems.alarm(Code::PreparedTransaction),
        }
    }

    fn with_connection<T>(
        &mut self,
        shared: &Shared,
        work: impl FnOnce(&mut Self, &mut Connection) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let connection = self.connection.take();
        let mut connection = connection.map_or_else(|| shared.connect(Purpose::Queries), Ok)?;
        let done = work(self, &mut connection)?;
        self.connection = Some(connection);
        Ok(done)
    }

    /// False if a table still waits for the start of its journaling.
    pub(crate) fn run(&mut self, shared: &Shared) -> Result<bool, Error> {
        self.with_connection(shared, |survey, connection| {
            require_same_setup(shared, connection)?;
            setup::unlog_own_tables(connection)?;
            refresh_stale_views(shared, connection)?;
            let (namespace, is_published) = publish_new(shared, connection)?;
            let is_journaled =
                journal_changes(shared, connection, &namespace, &mut survey.straddlers)?;
            if !shared.takes_snapshots() {
                shared.sequences.lock().journal_all(shared, connection)?;
                send_roles(shared, connection)?;
            }
            survey.report(shared, &namespace);
            survey.defects = namespace.defects;
            Ok(is_published && is_journaled)
        })
    }

    /// As `run`, and every commit so far is then in the journal, as is any call to verify the schema.
    pub(crate) fn settle(&mut self, shared: &Shared) -> Result<bool, Error> {
        let is_done = self.run(shared)?;
        self.with_connection(shared, |survey, connection| {
            if !shared.takes_snapshots() {
                (survey.fingerprints).review(shared, connection, Urgency::Now)?;
            }
            boundary::until_journaled(shared, connection, None)
        })?;
        Ok(is_done)
    }

    /// An idle stream would notice a stop only at its next tick, and in a switchover production waits for that.
    pub(crate) fn wake_stream(&mut self) {
        if let Some(mut connection) = self.connection.take() {
            let _ = connection.run("SELECT pg_logical_emit_message(true, 'twinlog', 'wait'::text)");
        }
    }

    pub(crate) fn poll_roles(&mut self, shared: &Shared) -> Result<(), Error> {
        if shared.takes_snapshots() {
            return Ok(());
        }
        self.with_connection(shared, |_, connection| send_roles(shared, connection))
    }

    /// Looks, if that is due, at what can change with no commit in the stream.
    pub(crate) fn look_around(&mut self, shared: &Shared) -> Result<(), Error> {
        let began = Instant::now();
        if began < self.next_look || shared.takes_snapshots() {
            return Ok(());
        }
        let looked = self.with_connection(shared, |survey, connection| {
            if shared.group == shared.rules().steward() {
                // A slot grows most while capture fails.
                wal_bound::review(connection, &mut survey.wal_history)?;
                survey.report_prepared(connection)?;
            }
            if !shared.flow.lock().is_streaming {
                return Ok(());
            }
            require_same_setup(shared, connection)?;
            shared.sequences.lock().journal_all(shared, connection)?;
            if Namespace::read_defects(connection)? != survey.defects {
                shared.flow.lock().has_news = true;
            }
            (survey.fingerprints).review(shared, connection, Urgency::OnceQuiet)
        });
        self.next_look =
            began + (began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        looked
    }

    fn report_prepared(&self, connection: &mut Connection) -> Result<(), Error> {
        let old: Vec<String> = connection.json(
            "SELECT to_json(ARRAY(SELECT gid FROM pg_prepared_xacts \
             WHERE database = current_database() AND prepared < now() - interval '10s' ORDER BY prepared))",
        )?;
        match first_few(old.iter().map(|name| format!("{name:?}"))) {
            all if all.is_empty() => self.prepared.clear(),
            all => self.prepared.raise(format!(
                "prepared and not committed: {all}. A backup gets a transaction only at its \
                 commit, so a failover would lose it; run COMMIT PREPARED or ROLLBACK PREPARED"
            )),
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

fn refresh_stale_views(shared: &Shared, connection: &mut Connection) -> Result<(), Error> {
    if shared.group == shared.rules().steward() && !shared.is_fenced() {
        let failures: Vec<String> =
            connection.json("SELECT to_json(ARRAY(SELECT twinlog.refresh_stale_views()))")?;
        for failure in failures {
            tracing::warn!(
                "a materialized view keeps its earlier rows, so refresh it by hand: {failure:?}"
            );
        }
    }
    Ok(())
}

/// Has the set-up done again if twinlog's triggers or the publication are not the ones that it left.
fn require_same_setup(shared: &Shared, connection: &mut Connection) -> Result<(), Error> {
    if shared.takes_snapshots() {
        return Ok(());
    }
    let flow = shared.flow.lock();
    let known = (flow.watcher, flow.publication);
    drop(flow);
    if known
        != (
            setup::watcher(connection)?,
            setup::publication(shared, connection)?,
        )
    {
        shared.update_flow(|flow| flow.is_stale = true);
        return Err(Error::Interrupted);
    }
    Ok(())
}
