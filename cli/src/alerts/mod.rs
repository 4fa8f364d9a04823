//! Tells the administrator of each problem of this node, once as it begins and once as it ends.
//!
//! ```text
//! problems ─► lookout ─► tracker ─► ledger ─► a courier for each channel
//!                                      └────► scribe ─► alerts.state
//! ```
//!
//! The lookout, the scribe and each courier have a thread of their own, and do no I/O under the one
//! lock that they share. So whatever hangs holds up nothing else.

mod alert;
mod channel;
mod courier;
pub(crate) mod journald;
mod ledger;
mod lookout;
mod mail;
mod pace;
mod scribe;
mod standing;
mod tracker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};

pub(crate) use self::alert::{Alert, Filter, Severity};
pub(crate) use self::channel::{Channel, Outcome};
use self::ledger::Ledger;
use self::pace::Pace;
use crate::config::LocalNode;
use crate::daemon::Daemon;

/// How long a stop waits for alerts to be sent, and then again for that to be recorded.
const FAREWELL: Duration = Duration::from_secs(1);

pub(crate) struct Alerts {
    local: LocalNode,
    shared: Mutex<Shared>,
    changed: Condvar,
}

struct Shared {
    ledger: Ledger,
    /// Counts the changes of the ledger that must be stored.
    version: u64,
    /// The last version that the scribe has stored, or has failed to.
    written: u64,
    paces: BTreeMap<Channel, Pace>,
    stage: Stage,
    /// The channels that are sending, and since when.
    sending: BTreeMap<Channel, Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Unstarted,
    Running,
    /// The lookout has had its last look.
    Stopping,
    Stopped,
}

/// One node's alerts. It crosses the wire.
#[derive(Serialize, Deserialize)]
pub(crate) struct Overview {
    pub(crate) active: Vec<Alert>,
    /// Oldest first.
    pub(crate) recent: Vec<Alert>,
    /// Of the configured channels.
    pub(crate) outboxes: Vec<Outbox>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Outbox {
    pub(crate) channel: Channel,
    pub(crate) unsent: usize,
    pub(crate) failure: Option<String>,
}

pub(crate) type Trial = Vec<(Channel, Outcome)>;

/// Sends a test alert through every channel at once, whatever the filter says. Blocks.
pub(crate) fn try_channels(local: &LocalNode) -> Trial {
    let alerts = &[Alert::test(&local.name)];
    thread::scope(|scope| {
        let send = |channel: Channel| {
            scope.spawn(move || (channel, channel.send(local, alerts, &|| false)))
        };
        Channel::ALL
            .map(send)
            .into_iter()
            .filter_map(|sending| sending.join().ok())
            .collect()
    })
}

impl Alerts {
    /// The caller must have locked `state_dir`.
    pub(crate) fn open(local: &LocalNode) -> Arc<Self> {
        let mut ledger = scribe::load(local);
        let mut paces = BTreeMap::new();
        for channel in Channel::ALL {
            if channel.is_configured(&local.config.alerts) {
                paces.insert(channel, Pace::new(channel, Instant::now()));
            } else {
                ledger.forget(channel);
            }
        }
        let shared = Shared {
            ledger,
            version: 0,
            written: 0,
            paces,
            stage: Stage::Unstarted,
            sending: BTreeMap::new(),
        };
        Arc::new(Self {
            local: local.clone(),
            shared: Mutex::new(shared),
            changed: Condvar::new(),
        })
    }

    /// To be called once the daemon has taken up its role.
    pub(crate) fn start(daemon: &Arc<Daemon>) {
        let mut shared = daemon.alerts.shared.lock();
        shared.stage = Stage::Running;
        for &channel in shared.paces.keys() {
            let alerts = Arc::clone(&daemon.alerts);
            thread::spawn(move || alerts.keep_sending(channel));
        }
        let alerts = Arc::clone(&daemon.alerts);
        let daemon = Arc::clone(daemon);
        thread::spawn(move || alerts.keep_storing());
        thread::spawn(move || lookout::keep(&daemon));
    }

    /// To be called once the daemon has stopped. What is still unsent goes out after the next start.
    pub(crate) fn finish(&self) {
        let mut shared = self.shared.lock();
        self.changed.notify_all();
        let has_work = |shared: &mut Shared| {
            let is_under_way = |&channel: &Channel| match shared.sending.get(&channel) {
                // Under systemd the application waits out a restart, so one that hangs gets no time.
                Some(since) => since.elapsed() < FAREWELL,
                None => shared.wait(channel) == Some(Duration::ZERO),
            };
            shared.stage == Stage::Running || shared.paces.keys().any(is_under_way)
        };
        if shared.stage != Stage::Unstarted {
            self.changed.wait_while_for(&mut shared, has_work, FAREWELL);
        }
        shared.stage = Stage::Stopped;
        let has_loose_ends = |shared: &mut Shared| {
            let awaits_kill = |channel: &Channel| channel.runs_program(&self.local.config.alerts);
            shared.sending.keys().any(awaits_kill) || shared.written < shared.version
        };
        self.changed
            .wait_while_for(&mut shared, has_loose_ends, FAREWELL);
    }

    pub(crate) fn overview(&self) -> Overview {
        let Shared { ledger, paces, .. } = &*self.shared.lock();
        let outbox = |&channel| Outbox {
            channel,
            unsent: ledger.outbox(channel).count(),
            failure: ledger.failures.get(&channel).cloned(),
        };
        Overview {
            active: ledger.active.values().cloned().collect(),
            recent: ledger.recent().cloned().collect(),
            outboxes: paces.keys().map(outbox).collect(),
        }
    }

    /// As `try_channels`. One that works again no longer waits out its back-off.
    pub(crate) fn test(&self) -> Trial {
        let trial = try_channels(&self.local);
        let mut shared = self.shared.lock();
        for (channel, outcome) in &trial {
            if let (Outcome::Sent, Some(pace)) = (outcome, shared.paces.get_mut(channel)) {
                pace.note_working(Instant::now());
                shared.ledger.failures.remove(channel);
            }
        }
        self.announce(&mut shared);
        trial
    }

    /// To be called after a change of the ledger.
    fn announce(&self, shared: &mut Shared) {
        shared.version += 1;
        self.changed.notify_all();
    }
}

impl Shared {
    /// Until the channel is to send. `None` if it has nothing to.
    fn wait(&self, channel: Channel) -> Option<Duration> {
        self.ledger.outbox(channel).next()?;
        Some(self.paces[&channel].wait(Instant::now(), self.stage >= Stage::Stopping))
    }
}
