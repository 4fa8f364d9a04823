//! What is wrong on this node right now. Each problem is logged once as it begins and ends.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{Code, Severity};

/// The target of log lines that an alert repeats at once.
pub const ALERTED: &str = "alerted";

/// Bounds the beginnings of one problem that wait for the next look.
const MOST_BEGINNINGS: usize = 16;

/// A problem as `status` shows it. It crosses the wire: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// Text, so that a code from a later release can be passed on.
    pub code: String,
    pub severity: Severity,
    pub node: String,
    /// Empty for a problem of the whole node.
    pub group: String,
    pub message: String,
}

impl Problem {
    pub fn new(code: Code, node: &str, group: &str, message: String) -> Self {
        Self {
            code: code.name().into(),
            severity: code.severity(),
            node: node.into(),
            group: group.into(),
            message,
        }
    }

    pub fn is(&self, code: Code) -> bool {
        self.code == code.name()
    }
}

/// A problem as the node that has it knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub code: Code,
    /// Absent for a problem of the whole node.
    pub group: Option<String>,
    /// The other node that it is about.
    pub peer: Option<String>,
    /// The first of the objects that it is about.
    pub object: Option<String>,
    pub message: String,
    /// It began as a part of ordinary work, as a link is down until its first connection.
    pub is_routine: bool,
}

#[derive(Default)]
pub struct Look {
    /// What has begun or happened since the last look, in order, even if it is over.
    pub begun: Vec<Condition>,
    pub lasting: Vec<Condition>,
}

pub struct Raised {
    condition: Condition,
    is_mended: bool,
}

/// The problems of one group on this node, or of the node itself.
#[derive(Clone)]
pub struct Problems {
    node: String,
    group: Option<String>,
    raised: watch::Sender<BTreeMap<u64, Raised>>,
    /// Locked after `raised`.
    begun: Arc<Mutex<Vec<(u64, Condition)>>>,
}

impl PartialEq for Problems {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.begun, &other.begun)
    }
}

impl Problems {
    pub fn new(node: &str, group: &str) -> Self {
        Self {
            group: Some(group.to_owned()),
            ..Self::of_node(node)
        }
    }

    pub fn of_node(node: &str) -> Self {
        Self {
            node: node.to_owned(),
            group: None,
            raised: watch::Sender::default(),
            begun: Arc::default(),
        }
    }

    /// A switch for one problem, at first off.
    pub fn alarm(&self, code: Code) -> Alarm {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Alarm {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            code,
            peer: None,
            problems: self.clone(),
        }
    }

    pub fn peer_alarm(&self, code: Code, peer: &str) -> Alarm {
        Alarm {
            peer: Some(peer.to_owned()),
            ..self.alarm(code)
        }
    }

    pub fn list(&self) -> Vec<Problem> {
        let shown = |raised: &Raised| {
            let Condition { code, message, .. } = &raised.condition;
            let (severity, message) = if raised.is_mended {
                (Severity::Notice, format!("mended: {message}"))
            } else {
                (code.severity(), message.clone())
            };
            Problem {
                code: code.name().to_owned(),
                node: self.node.clone(),
                group: self.group.clone().unwrap_or_default(),
                severity,
                message,
            }
        };
        self.raised.borrow().values().map(shown).collect()
    }

    /// For one caller only, since each beginning is given out once.
    pub fn look(&self) -> Look {
        let raised = self.raised.borrow();
        let lasting = raised
            .values()
            .filter(|raised| !raised.is_mended && !raised.condition.code.is_event());
        Look {
            begun: self
                .begun
                .lock()
                .drain(..)
                .map(|(_, begun)| begun)
                .collect::<Vec<_>>(),
            lasting: lasting.map(|raised| raised.condition.clone()).collect(),
        }
    }

    pub fn subscribe(&self) -> watch::Receiver<BTreeMap<u64, Raised>> {
        self.raised.subscribe()
    }
}

pub struct Alarm {
    id: u64,
    code: Code,
    peer: Option<String>,
    problems: Problems,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    None,
    Reworded,
    Begun,
}

impl Alarm {
    /// One that no status shows.
    pub fn unseen(code: Code) -> Self {
        Problems::of_node("").alarm(code)
    }

    /// `message` gives the verdict, the reason, and what to do.
    pub fn raise(&self, message: String) {
        self.raise_about(None, message);
    }

    pub fn raise_about(&self, object: Option<&str>, message: String) {
        let change = self.set(object, &message, false);
        if change != Change::None {
            self.log(self.code.severity(), &message, change == Change::Begun);
        }
    }

    /// Begins a routine problem, or rewords any, and logs nothing. It suits progress.
    pub fn update(&self, message: &str) {
        self.set(None, message, true);
    }

    pub fn is_raised(&self) -> bool {
        let raised = self.problems.raised.borrow();
        raised.get(&self.id).is_some_and(|own| !own.is_mended)
    }

    pub fn clear(&self) {
        let raised = &self.problems.raised;
        if raised.send_if_modified(|raised| raised.remove(&self.id).is_some()) && !self.is_shared()
        {
            self.log(Severity::Notice, "cleared", true);
        }
    }

    /// Ends the problem, but keeps it in view as a notice: its cause may deserve a look.
    pub fn mark_mended(&self) {
        let mend = |raised: &mut BTreeMap<_, Raised>| {
            raised
                .get_mut(&self.id)
                .is_some_and(|own| !std::mem::replace(&mut own.is_mended, true))
        };
        if self.problems.raised.send_if_modified(mend) {
            self.log(Severity::Notice, "mended", true);
        }
    }

    fn set(&self, object: Option<&str>, message: &str, is_routine: bool) -> Change {
        let mut change = Change::None;
        self.problems.raised.send_if_modified(|raised| {
            let before = raised.get(&self.id).filter(|own| !own.is_mended);
            let before = before.map(|own| &own.condition);
            change = match before {
                Some(before) if before.message == message => return false,
                Some(_) if !self.code.is_event() => Change::Reworded,
                _ => Change::Begun,
            };
            let condition = Condition {
                code: self.code,
                group: self.problems.group.clone(),
                peer: self.peer.clone(),
                object: object.map(String::from),
                message: message.to_owned(),
                is_routine: before.map_or(is_routine, |before| before.is_routine),
            };
            let mut begun = self.problems.begun.lock();
            let waiting = begun.iter().filter(|(id, _)| *id == self.id);
            if change == Change::Begun && waiting.count() < MOST_BEGINNINGS {
                begun.push((self.id, condition.clone()));
            }
            let is_mended = false;
            raised.insert(
                self.id,
                Raised {
                    condition,
                    is_mended,
                },
            );
            true
        });
        change
    }

    /// Whether another alarm for the same problem is raised. They have one alert.
    fn is_shared(&self) -> bool {
        let is_alike = |(&id, other): (&u64, &Raised)| {
            let Condition { code, peer, .. } = &other.condition;
            id != self.id && !other.is_mended && (*code, peer) == (self.code, &self.peer)
        };
        self.problems.raised.borrow().iter().any(is_alike)
    }

    fn is_alerted_at_once(&self) -> bool {
        // Damage is found as a group opens, and the start may yet fail before anyone looks.
        self.code != Code::JournalDamaged && self.code.hold_down().is_zero() && !self.is_shared()
    }

    fn log(&self, severity: Severity, text: &str, begins_or_ends: bool) {
        let subject = match &self.problems.group {
            Some(group) => format!("group {group}"),
            None => format!("node {}", self.problems.node),
        };
        let line = format!("{subject}: {}: {text}", self.code.name());
        match (severity, begins_or_ends && self.is_alerted_at_once()) {
            (Severity::Notice, false) => tracing::info!("{line}"),
            (Severity::Degraded, false) => tracing::warn!("{line}"),
            (Severity::Failed, false) => tracing::error!("{line}"),
            (Severity::Notice, true) => tracing::info!(target: ALERTED, "{line}"),
            (Severity::Degraded, true) => tracing::warn!(target: ALERTED, "{line}"),
            (Severity::Failed, true) => tracing::error!(target: ALERTED, "{line}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(conditions: &[Condition]) -> Vec<&str> {
        conditions.iter().map(|found| &*found.message).collect()
    }

    #[test]
    fn a_look_has_what_came_and_went_since_the_last_and_no_rewording() {
        let problems = Problems::new("beta", "shop");
        let [held, resolved] =
            [Code::ObjectHeld, Code::DeadlockResolved].map(|code| problems.alarm(code));
        held.raise("held".into());
        held.raise("reworded".into());
        held.mark_mended();
        resolved.raise("one".into());
        resolved.raise("another".into());
        let look = problems.look();
        assert_eq!(messages(&look.begun), ["held", "one", "another"]);
        assert_eq!(look.lasting, []);
        assert_eq!(problems.list()[0].message, "mended: reworded");

        held.raise("reworded".into());
        let look = problems.look();
        assert_eq!(messages(&look.begun), ["reworded"]);
        assert_eq!(look.begun, look.lasting);
        assert_eq!(problems.look().begun, []);
    }

    #[test]
    fn a_problem_that_flaps_unwatched_is_bounded_and_crowds_out_no_other() {
        let problems = Problems::new("beta", "shop");
        let paused = problems.alarm(Code::Paused);
        for _ in 0..1000 {
            paused.raise("paused".into());
            paused.clear();
        }
        problems.alarm(Code::Gap).raise("gap".into());
        assert_eq!(problems.look().begun.len(), MOST_BEGINNINGS + 1);
    }
}
