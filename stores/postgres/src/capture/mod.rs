//! Journals every commit of a database, by logical decoding, with open transactions streamed as they grow.
//!
//! A position is confirmed to the server only once the journal durably holds every commit before
//! it. So after any stop a commit may be journaled twice, which a backup notices by its commit LSN, and
//! is never missed. Where the slot cannot vouch for that, a gap mark has the backups copy anew.
//!
//! Each group has its own publication and slot. With snapshots it has no slot, and its publication
//! only says which tables are its own.
//!
//! A group runs several threads: one follows the [`stream`], one asks for what the stream lacks ([`poll_catalog`]),
//! and one probes for a [`heartbeat`]. With synchronous delivery one acts as the server's [`standby`], and one is
//! its [`valve`].

pub(crate) mod boundary;
mod clock;
mod fingerprint;
mod heartbeat;
pub(crate) mod members;
mod message;
pub(crate) mod migration;
pub(crate) mod namespace;
pub(crate) mod pgoutput;
mod poll_catalog;
pub(crate) mod publish;
pub(crate) mod rewind;
pub(crate) mod sequences;
pub(crate) mod setup;
pub(crate) mod slot;
pub(crate) mod standby;
pub(crate) mod state;
mod stream;
mod valve;
pub(crate) mod wal_bound;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use twinlog_replicator::{Alarm, CaptureMode, Code, HEARTBEAT_EVERY, Problems};

use self::slot::Slot;
use self::state::Capture;
use crate::Error;
use crate::client::Purpose;

/// What a group has only on the primary.
pub(crate) const STATE_FILES: [&str; 2] = [slot::FILE, members::FILE];

const RETRY: Duration = Duration::from_millis(250);
const FAILED_RETRY: Duration = Duration::from_secs(2);

const POLL_EVERY: Duration = Duration::from_secs(1);

pub(crate) struct Alarms {
    starting: Alarm,
    down: Alarm,
    failed: Alarm,
    gap: Alarm,
}

impl Alarms {
    fn note_start(&self) {
        self.gap.mark_mended();
        self.starting.clear();
    }

    fn clear_failures(&self) {
        self.down.clear();
        self.failed.clear();
    }
}

impl Capture {
    /// Starts the group's threads, which run until `begin_stop`.
    pub(crate) fn spawn(self: &Arc<Self>, slot: Slot, problems: &Problems) -> Vec<JoinHandle<()>> {
        let alarms = Alarms {
            starting: problems.alarm(Code::Syncing),
            down: problems.alarm(Code::StoreDown),
            failed: problems.alarm(Code::CaptureFailed),
            gap: problems.alarm(Code::Gap),
        };
        let starting = "table capture is starting; it waits for transactions that are open";
        alarms.starting.update(starting);
        let streaming = Arc::clone(self);
        let polling = Arc::clone(self);
        let mut threads = vec![
            std::thread::spawn(move || streaming.keep_streaming(slot, &alarms)),
            std::thread::spawn(move || polling.keep_polling()),
        ];
        if self.mode().journals_changes() {
            let capture = Arc::clone(self);
            threads.push(std::thread::spawn(move || capture.keep_probing()));
        }
        if let Some(sync_acks) = &self.sync_acks {
            for keep in [standby::keep, valve::keep] {
                let capture = Arc::clone(self);
                let sync_acks = Arc::clone(sync_acks);
                let alarm = problems.alarm(Code::SyncDegraded);
                threads.push(std::thread::spawn(move || {
                    keep(&capture, &sync_acks, &alarm)
                }));
            }
        }
        threads
    }

    fn keep_streaming(&self, mut slot: Slot, alarms: &Alarms) {
        loop {
            let Err(error) = match self.mode() {
                CaptureMode::Journal => stream::run(self, &mut slot, alarms),
                CaptureMode::Snapshot { .. } => setup::stand_by(self, &mut slot, alarms),
            };
            self.probes.end_stream();
            self.update_flow(|flow| flow.is_streaming = false);
            let pause = match error {
                Error::Interrupted | Error::Stale => Duration::ZERO,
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

    /// Failures are dropped, since the stream reports a server that is down, and the primary a missing heartbeat.
    fn keep_probing(&self) {
        let mut connection = None;
        loop {
            let mut flow = self.flow.lock();
            self.flowed
                .wait_while(&mut flow, |flow| !flow.is_streaming && !self.is_stopping());
            drop(flow);
            let opened = connection
                .take()
                .map_or_else(|| self.connect(Purpose::Queries), Ok);
            let probed = opened.and_then(|mut open| Ok((self.probes.probe(&mut open)?, open)));
            let pause;
            (pause, connection) = probed.map_or((RETRY, None), |(pause, open)| (pause, Some(open)));
            if !self.rest(pause) {
                return;
            }
            self.probes
                .await_need(HEARTBEAT_EVERY.saturating_sub(pause));
        }
    }

    fn keep_polling(&self) {
        while self.rest(POLL_EVERY) {
            let mut flow = self.flow.lock();
            // With snapshots nothing tells of news, and another group may be waiting for a table.
            let is_blind = !self.mode().journals_changes() && self.database.members.len() > 1;
            let is_streaming = flow.is_streaming;
            let is_due = is_streaming && (std::mem::take(&mut flow.has_news) || is_blind);
            drop(flow);
            // Failures are dropped here, since the stream reports a server that is down.
            if is_due {
                self.poll_catalog();
            } else if is_streaming {
                let _ = self.poller.lock().poll_roles(self);
            }
            let _ = self.poller.lock().poll_unstreamed(self);
        }
    }
}
