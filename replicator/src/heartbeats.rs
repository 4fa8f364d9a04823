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

pub struct Heartbeats {
    appender: Arc<Appender>,
    began: Instant,
    /// Each with when it came.
    latest: Mutex<BTreeMap<StoreKind, (Heartbeat, Instant)>>,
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
        let mut latest = self.latest.lock();
        let through = self.appender.note_heartbeat(store.id(), as_of);
        latest.insert(
            store,
            (
                Heartbeat {
                    store,
                    as_of,
                    through,
                },
                Instant::now(),
            ),
        );
    }

    pub(crate) fn latest(&self) -> Vec<Heartbeat> {
        self.latest.lock().values().map(|&(beat, _)| beat).collect()
    }

    /// How long the store has given none, and how old the changes are that may not be journaled yet.
    pub(crate) fn silence_and_age(&self, store: StoreKind) -> (Duration, Duration) {
        match self.latest.lock().get(&store) {
            Some((beat, came)) => (came.elapsed(), Timestamp::now().since(beat.as_of)),
            None => (self.began.elapsed(), Duration::ZERO),
        }
    }
}
