//! Each store's proof, on the primary, that its changes are reaching the journal.
//!
//! A heartbeat is tied to the journal's last entry, and counts on a backup only once that has the entry. It is
//! written into the journal together with the next change. While there is none, only the link carries it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use twinlog_journal::{Appender, Sequence, Timestamp};

use crate::StoreKind;

/// How often a store gives one. The loss figure of an idle pair is up to a few times this.
pub const HEARTBEAT_EVERY: Duration = Duration::from_millis(500);

/// Every change that the store had taken by `as_of` is in the entries up to `through`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    pub(crate) store: StoreKind,
    pub(crate) as_of: Timestamp,
    pub(crate) through: Sequence,
}

struct Latest {
    heartbeat: Option<Heartbeat>,
    captured: Timestamp,
    came: Instant,
}

pub struct Heartbeats {
    appender: Arc<Appender>,
    began: Instant,
    latest: Mutex<BTreeMap<StoreKind, Latest>>,
}

impl Heartbeats {
    pub(crate) fn new(appender: Arc<Appender>) -> Self {
        Self {
            appender,
            began: Instant::now(),
            latest: Mutex::default(),
        }
    }

    /// To be called once the journal has every change that the store had taken by `as_of`, or a gap mark for it.
    pub fn beat(&self, store: StoreKind, as_of: Timestamp) {
        self.beat_up_to(store, as_of, Some(as_of));
    }

    /// As `beat`. False if an object that is not journaled has held back the store's own last one.
    pub(crate) fn renew(&self, store: StoreKind, as_of: Timestamp) -> bool {
        let is_held_back = |it: &Latest| it.heartbeat.map(|it| it.as_of) < Some(it.captured);
        let beats = !self.latest.lock().get(&store).is_some_and(is_held_back);
        if beats {
            self.beat(store, as_of);
        }
        beats
    }

    /// For a store that keeps up until `captured`, but has had some object unprotected since `as_of`, or since a time
    /// that it does not know.
    pub fn beat_up_to(&self, store: StoreKind, captured: Timestamp, as_of: Option<Timestamp>) {
        let mut latest = self.latest.lock();
        let heartbeat = as_of.min(Some(captured)).map(|as_of| Heartbeat {
            store,
            as_of,
            through: self.appender.note_heartbeat(store.id(), as_of),
        });
        latest.insert(
            store,
            Latest {
                heartbeat,
                captured,
                came: Instant::now(),
            },
        );
    }

    pub(crate) fn latest(&self) -> Vec<Heartbeat> {
        self.latest
            .lock()
            .values()
            .filter_map(|it| it.heartbeat)
            .collect()
    }

    /// How long the store has given none, and how old the changes are that may not be journaled yet.
    pub(crate) fn silence_and_age(&self, store: StoreKind) -> (Duration, Duration) {
        match self.latest.lock().get(&store) {
            Some(it) => (it.came.elapsed(), Timestamp::now().since(it.captured)),
            None => (self.began.elapsed(), Duration::ZERO),
        }
    }
}
