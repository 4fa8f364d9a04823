//! Watches the node's problems and its role, and writes the alerts that follow into the outbox.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use twinlog_cluster::Role;
use twinlog_journal::Timestamp;
use twinlog_problems::{Alarm, Look, Problems};

use super::role_change::AnnouncedRole;
use super::tracker::Tracker;
use super::{Alerts, Channel, Stage};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The node whose problems are watched.
pub trait Watched: Send + Sync + 'static {
    /// Those of the node as a whole.
    fn problems(&self) -> &Problems;
    /// Those of each group that is running.
    fn group_problems(&self) -> Vec<Problems>;
    fn role(&self) -> Role;
    fn is_stopping(&self) -> bool;
}

struct Monitor<'a> {
    alerts: &'a Alerts,
    node: &'a dyn Watched,
    tracker: Tracker,
    /// Those of the groups that were running at the last look.
    problems: Vec<Problems>,
    channel_alarms: [(Channel, Alarm); 3],
}

/// Runs until the daemon begins to stop: problems that the stop itself causes must not alert.
pub(super) fn run(alerts: &Alerts, node: &dyn Watched) {
    let mut monitor = Monitor {
        tracker: Tracker::new(&alerts.local.name, Instant::now()),
        problems: Vec::new(),
        channel_alarms: Channel::ALL
            .map(|channel| (channel, node.problems().alarm(channel.failure()))),
        alerts,
        node,
    };
    loop {
        monitor.show_channel_failures();
        let look = monitor.look();
        if node.is_stopping() {
            // A problem may have ended only because the work has. A new tracker clears none yet.
            monitor.tracker = Tracker::new(&alerts.local.name, Instant::now());
            monitor.record(look);
            break;
        }
        monitor.record(look);
        let shared = &mut alerts.shared.lock();
        let is_running = |_: &mut _| !node.is_stopping();
        alerts
            .changed
            .wait_while_for(shared, is_running, LOOK_EVERY);
    }
    let mut shared = alerts.shared.lock();
    shared.stage = shared.stage.max(Stage::Stopping);
    alerts.changed.notify_all();
}

impl Monitor<'_> {
    /// A failing channel is a problem too, so that `status` and the other channels report it.
    fn show_channel_failures(&self) {
        let failures = self.alerts.shared.lock().outbox.failures.clone();
        for (channel, alarm) in &self.channel_alarms {
            match failures.get(channel) {
                Some(fault) => {
                    alarm.raise(format!("{fault}. Mend that, and run `twinlog alerts test`"))
                }
                None => alarm.clear(),
            }
        }
    }

    /// The problems that have begun since the last look, and those that last.
    fn look(&mut self) -> Look {
        let mut all = self.node.problems().look();
        let problems = self.node.group_problems();
        if problems != self.problems {
            // The role has changed, so the groups are new and have yet to find their problems again.
            let former = std::mem::replace(&mut self.problems, problems);
            all.begun
                .extend(former.iter().flat_map(|problems| problems.look().begun));
            self.tracker = Tracker::new(&self.alerts.local.name, Instant::now());
        }
        for Look { begun, lasting } in self.problems.iter().map(Problems::look) {
            all.begun.extend(begun);
            all.lasting.extend(lasting);
        }
        all
    }

    /// Queues the alerts that follow from a look, or from a change of role.
    fn record(&mut self, mut look: Look) {
        let alerts = self.alerts;
        let local = &alerts.local;
        let role = AnnouncedRole::of(&self.node.role());
        let mut shared = alerts.shared.lock();
        let moved_to = role.filter(|role| shared.outbox.role.as_ref() != Some(role));
        if let Some(role) = &moved_to
            && let Some(before) = shared.outbox.role.replace(role.clone())
        {
            look.begun.insert(0, role.change_from(&before, &local.name));
        }
        let now = Instant::now();
        let new_alerts =
            self.tracker
                .observe(&mut shared.outbox.active, &look, now, Timestamp::now());
        if moved_to.is_some() || !new_alerts.is_empty() {
            alerts.announce(&mut shared);
        }
        let mut dropped = Vec::new();
        for alert in new_alerts {
            let mut unsent = BTreeSet::new();
            for (&channel, pace) in &mut shared.paces {
                if channel.wants(&alert, &local.config.alerts) {
                    unsent.insert(channel);
                    pace.note_alert(now);
                }
            }
            dropped.extend(shared.outbox.add(alert, unsent));
        }
        drop(shared);
        for alert in dropped {
            tracing::warn!("too many alerts wait to be sent, so this one never is: {alert}");
        }
    }
}
