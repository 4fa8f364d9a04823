//! Watches the node's problems and its role, and writes the alerts that follow into the ledger.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use twinlog_journal::Timestamp;
use twinlog_replicator::{Alarm, Look, Problems};

use super::standing::Standing;
use super::tracker::Tracker;
use super::{Channel, Stage};
use crate::daemon::Daemon;
use crate::duty::Duty;

const LOOK_EVERY: Duration = Duration::from_millis(500);

struct Lookout<'a> {
    daemon: &'a Daemon,
    tracker: Tracker,
    /// Only to tell it from the next, since a duty cannot end while it is held.
    duty: Weak<Duty>,
    /// Those of that duty's groups.
    problems: Vec<Problems>,
    channel_alarms: [(Channel, Alarm); 3],
}

/// Runs until the daemon begins to stop: what a stop breaks is no news.
pub(super) fn keep(daemon: &Daemon) {
    let mut lookout = Lookout {
        tracker: Tracker::new(&daemon.local.name, Instant::now()),
        duty: Weak::new(),
        problems: Vec::new(),
        channel_alarms: Channel::ALL
            .map(|channel| (channel, daemon.problems.alarm(channel.failure()))),
        daemon,
    };
    loop {
        lookout.show_channel_failures();
        let look = lookout.look();
        if daemon.halt.is_stopping() {
            // A problem may have ended only because the work has. A new tracker clears none yet.
            lookout.tracker = Tracker::new(&daemon.local.name, Instant::now());
            lookout.record(look);
            break;
        }
        lookout.record(look);
        daemon.alerts.changed.wait_while_for(
            &mut daemon.alerts.shared.lock(),
            |_| !daemon.halt.is_stopping(),
            LOOK_EVERY,
        );
    }
    let mut shared = daemon.alerts.shared.lock();
    shared.stage = shared.stage.max(Stage::Stopping);
    daemon.alerts.changed.notify_all();
}

impl Lookout<'_> {
    fn show_channel_failures(&self) {
        let failures = self.daemon.alerts.shared.lock().ledger.failures.clone();
        for (channel, alarm) in &self.channel_alarms {
            match failures.get(channel) {
                Some(fault) => {
                    alarm.raise(format!("{fault}. Mend that, and run `twinlog alerts test`"))
                }
                None => alarm.clear(),
            }
        }
    }

    fn look(&mut self) -> Look {
        let mut all = self.daemon.problems.look();
        let duty = self.daemon.duty();
        let current = duty.as_ref().map_or_else(Weak::new, Arc::downgrade);
        if !current.ptr_eq(&self.duty) {
            let groups = duty.iter().flat_map(|duty| &duty.groups);
            let problems = groups.map(|group| group.problems().clone()).collect();
            let former = std::mem::replace(&mut self.problems, problems);
            all.begun
                .extend(former.iter().flat_map(|problems| problems.look().begun));
            self.duty = current;
            self.tracker = Tracker::new(&self.daemon.local.name, Instant::now());
        }
        for Look { begun, lasting } in self.problems.iter().map(Problems::look) {
            all.begun.extend(begun);
            all.lasting.extend(lasting);
        }
        all
    }

    fn record(&mut self, mut look: Look) {
        let Daemon { alerts, local, .. } = self.daemon;
        let standing = Standing::of(&self.daemon.role());
        let mut shared = alerts.shared.lock();
        let moved_to =
            standing.filter(|standing| shared.ledger.standing.as_ref() != Some(standing));
        if let Some(standing) = &moved_to
            && let Some(before) = shared.ledger.standing.replace(standing.clone())
        {
            look.begun
                .insert(0, standing.change_from(&before, &local.name));
        }
        let now = Instant::now();
        let news = self
            .tracker
            .observe(&mut shared.ledger.active, &look, now, Timestamp::now());
        if moved_to.is_some() || !news.is_empty() {
            alerts.announce(&mut shared);
        }
        let mut dropped = Vec::new();
        for alert in news {
            let mut unsent = BTreeSet::new();
            for (&channel, pace) in &mut shared.paces {
                if channel.wants(&alert, &local.config.alerts) {
                    unsent.insert(channel);
                    pace.note_alert(now);
                }
            }
            dropped.extend(shared.ledger.add(alert, unsent));
        }
        drop(shared);
        for alert in dropped {
            tracing::warn!("too many alerts wait to be sent, so this one never is: {alert}");
        }
    }
}
