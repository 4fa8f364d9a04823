//! A group's recent audits, repairs and copies on this node, or the node's own changes of role.

use std::collections::VecDeque;
use std::path::Path;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;

use crate::state_file;

const MOST_EVENTS: usize = 500;
const MOST_OBJECTS: usize = 20;

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EventKind {
    Audit,
    Copy,
    Switch,
}

/// It is stored: add no fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub kind: EventKind,
    pub summary: String,
    /// The first few that it was about, in the order in which it took them.
    pub objects: Vec<String>,
}

pub struct EventLog {
    file: std::path::PathBuf,
    events: Mutex<VecDeque<Event>>,
}

impl EventLog {
    /// Nothing depends on it, so one that cannot be read is begun anew.
    pub fn open(directory: &Path) -> Self {
        let file = directory.join("events.state");
        let events = state_file::load(&file).inspect_err(|error| tracing::warn!("{error}"));
        Self {
            events: Mutex::new(events.ok().flatten().unwrap_or_default()),
            file,
        }
    }

    pub fn record(
        &self,
        kind: EventKind,
        summary: String,
        objects: impl IntoIterator<Item = String>,
    ) {
        let objects = objects.into_iter().take(MOST_OBJECTS).collect();
        let mut events = self.events.lock();
        if events.len() >= MOST_EVENTS {
            events.pop_front();
        }
        events.push_back(Event {
            time: Timestamp::now(),
            kind,
            summary,
            objects,
        });
        if let Err(error) = state_file::save(&self.file, &*events) {
            tracing::warn!("{error}");
        }
    }

    /// Oldest first.
    pub fn events(&self) -> Vec<Event> {
        self.events.lock().iter().cloned().collect()
    }
}
