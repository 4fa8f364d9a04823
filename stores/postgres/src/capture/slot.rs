//! The replication slot, and what this node has recorded of it.
//!
//! A slot is used only if the record proves that it has every commit that the journal lacks. On any doubt it
//! is given up, which costs a gap and a copy.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use twinlog_journal::CommitLsn;
use twinlog_replicator::state_file;

use super::setup::Identity;
use super::state::Capture;
use crate::Result;
use crate::catalog::own_name;
use crate::client::Connection;
use crate::error::protocol;

pub(super) const FILE: &str = "slot.state";

/// Stored in that file.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Recorded {
    identity: Option<Identity>,
    /// The journal has every commit up to here. It is recorded before the server is told, so a
    /// slot that is further on has been moved by someone else. Absent, there is no usable slot.
    confirmed: Option<CommitLsn>,
    /// The least that the sequence `twinlog.tally` can be, in a database that has those commits.
    commit_counter: i64,
    /// The oid of the event trigger that has been there for as long as the slot has.
    watcher: Option<u32>,
    /// The same, of the publication. From version 18 on, the server passes over one that is missing.
    publication: Option<u32>,
}

pub(crate) struct Slot {
    file: PathBuf,
    recorded: Recorded,
    prefix: String,
    pub(super) may_change_database: bool,
    /// Why the last slot was given up, until that has been reported.
    pub(super) loss: Option<&'static str>,
    pub(super) decoding: Decoding,
    /// How far the stream had got when the server last failed in it.
    pub(super) stuck_at: Option<CommitLsn>,
}

/// What the server is asked for. Where it fails at one, it would do so at every retry, so it gets the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Decoding {
    /// Open transactions too.
    Everything,
    /// Until the stream has caught up. The server can trip over DDL in an open transaction.
    Commits,
    /// Just the next commit, with its values in binary, since as text one fails, or passes the 1 GiB that a message
    /// can have. That shows which tables it has changed, and those are resynced.
    NextCommitsTables,
}

pub(crate) struct Created {
    /// The slot decodes exactly the commits after this.
    pub(crate) consistent_point: CommitLsn,
    /// It sees exactly the commits before, and lasts until the connection's next command.
    pub(crate) snapshot: String,
}

/// Waits for every transaction that is writing. `kind` is `TEMPORARY` or nothing.
pub(crate) fn create(
    replication: &mut Connection,
    name: &str,
    kind: &str,
    snapshot: &str,
) -> Result<Created> {
    let command =
        format!("CREATE_REPLICATION_SLOT {name} {kind} LOGICAL pgoutput (SNAPSHOT '{snapshot}')");
    let row = replication.query(&command)?.rows.pop().unwrap_or_default();
    let text = |index: usize| str::from_utf8(row.get(index)?.as_ref()?).ok();
    let half = |digits| u64::from_str_radix(digits, 16).ok();
    let point = text(1)
        .and_then(|lsn| lsn.split_once('/'))
        .and_then(|(high, low)| Some(half(high)? << 32 | half(low)?));
    Ok(Created {
        consistent_point: CommitLsn(point.ok_or_else(|| protocol("a new slot has no position"))?),
        snapshot: text(2).unwrap_or_default().to_owned(),
    })
}

impl Slot {
    pub(crate) fn load(capture: &Capture) -> Result<Self> {
        let file = capture.state_directory().join(FILE);
        Ok(Self {
            recorded: state_file::load(&file)?.unwrap_or_default(),
            prefix: own_name(capture.name()),
            may_change_database: capture.database.is_accepted,
            loss: None,
            decoding: Decoding::Everything,
            stuck_at: None,
            file,
        })
    }

    /// For a database that has just become the primary's, and has no slot yet.
    pub(crate) fn begin(
        capture: &Capture,
        identity: &Identity,
        watcher: Option<u32>,
        publication: Option<u32>,
    ) -> Result<Self> {
        let recorded = Recorded {
            identity: Some(identity.clone()),
            watcher,
            publication,
            ..Recorded::default()
        };
        state_file::save(&capture.state_directory().join(FILE), &recorded)?;
        Self::load(capture)
    }

    /// Slots are named across the whole server, so it has the database's oid.
    pub(crate) fn name(&self) -> String {
        let oid = self.identity().map_or(0, |identity| identity.database);
        format!("{}_{oid}", self.prefix)
    }

    pub(crate) fn identity(&self) -> Option<&Identity> {
        self.recorded.identity.as_ref()
    }

    pub(super) fn confirmed(&self) -> Option<CommitLsn> {
        self.recorded.confirmed
    }

    /// The operator's word holds for the first database that is reached, and for no later one.
    pub(super) fn adopt(&mut self, identity: &Identity, is_another: bool) -> Result<()> {
        self.record(|recorded| {
            recorded.identity = Some(identity.clone());
            if is_another {
                recorded.confirmed = None;
                recorded.commit_counter = 0;
            }
        })?;
        self.may_change_database = false;
        Ok(())
    }

    /// Whether the database lacks commits that it once had. The WAL's position cannot tell that,
    /// since a restored server soon writes past it.
    pub(super) fn has_gone_back(&self, connection: &mut Connection) -> Result<bool> {
        let commit_counter = match connection.text("SELECT to_regclass('twinlog.tally')")? {
            Some(_) => connection.json("SELECT last_value FROM twinlog.tally")?,
            None => 0,
        };
        Ok(commit_counter < self.recorded.commit_counter)
    }

    /// To be called after commits.
    pub(super) fn raise_commit_counter(&mut self, connection: &mut Connection) -> Result<()> {
        // The lock keeps another group from setting it back.
        let commit_counter = connection.json("SELECT pg_advisory_xact_lock('twinlog.tally'::regclass::int8); SELECT setval('twinlog.tally', last_value + 1) FROM twinlog.tally")?;
        self.record(|recorded| recorded.commit_counter = commit_counter)
    }

    pub(crate) fn confirm(&mut self, position: CommitLsn) -> Result<()> {
        self.record(|recorded| recorded.confirmed = Some(position))
    }

    /// Gives the slot up unless `watcher` has been there all along.
    pub(crate) fn require_watcher(&mut self, watcher: Option<u32>) -> Result<()> {
        if watcher.is_none() || watcher != self.recorded.watcher {
            self.give_up("twinlog's event triggers were dropped or disabled")?;
        }
        self.record(|recorded| recorded.watcher = watcher)
    }

    /// Gives the slot up unless that publication has been there all along.
    pub(super) fn require_publication(&mut self, publication: Option<u32>) -> Result<()> {
        if publication.is_none() || publication != self.recorded.publication {
            self.give_up("the publication was dropped")?;
        }
        self.record(|recorded| recorded.publication = publication)
    }

    pub(crate) fn remove(&self, connection: &mut Connection) -> Result<()> {
        let name = self.name();
        connection.run(&format!("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = '{name}'"))
    }

    pub(crate) fn give_up(&mut self, reason: &'static str) -> Result<()> {
        if self.confirmed().is_some() {
            self.loss = Some(reason);
        }
        self.record(|recorded| recorded.confirmed = None)
    }

    /// Gives the slot up unless it has every commit that the journal lacks.
    pub(crate) fn check(&mut self, connection: &mut Connection) -> Result<()> {
        let found: Option<(bool, Option<CommitLsn>)> = connection.json(&format!(
            "SELECT json_build_array(wal_status IS NOT DISTINCT FROM 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL, \
             confirmed_flush_lsn - '0/0') FROM pg_replication_slots AS s WHERE slot_name = '{}'",
            self.name()
        ))?;
        match found {
            None => self.give_up("the replication slot was dropped"),
            Some((true, _)) => {
                self.give_up("the replication slot was invalidated, as by max_slot_wal_keep_size")
            }
            Some((_, position)) if position.is_none() || position > self.confirmed() => {
                self.give_up("someone else has moved or replaced the replication slot")
            }
            Some(_) => Ok(()),
        }
    }

    pub(super) fn renew(
        &mut self,
        connection: &mut Connection,
        replication: &mut Connection,
    ) -> Result<CommitLsn> {
        self.remove(connection)?;
        let point = create(replication, &self.name(), "", "nothing")?.consistent_point;
        self.raise_commit_counter(connection)?;
        self.confirm(point)?;
        Ok(point)
    }

    /// Durable on return.
    fn record(&mut self, change: impl FnOnce(&mut Recorded)) -> Result<()> {
        let mut recorded = self.recorded.clone();
        change(&mut recorded);
        if recorded != self.recorded {
            state_file::save(&self.file, &recorded)?;
            self.recorded = recorded;
        }
        Ok(())
    }
}
