//! Notices that the schema has changed, by whatever means, and then has the backups verify theirs.

use std::time::{Duration, Instant};

use twinlog_journal::{CommitLsn, Sequence};

use super::boundary;
use super::state::Capture;
use crate::Result;
use crate::change::Doubt;
use crate::client::{Connection, literal};
use crate::schema::dump;

/// A schema that keeps changing is verified after this long all the same.
const LONGEST_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// Someone is waiting for the backups.
    Now,
    /// A migration of many statements costs one verification.
    OnceQuiet,
}

#[derive(Default)]
pub(crate) struct Fingerprints {
    /// The last one that was read, and where the WAL ended then.
    latest: Option<(String, CommitLsn)>,
    /// The last migration when this run last called on the backups.
    migration: Option<Sequence>,
    unverified_since: Option<Instant>,
}

impl Fingerprints {
    pub(super) fn review(
        &mut self,
        capture: &Capture,
        connection: &mut Connection,
        urgency: Urgency,
    ) -> Result<()> {
        // The database records the last fingerprint for which the backups were called on, so a restart costs no call.
        let group = literal(capture.name());
        let record = |value: &str| format!("SELECT twinlog.note('fingerprint', {group}, {value})");
        if std::mem::take(&mut capture.flow.lock().owes_verification) {
            self.migration = None;
            connection.run(&record("NULL"))?;
        }
        let earlier = self.latest.as_ref().map(|(earlier, _)| earlier.clone());
        let now = self.read(connection, urgency)?;
        let verified = connection.text(&format!("SELECT twinlog.noted('fingerprint', {group})"))?;
        if verified.as_ref() == Some(&now) {
            return Ok(());
        }
        let waited = self.unverified_since.get_or_insert_with(Instant::now);
        let is_due = urgency == Urgency::Now
            || earlier.as_ref() == Some(&now)
            || waited.elapsed() > LONGEST_DELAY;
        if !is_due || dump::is_locked(connection)? {
            return Ok(());
        }
        boundary::until_journaled(capture, connection, None)?;
        let migration = capture.flow.lock().last_migration;
        let doubt = if self.migration.replace(migration) == Some(migration) {
            Doubt::Unjournaled
        } else {
            Doubt::Replay
        };
        capture.call_for_verification(doubt)?;
        self.unverified_since = None;
        connection.run(&record(&literal(&now)))
    }

    fn read(&mut self, connection: &mut Connection, urgency: Urgency) -> Result<String> {
        let wal_end = connection.json("SELECT pg_current_wal_insert_lsn() - '0/0'")?;
        // An idle server is spared the query. A commit is visible only some time after its record, though.
        if let Some((latest, read_at)) = &self.latest
            && (urgency, *read_at) == (Urgency::OnceQuiet, wal_end)
        {
            return Ok(latest.clone());
        }
        // Planning it takes longer than running it.
        let is_prepared = "SELECT 1 FROM pg_prepared_statements WHERE name = 'twinlog_fingerprint'";
        if connection.text(is_prepared)?.is_none() {
            let query = connection.string(include_str!("../sql/fingerprint.sql"))?;
            connection.run(&format!("PREPARE twinlog_fingerprint AS {query}"))?;
        }
        let fingerprint = connection.string("EXECUTE twinlog_fingerprint")?;
        self.latest = Some((fingerprint.clone(), wal_end));
        Ok(fingerprint)
    }
}
