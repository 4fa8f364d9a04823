//! Asks the server for what the stream does not tell: which tables are journaled, sequences, roles,
//! changes to the schema that fire no trigger, and what cannot be replicated.

use std::time::{Duration, Instant};

use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::{Alarm, Code, Listed, ObjectState, Problems, first_few};

use super::fingerprint::{Fingerprints, Urgency};
use super::heartbeat::flush_wal;
use super::members::{EarlierWriters, journal_changes};
use super::migration::send_roles;
use super::namespace::Namespace;
use super::publish::publish_new;
use super::state::Capture;
use super::{boundary, setup, wal_bound};
use crate::client::{Connection, Purpose};
use crate::{Error, Result};

/// Between two looks at what changes with no commit in the stream. It is longer where a look takes long.
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The pause is this many times what the last look took.
const PAUSE_FACTOR: u32 = 100;

pub(crate) struct CatalogPoller {
    /// Dropped after any error.
    connection: Option<Connection>,
    earlier_writers: EarlierWriters,
    fingerprints: Fingerprints,
    wal_history: wal_bound::EarlierReviews,
    /// What could not be replicated at the last report.
    defects: Vec<(ObjectId, String)>,
    /// The changes to all of the group's tables were being journaled then.
    is_whole: bool,
    next_look: Instant,
    unprotected: Alarm,
    prepared: Alarm,
}

impl CatalogPoller {
    pub(crate) fn new(problems: &Problems) -> Self {
        Self {
            connection: None,
            earlier_writers: EarlierWriters::default(),
            fingerprints: Fingerprints::default(),
            wal_history: wal_bound::EarlierReviews::default(),
            defects: Vec::new(),
            is_whole: false,
            next_look: Instant::now() + SHORTEST_PAUSE,
            unprotected: problems.alarm(Code::Unprotected),
            prepared: problems.alarm(Code::PreparedTransaction),
        }
    }

    fn with_connection<T>(
        &mut self,
        capture: &Capture,
        work: impl FnOnce(&mut Self, &mut Connection) -> Result<T>,
    ) -> Result<T> {
        let connection = self.connection.take();
        let mut connection = connection.map_or_else(|| capture.connect(Purpose::Queries), Ok)?;
        let done = work(self, &mut connection)?;
        self.connection = Some(connection);
        Ok(done)
    }

    /// False if a table still waits for the start of its journaling.
    pub(crate) fn run(&mut self, capture: &Capture) -> Result<bool> {
        self.with_connection(capture, |poller, connection| {
            let began = Timestamp::now();
            let changes = capture.flow.lock().catalog_changes;
            let sees_all_ddl = boundary::sees_special_commits(capture, connection)?;
            require_same_setup(capture, connection)?;
            setup::unlog_own_tables(connection)?;
            refresh_stale_views(capture, connection)?;
            let (namespace, is_published) = publish_new(capture, connection)?;
            let is_journaled =
                journal_changes(capture, connection, &namespace, &mut poller.earlier_writers)?;
            if capture.mode().journals_changes() {
                capture.sequences.lock().journal_all(capture, connection)?;
                send_roles(capture, connection)?;
            }
            capture.flow.lock().awaits_start = !is_published || !is_journaled;
            poller.is_whole = poller.report(capture, &namespace) && is_published && is_journaled;
            capture.probes.note_protection(poller.is_whole, began);
            if is_published && is_journaled {
                let seen = sees_all_ddl.then_some(changes);
                capture.probes.pending().coverage.note_poll(began, seen);
            }
            capture.flow.lock().has_news |= !sees_all_ddl;
            poller.defects = namespace.defects;
            Ok(is_published && is_journaled)
        })
    }

    /// As `run`, and every commit so far is then in the journal, as is any call to verify the schema.
    pub(crate) fn settle(&mut self, capture: &Capture) -> Result<bool> {
        let is_done = self.run(capture)?;
        self.with_connection(capture, |poller, connection| {
            if capture.mode().journals_changes() {
                (poller.fingerprints).review(capture, connection, Urgency::Now)?;
            }
            capture.probes.probe(connection)?;
            boundary::until_journaled(capture, connection, None)
        })?;
        Ok(is_done)
    }

    /// An idle stream would notice a stop only at its next tick, and in a switchover production waits for that.
    pub(crate) fn wake_stream(&mut self) {
        if let Some(mut connection) = self.connection.take() {
            let _ = flush_wal(&mut connection);
        }
    }

    pub(super) fn poll_roles(&mut self, capture: &Capture) -> Result<()> {
        if !capture.mode().journals_changes() {
            return Ok(());
        }
        self.with_connection(capture, |_, connection| send_roles(capture, connection))
    }

    /// Looks, if that is due, at what can change with no commit in the stream.
    pub(super) fn poll_unstreamed(&mut self, capture: &Capture) -> Result<()> {
        let began = Instant::now();
        if began < self.next_look || !capture.mode().journals_changes() {
            return Ok(());
        }
        let looked = self.with_connection(capture, |poller, connection| {
            if capture.is_owner_group() {
                // A slot grows most while capture fails.
                wal_bound::review(connection, &mut poller.wal_history)?;
                poller.report_prepared(connection)?;
            }
            if !capture.flow.lock().is_streaming {
                return Ok(());
            }
            require_same_setup(capture, connection)?;
            capture.sequences.lock().journal_all(capture, connection)?;
            let looked_at = Timestamp::now();
            if Namespace::read_defects(connection)? != poller.defects {
                capture.flow.lock().has_news = true;
            } else if poller.is_whole {
                capture.probes.note_protection(true, looked_at);
            }
            (poller.fingerprints).review(capture, connection, Urgency::OnceQuiet)
        });
        self.next_look =
            began + (began.elapsed() * PAUSE_FACTOR).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        looked
    }

    fn report_prepared(&self, connection: &mut Connection) -> Result<()> {
        let old: Vec<String> = connection.list(
            "SELECT gid FROM pg_prepared_xacts \
             WHERE database = current_database() AND prepared < now() - interval '10s' ORDER BY prepared",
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

    /// False if one of the group's tables is unprotected.
    fn report(&self, capture: &Capture, namespace: &Namespace<'_>) -> bool {
        let listed = namespace.listed(None);
        capture.database.errors.show(capture.rules(), &listed);
        let mut findings = Vec::new();
        for Listed { name, standing, .. } in listed {
            if standing.state == ObjectState::Unprotected
                && standing.group.as_deref() == Some(capture.name())
                && let Some(reason) = standing.reason
                && let Some(predicate) = reason.strip_prefix("it")
            {
                findings.push(name + predicate);
            }
        }
        let is_protected = findings.is_empty();
        if capture.is_owner_group() {
            findings.extend(namespace.general_defects());
        }
        match first_few(findings).replace(char::is_control, " ") {
            all if all.is_empty() => self.unprotected.clear(),
            all => self
                .unprotected
                .raise(format!("{all}. See docs/schema.md, or `exclude` it")),
        }
        is_protected
    }
}

fn refresh_stale_views(capture: &Capture, connection: &mut Connection) -> Result<()> {
    if capture.is_owner_group() && !capture.is_fenced() {
        let failures: Vec<String> = connection.list("SELECT twinlog.refresh_stale_views()")?;
        for failure in failures {
            tracing::warn!(
                "a materialized view keeps its earlier rows, so refresh it by hand: {failure:?}"
            );
        }
    }
    Ok(())
}

/// Has the set-up done again if twinlog's triggers or the publication are not the ones that it left.
fn require_same_setup(capture: &Capture, connection: &mut Connection) -> Result<()> {
    if !capture.mode().journals_changes() {
        return Ok(());
    }
    let flow = capture.flow.lock();
    let known = (flow.watcher, flow.publication);
    drop(flow);
    let watcher = setup::watcher(connection)?;
    if known != (watcher, setup::publication(capture, connection)?) {
        capture.update_flow(|flow| flow.is_stale = true);
        return Err(Error::Stale);
    }
    Ok(())
}
