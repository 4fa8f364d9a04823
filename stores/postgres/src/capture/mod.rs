//! The primary's side: logical decoding, with open transactions streamed as they grow.
//!
//! A position is confirmed to the server only once the journal durably holds every commit before
//! it. So after any stop a commit may be journaled twice, which a backup notices by its commit LSN, and
//! is never missed. Where the slot cannot vouch for that, a gap mark has the backups copy anew.
//!
//! Each group has its own publication and slot. With snapshots it has no slot, and its publication
//! only says which tables are its own.

pub(crate) mod boundary;
pub(crate) mod fingerprint;
pub(crate) mod members;
pub(crate) mod message;
pub(crate) mod migration;
pub(crate) mod namespace;
pub(crate) mod pgoutput;
pub(crate) mod poll_catalog;
pub(crate) mod publish;
pub(crate) mod sequences;
pub(crate) mod setup;
pub(crate) mod slot;
pub(crate) mod standby;
pub(crate) mod state;
pub(crate) mod stream;
pub(crate) mod wal_bound;

use std::path::PathBuf;
use std::time::Duration;

use twinlog_replicator::{Alarm, Rules};

use self::slot::Slot;
use self::state::Shared;
use crate::{Error, Target};

/// What a group has only on the primary.
pub(crate) const STATE_FILES: [&str; 2] = [slot::FILE, members::FILE];

const RETRY: Duration = Duration::from_millis(250);
const FAILED_RETRY: Duration = Duration::from_secs(2);

const SURVEY_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct CaptureSettings {
    pub target: Target,
    pub rules: Rules,
    /// Each group's own directory, in the order of `rules`.
    pub state_directories: Vec<PathBuf>,
    /// In the same order.
    pub takes_snapshots: Vec<bool>,
    /// The operator's word that a database which was replaced is the one to replicate.
    pub accept_database: bool,
    pub is_fenced: bool,
    /// A node that has just taken over serves the application even if its server is unfit for capture.
    pub was_promoted: bool,
}

pub(crate) struct Alarms {
    pub(crate) starting: Alarm,
    pub(crate) down: Alarm,
    pub(crate) failed: Alarm,
    pub(crate) gap: Alarm,
}

impl Alarms {
    fn clear(&self) {
        self.gap.mark_mended();
        for alarm in [&self.starting, &self.down, &self.failed] {
            alarm.clear();
        }
    }
}

impl Shared {
    pub(crate) fn keep_streaming(&self, mut slot: Slot, alarms: &Alarms) {
        loop {
            let Err(error) = if self.takes_snapshots() {
                setup::stand_by(self, &mut slot, alarms)
            } else {
                stream::run(self, &mut slot, alarms)
            };
            self.update_flow(|flow| flow.is_streaming = false);
            let pause = match error {
                Error::Interrupted => Duration::ZERO,
                _ if error.is_transient() => {
                    alarms.down.raise(format!(
                        "tables are not being captured: {error}. PostgreSQL keeps the changes \
                         meanwhile"
                    ));
                    RETRY
                }
                _ => {
                    alarms.down.clear();
                    alarms
                        .failed
                        .raise(format!("tables are not being captured: {error}"));
                    FAILED_RETRY
                }
            };
            if !self.rest(pause) {
                return;
            }
        }
    }

    pub(crate) fn keep_surveying(&self) {
        while self.rest(SURVEY_EVERY) {
            let mut flow = self.flow.lock();
            // With snapshots nothing tells of news, and another group may be waiting for a table.
            let is_blind = self.takes_snapshots() && self.database.members.len() > 1;
            if flow.is_streaming && (std::mem::take(&mut flow.has_news) || is_blind) {
                drop(flow);
                if !matches!(self.survey.lock().run(self), Ok(true)) {
                    self.flow.lock().has_news = true;
                }
            } else if flow.is_streaming {
                drop(flow);
                // The stream reports a server that is down.
                let _ = self.survey.lock().poll_roles(self);
            } else {
                drop(flow);
            }
            let _ = self.survey.lock().look_around(self);
        }
    }
}
