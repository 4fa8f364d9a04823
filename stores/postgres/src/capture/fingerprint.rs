//! Notices that the schema has changed, by whatever means, and then has the backups verify theirs.

use std::time::{Duration, Instant};

use twinlog_journal::{ObjectId, Sequence, Stamp};

use super::stream::append;
use super::{Shared, cut, dump};
use crate::Error;
use crate::change::{Doubt, TableChange};
use crate::client::Connection;

/// A schema that keeps changing is verified after this long all the same.
const LONGEST_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Someone is waiting for the backups.
    Now,
    /// A migration of many statements costs one verification.
    OnceQuiet,
}

#[derive(Default)]
pub(super) struct Fingerprints {
    query: Option<String>,
    /// The last one that was read, and where the WAL ended then.
    latest: Option<(String, Stamp)>,
    /// The last one for which the backups were called on, and the last migration by then.
    verified: Option<(String, Sequence)>,
    unverified_since: Option<Instant>,
}

impl Fingerprints {
    pub(super) fn review(
        &mut self,
        shared: &Shared,
        connection: &mut Connection,
        urgency: Urgency,
    ) -> Result<(), Error> {
        if std::mem::take(&mut shared.flow.lock().owes_verification) {
            self.verified = None;
        }
        let earlier = self.latest.as_ref().map(|(earlier, _)| earlier.clone());
        let now = self.read(connection, urgency)?;
        if self.verified.as_ref().map(|(verified, _)| verified) == Some(&now) {
            return Ok(());
        }
        let waited = self.unverified_since.get_or_insert_with(Instant::now);
        let is_due = urgency == Urgency::Now
            || earlier.as_ref() == Some(&now)
            || waited.elapsed() > LONGEST_DELAY;
        if !is_due || dump::is_locked(connection)? {
            return Ok(());
        }
        cut::until_journaled(shared, connection, None)?;
        let migration = shared.flow.lock().last_migration;
        let doubt = match self.verified.replace((now, migration)) {
            Some((_, last)) if last == migration => Doubt::Untold,
            _ => Doubt::Replay,
        };
        append(shared, ObjectId(0), None, &TableChange::Verify(doubt));
        self.unverified_since = None;
        Ok(())
    }

    fn read(&mut self, connection: &mut Connection, urgency: Urgency) -> Result<String, Error> {
        let wal_end = connection.json("SELECT pg_current_wal_insert_lsn() - '0/0'")?;
        // An idle server is spared the query. A commit is visible only some time after its record, though.
        if let Some((latest, read_at)) = &self.latest
            && (urgency, *read_at) == (Urgency::OnceQuiet, wal_end)
        {
            return Ok(latest.clone());
        }
        if self.query.is_none() {
            self.query = connection.text(include_str!("../sql/fingerprint.sql"))?;
        }
        let fingerprint = connection
            .text(self.query.as_deref().unwrap_or_default())?
            .unwrap_or_default();
        self.latest = Some((fingerprint.clone(), wal_end));
        Ok(fingerprint)
    }
}
