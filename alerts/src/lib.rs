//! Tells the administrator of each problem of this node, once as it begins and once as it ends.
//!
//! ```text
//! problems ─► monitor ─► tracker ─► outbox ─► a sender for each channel
//!                                      └────► persist ─► alerts.state
//! ```
//!
//! The monitor polls the node's problems, and the tracker decides which of them raise or clear an
//! alert. Each alert waits in the outbox until every channel that wants it has taken it. The outbox is
//! stored, so that a restart neither loses an alert nor raises it again.
//!
//! The monitor, `persist` and each sender have a thread of their own, and do no I/O under the one
//! lock that they share. So a disk or a mail server that hangs holds up nothing else.

mod alert;
mod channel;
pub mod journald;
mod mail;
mod monitor;
mod outbox;
mod outcome;
mod pace;
mod persist;
mod role_change;
mod sender;
mod tracker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use twinlog_config::LocalNode;

pub use self::alert::Alert;
pub use self::channel::Channel;
pub use self::monitor::Watched;
use self::outbox::Outbox;
pub use self::outcome::Outcome;
use self::pace::Pace;

/// How long a stop waits for alerts to be sent, and then again for that to be recorded.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

pub struct Alerts {
    local: LocalNode,
    shared: Mutex<Shared>,
    changed: Condvar,
}

struct Shared {
    outbox: Outbox,
    /// Counts the changes of the outbox that must be stored.
    version: u64,
    /// The last version that `persist` has tried to store, with or without success.
    written: u64,
    /// One for each configured channel.
    paces: BTreeMap<Channel, Pace>,
    stage: Stage,
    /// The channels that are sending, and since when.
    sending: BTreeMap<Channel, Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Unstarted,
    Running,
    /// The monitor has ended, and the senders send what is left without gathering more.
    Stopping,
    /// The senders end, and kill any program that they are running.
    Stopped,
}

/// One node's alerts. It crosses the wire.
#[derive(Serialize, Deserialize)]
pub struct Overview {
    pub active: Vec<Alert>,
    /// Oldest first.
    pub recent: Vec<Alert>,
    /// Of the configured channels.
    pub outboxes: Vec<ChannelState>,
}

#[derive(Serialize, Deserialize)]
pub struct ChannelState {
    pub channel: Channel,
    pub unsent: usize,
    pub failure: Option<String>,
}

/// How a test alert fared on each channel.
pub type Trial = Vec<(Channel, Outcome)>;

/// Sends a test alert through every channel at once, whatever the filter says. Blocks.
pub fn try_channels(local: &LocalNode) -> Trial {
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
    pub fn open(local: &LocalNode) -> Arc<Self> {
        let mut outbox = persist::load(local);
        let mut paces = BTreeMap::new();
        for channel in Channel::ALL {
            if channel.is_configured(&local.config.alerts) {
                paces.insert(channel, Pace::new(channel, Instant::now()));
            } else {
                outbox.forget(channel);
            }
        }
        let shared = Shared {
            outbox,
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
    pub fn start(self: &Arc<Self>, node: Arc<impl Watched>) {
        let mut shared = self.shared.lock();
        shared.stage = Stage::Running;
        for &channel in shared.paces.keys() {
            let alerts = Arc::clone(self);
            thread::spawn(move || alerts.keep_sending(channel));
        }
        let alerts = Arc::clone(self);
        thread::spawn(move || alerts.keep_storing());
        let alerts = Arc::clone(self);
        thread::spawn(move || monitor::run(&alerts, &*node));
    }

    /// To be called once the daemon has stopped. What is still unsent goes out after the next start.
    pub fn finish(&self) {
        let mut shared = self.shared.lock();
        self.changed.notify_all();
        // First the monitor ends, and the senders get a moment for the last alerts.
        let has_work = |shared: &mut Shared| {
            let is_under_way = |&channel: &Channel| match shared.sending.get(&channel) {
                // Under systemd the application is blocked during a restart, so a send that
                // already hangs is not awaited.
                Some(since) => since.elapsed() < SHUTDOWN_GRACE,
                None => shared.due_in(channel) == Some(Duration::ZERO),
            };
            shared.stage == Stage::Running || shared.paces.keys().any(is_under_way)
        };
        if shared.stage != Stage::Unstarted {
            self.changed
                .wait_while_for(&mut shared, has_work, SHUTDOWN_GRACE);
        }
        // Then their programs are killed, and what has been sent is recorded.
        shared.stage = Stage::Stopped;
        let is_unfinished = |shared: &mut Shared| {
            let awaits_kill = |channel: &Channel| channel.runs_program(&self.local.config.alerts);
            shared.sending.keys().any(awaits_kill) || shared.written < shared.version
        };
        self.changed
            .wait_while_for(&mut shared, is_unfinished, SHUTDOWN_GRACE);
    }

    pub fn overview(&self) -> Overview {
        let Shared { outbox, paces, .. } = &*self.shared.lock();
        let unsent = |&channel| ChannelState {
            channel,
            unsent: outbox.unsent(channel).count(),
            failure: outbox.failures.get(&channel).cloned(),
        };
        Overview {
            active: outbox.active.values().cloned().collect(),
            recent: outbox.recent().cloned().collect(),
            outboxes: paces.keys().map(unsent).collect(),
        }
    }

    /// As `try_channels`. A channel that works again no longer waits out its back-off.
    pub fn test(&self) -> Trial {
        let trial = try_channels(&self.local);
        let mut shared = self.shared.lock();
        for (channel, outcome) in &trial {
            if let (Outcome::Sent, Some(pace)) = (outcome, shared.paces.get_mut(channel)) {
                pace.note_working(Instant::now());
                shared.outbox.failures.remove(channel);
            }
        }
        self.announce(&mut shared);
        trial
    }

    /// Wakes the senders and `persist`. To be called after each change of the outbox.
    fn announce(&self, shared: &mut Shared) {
        shared.version += 1;
        self.changed.notify_all();
    }
}

impl Shared {
    /// How long until the channel sends next. `None` if it has nothing to send.
    fn due_in(&self, channel: Channel) -> Option<Duration> {
        self.outbox.unsent(channel).next()?;
        Some(self.paces[&channel].wait(Instant::now(), self.stage >= Stage::Stopping))
    }
}
