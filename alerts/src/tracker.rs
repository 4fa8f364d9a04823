//! Decides when an alert is raised and when it is cleared. It does no I/O.
//!
//! Each is raised once and cleared once. A daemon that has just started or changed its role has yet
//! to find its problems again, so it does not take their absence for their end.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use twinlog_journal::Timestamp;
use twinlog_problems::{Code, Condition, Look};

use super::alert::{Alert, Topic};

/// How long after a start or a change of role a problem takes to be found again, unless another
/// one hides it.
const REDISCOVERY: Duration = Duration::from_secs(5);
/// The least hold-down of a problem that every start has, such as a link that is not up yet.
const ROUTINE: Duration = Duration::from_secs(10);

/// The alerts that are raised, each with its problem's latest message.
pub(super) type Active = BTreeMap<Topic, Alert>;

pub(super) struct Tracker {
    node: String,
    /// Problems that are held down, and since when they have lasted.
    pending: BTreeMap<Topic, Instant>,
    /// When the daemon started, or last changed its role.
    began: Instant,
    /// The active alerts whose problem has been seen since then.
    confirmed: BTreeSet<Topic>,
}

/// How long a problem must last before it alerts.
fn hold_down(condition: &Condition) -> Duration {
    let least = if condition.is_routine {
        ROUTINE
    } else {
        Duration::ZERO
    };
    condition.code.hold_down().max(least)
}

/// Whether `other` keeps the problem of `topic` from being found, as a lost peer hides its lag.
fn hides(other: &Condition, topic: &Topic) -> bool {
    use Code::*;
    let hiding: &[Code] = match Code::named(&topic.code) {
        Some(ConfigMismatch | Lag | SyncDegraded | JournalLimit) => &[PeerLost],
        Some(Diverged) => &[PeerLost, Fenced],
        Some(ApplyBlocked | ApplyFailed | Deadlock | DiskFull) => &[Syncing, StoreDown],
        Some(JournalingError | Unprotected) => &[Syncing, StoreDown, CaptureFailed],
        Some(CaptureFailed | NotPromotable) => &[StoreDown],
        _ => &[],
    };
    hiding.contains(&other.code)
        && other.group == topic.group
        && (topic.peer.is_none() || other.peer == topic.peer)
}

/// One condition for each topic, with the messages of all.
fn merged(conditions: &[Condition]) -> BTreeMap<Topic, Condition> {
    let mut merged = BTreeMap::<Topic, Condition>::new();
    for condition in conditions {
        let topic = Topic::of(condition);
        if let Some(first) = merged.get_mut(&topic) {
            first.message = format!("{}. Also: {}", first.message, condition.message);
            first.object = first.object.take().or(condition.object.clone());
            first.is_routine &= condition.is_routine;
        } else {
            merged.insert(topic, condition.clone());
        }
    }
    merged
}

impl Tracker {
    /// To be made anew at each change of role.
    pub(super) fn new(node: &str, now: Instant) -> Self {
        Self {
            node: node.to_owned(),
            pending: BTreeMap::new(),
            began: now,
            confirmed: BTreeSet::new(),
        }
    }

    /// Returns the alerts that follow from a look, in order. `time` is only written into them.
    pub(super) fn observe(
        &mut self,
        active: &mut Active,
        look: &Look,
        now: Instant,
        time: Timestamp,
    ) -> Vec<Alert> {
        let mut alerts = Vec::new();
        let lasting = merged(&look.lasting);
        self.pending.retain(|topic, _| lasting.contains_key(topic));
        // A problem with no hold-down alerts even if it is over already. One with a hold-down is
        // timed from the first look that found it, so a link that keeps failing alerts even if it
        // is up for moments between two looks.
        let at_once = look.begun.iter().filter(|begun| hold_down(begun).is_zero());
        for condition in at_once.chain(lasting.values()) {
            let alert = Alert::raised(&self.node, condition, time);
            let topic = alert.topic.clone();
            if condition.code.is_event() {
                alerts.push(alert);
            } else if let Some(known) = active.get_mut(&topic) {
                known.message = alert.message;
                known.object = alert.object.or(known.object.take());
                self.confirmed.insert(topic);
            } else if now
                >= *self.pending.entry(topic.clone()).or_insert(now) + hold_down(condition)
            {
                self.pending.remove(&topic);
                self.confirmed.insert(topic.clone());
                active.insert(topic, alert.clone());
                alerts.push(alert);
            }
        }
        // An alert from before the start is cleared only once its problem could have been found again.
        let is_over = |topic: &Topic| {
            let is_hidden = || look.lasting.iter().any(|other| hides(other, topic));
            !lasting.contains_key(topic)
                && (self.confirmed.contains(topic)
                    || (now >= self.began + REDISCOVERY && !is_hidden()))
        };
        let over = active.extract_if(.., |topic, _| is_over(topic));
        alerts.extend(over.map(|(_, alert)| alert.cleared(time)));
        self.confirmed.retain(|topic| active.contains_key(topic));
        alerts
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn condition(code: Code) -> Condition {
        Condition {
            code,
            group: Some("shop".into()),
            peer: None,
            object: None,
            message: code.name().into(),
            is_routine: false,
        }
    }

    fn about(peer: &str, code: Code) -> Condition {
        Condition {
            peer: Some(peer.into()),
            ..condition(code)
        }
    }

    struct Scene {
        tracker: Tracker,
        active: Active,
        start: Instant,
    }

    impl Scene {
        fn new() -> Self {
            let start = Instant::now();
            Self {
                tracker: Tracker::new("alpha", start),
                active: Active::new(),
                start,
            }
        }

        fn restart(&mut self, second: u64) {
            self.tracker = Tracker::new("alpha", self.start + Duration::from_secs(second));
        }

        fn look(&mut self, second: u64, begun: &[&Condition], lasting: &[&Condition]) -> String {
            let [begun, lasting] =
                [begun, lasting].map(|all| all.iter().copied().cloned().collect());
            let look = Look { begun, lasting };
            let now = self.start + Duration::from_secs(second);
            let alerts = self
                .tracker
                .observe(&mut self.active, &look, now, Timestamp(0));
            let each = alerts
                .iter()
                .map(|alert| format!("{} {}", alert.topic.code, alert.state.name()));
            each.collect::<Vec<_>>().join(", ")
        }

        fn at(&mut self, second: u64, lasting: &[&Condition]) -> String {
            self.look(second, &[], lasting)
        }
    }

    #[test]
    fn a_problem_alerts_once_it_has_outlasted_its_hold_down_and_only_once() {
        let mut scene = Scene::new();
        let lost = about("beta", Code::PeerLost);
        assert_eq!(scene.look(0, &[&lost], &[&lost]), "");
        assert_eq!(scene.at(2, &[]), "");
        assert_eq!(scene.at(3, &[&lost]), "");
        assert_eq!(scene.at(5, &[&lost]), "");
        assert_eq!(scene.at(6, &[&lost]), "peer-lost raised");
        assert_eq!(scene.look(99, &[&lost], &[&lost]), "");
        assert_eq!(scene.at(100, &[]), "peer-lost cleared");
        assert_eq!(scene.at(101, &[&lost]), "");
    }

    #[test]
    fn what_every_start_has_is_held_down_for_longer() {
        let mut scene = Scene::new();
        let waiting = Condition {
            is_routine: true,
            ..condition(Code::SyncDegraded)
        };
        assert_eq!(scene.look(0, &[&waiting], &[&waiting]), "");
        assert_eq!(scene.at(9, &[&waiting]), "");
        assert_eq!(scene.at(10, &[&waiting]), "sync-degraded raised");
    }

    #[test]
    fn what_came_and_went_between_two_looks_alerts_and_an_event_is_never_cleared() {
        let begun = [Code::ObjectHeld, Code::DeadlockResolved, Code::StoreDown].map(condition);
        let mut scene = Scene::new();
        assert_eq!(
            scene.look(0, &begun.each_ref(), &[]),
            "object-held raised, deadlock-resolved raised, object-held cleared"
        );
        assert_eq!(scene.at(100, &[]), "");
    }

    #[test]
    fn each_peer_has_its_own_alert_and_problems_with_one_topic_share_one() {
        let mut scene = Scene::new();
        let [beta, gamma] = ["beta", "gamma"].map(|peer| about(peer, Code::Lag));
        assert_eq!(scene.at(0, &[&beta, &gamma]), "lag raised, lag raised");
        assert_eq!(scene.at(1, &[&gamma]), "lag cleared");

        let mut scene = Scene::new();
        let file = condition(Code::ObjectHeld);
        let table = Condition {
            message: "a table".into(),
            ..file.clone()
        };
        assert_eq!(scene.at(0, &[&file]), "object-held raised");
        assert_eq!(scene.look(1, &[&table], &[&file, &table]), "");
        let (_, shared) = scene.active.first_key_value().unwrap();
        assert_eq!(shared.message, "object-held. Also: a table");
        assert_eq!(scene.at(2, &[&table]), "");
    }

    #[test]
    fn after_a_restart_a_problem_has_time_to_be_found_again() {
        let mut scene = Scene::new();
        let [held, gap] = [Code::ObjectHeld, Code::Gap].map(condition);
        scene.at(0, &[&held, &gap]);
        scene.restart(10);
        assert_eq!(scene.at(10, &[]), "");
        assert_eq!(scene.look(12, &[&held], &[&held]), "");
        assert_eq!(scene.at(13, &[]), "object-held cleared");
        assert_eq!(scene.at(15, &[]), "gap cleared");
    }

    #[test]
    fn after_a_restart_what_cannot_be_seen_without_a_peer_waits_for_that_peer() {
        let mut scene = Scene::new();
        let mismatch = about("beta", Code::ConfigMismatch);
        let [beta, gamma] = ["beta", "gamma"].map(|peer| about(peer, Code::PeerLost));
        scene.at(0, &[&mismatch]);
        scene.restart(10);
        assert_eq!(scene.at(100, &[&beta]), "");
        assert_eq!(scene.at(101, &[&gamma]), "config-mismatch cleared");
    }
}
