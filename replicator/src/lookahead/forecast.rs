//! What a takeover would keep. The loss figure and synchronous acknowledgements both come from here. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use twinlog_journal::{Sequence, Timestamp};

use super::departures::Departure;
use super::gate::Positions;
use crate::StoreKind;

/// How long acknowledgements wait for apply to settle a doubt. It may be paused, or wait for a reader.
const DOUBT_TIMEOUT: Duration = Duration::from_secs(2);
/// Doubts that arrive this close together count as one, which bounds their memory.
const DOUBT_SPAN: Duration = Duration::from_millis(100);

/// How a store stands on a backup.
#[derive(Clone, Copy)]
pub(crate) struct StoreState {
    pub(crate) kind: StoreKind,
    pub(crate) applied: Sequence,
    pub(crate) has_copy: bool,
    /// It will not apply what it has received, but be resynced.
    pub(crate) awaits_copy: bool,
    /// A copy of the whole store is going on object by object.
    pub(crate) is_copying: bool,
    /// Every object is active, and none is known to be wrong.
    pub(crate) is_whole: bool,
    /// A takeover may lose some object's changes.
    pub(crate) drops_changes: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Prospect {
    /// A takeover keeps every change from before this time, by the primary's clock.
    pub(crate) as_of: Option<Timestamp>,
    /// It keeps every entry up to here.
    pub(crate) kept: Sequence,
    /// Up to here it may lose some objects' changes, but waiting would not help, or could hold up their copies.
    pub(crate) stored: Sequence,
    /// The entries after this one are kept only once a copy of a whole store has ended.
    pub(crate) copied: Sequence,
}

impl Prospect {
    pub(crate) fn loss_seconds(self, primarys_time: Option<Timestamp>) -> Option<f64> {
        Some(primarys_time?.since(self.as_of?).as_secs_f64())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Hindrance {
    /// A gap or a hole, which only a resync gets past.
    Break,
    /// Only applying it shows whether an object needs a copy, as with DDL.
    Doubt,
}

/// Entries after which nothing counts until they are applied.
struct Obstacle {
    hindrance: Hindrance,
    after: Sequence,
    through: Sequence,
    since: Instant,
}

#[derive(Default)]
struct Track {
    /// By the entry that each is tied to.
    heartbeats: BTreeMap<Sequence, Timestamp>,
    obstacles: VecDeque<Obstacle>,
}

impl Track {
    fn as_of(&self, entry: Sequence) -> Option<Timestamp> {
        self.heartbeats
            .range(..=entry)
            .next_back()
            .map(|(_, &time)| time)
    }

    fn forget_before(&mut self, applied: Sequence) {
        while self.heartbeats.range(..=applied).nth(1).is_some() {
            self.heartbeats.pop_first();
        }
        while self
            .obstacles
            .pop_front_if(|it| it.through <= applied)
            .is_some()
        {}
    }
}

#[derive(Default)]
pub(super) struct Forecast {
    tracks: BTreeMap<StoreKind, Track>,
    /// What had been applied when the group was last whole. An object that has stopped since counts from here.
    whole_as_of: Option<Timestamp>,
    pub(super) departure: Option<Departure>,
}

impl Forecast {
    /// To be called before apply can let the object go.
    pub(super) fn note_departure(&mut self, at: Timestamp) {
        let whole_as_of = self.whole_as_of;
        let departure = self.departure.get_or_insert(Departure { at, whole_as_of });
        departure.at = departure.at.max(at);
    }

    pub(super) fn note_heartbeat(&mut self, store: StoreKind, through: Sequence, as_of: Timestamp) {
        self.tracks
            .entry(store)
            .or_default()
            .heartbeats
            .insert(through, as_of);
    }

    pub(super) fn note_obstacle(
        &mut self,
        store: StoreKind,
        hindrance: Hindrance,
        after: Sequence,
        through: Sequence,
    ) {
        let obstacles = &mut self.tracks.entry(store).or_default().obstacles;
        match obstacles.back_mut() {
            Some(last)
                if [last.hindrance, hindrance] == [Hindrance::Doubt; 2]
                    && last.since.elapsed() < DOUBT_SPAN =>
            {
                last.through = through
            }
            _ => obstacles.push_back(Obstacle {
                hindrance,
                after,
                through,
                since: Instant::now(),
            }),
        }
    }

    /// `limits` is how far a takeover would apply.
    pub(super) fn review(&mut self, stores: &[StoreState], limits: Positions) -> Prospect {
        for store in stores {
            self.tracks
                .entry(store.kind)
                .or_default()
                .forget_before(store.applied);
        }
        let track = |store: &StoreState| &self.tracks[&store.kind];
        let mut clear_through = Sequence::MAX;
        let mut stored = stores
            .iter()
            .map(|it| limits.of(it.kind))
            .min()
            .unwrap_or_default();
        let received = stored;
        let mut copied = received;
        for store in stores {
            let may_wait = !store.kind.facts().copy_awaits_commits;
            let mut obstacles = track(store).obstacles.iter();
            if let Some(gap) = obstacles.find(|it| it.hindrance == Hindrance::Break) {
                copied = copied.min(gap.after.max(store.applied));
            }
            if store.awaits_copy || store.is_copying || !store.has_copy {
                copied = Sequence::NONE;
            }
            let mut is_overdue = false;
            for obstacle in &track(store).obstacles {
                let before = obstacle.after.max(store.applied);
                clear_through = clear_through.min(before);
                is_overdue |= obstacle.since.elapsed() > DOUBT_TIMEOUT;
                if !is_overdue || (may_wait && obstacle.hindrance == Hindrance::Break) {
                    stored = stored.min(before);
                    break;
                }
            }
            if store.awaits_copy || !store.has_copy {
                let before = if store.has_copy {
                    store.applied
                } else {
                    Sequence::NONE
                };
                clear_through = clear_through.min(before);
                if may_wait {
                    stored = stored.min(before);
                }
            }
        }
        let oldest = |entry: &dyn Fn(&StoreState) -> Sequence| {
            stores
                .iter()
                .map(|it| track(it).as_of(entry(it)))
                .min()
                .flatten()
        };
        let is_whole = stores.iter().all(|it| it.has_copy && it.is_whole);
        let mut as_of = self.whole_as_of;
        if is_whole {
            as_of = oldest(&|it| limits.of(it.kind).min(clear_through).max(it.applied));
            self.whole_as_of = oldest(&|it| it.applied);
        }
        let drops_changes = stores.iter().any(|it| it.drops_changes);
        Prospect {
            as_of,
            kept: if drops_changes {
                Sequence::NONE
            } else {
                received.min(clear_through)
            },
            stored,
            copied,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn whole(kind: StoreKind, applied: u64) -> StoreState {
        StoreState {
            kind,
            applied: Sequence(applied),
            has_copy: true,
            awaits_copy: false,
            is_copying: false,
            is_whole: true,
            drops_changes: false,
        }
    }

    /// Each store has a heartbeat at every tenth entry, whose time is that number.
    fn beating() -> Forecast {
        let mut forecast = Forecast::default();
        for entry in (10..=100).step_by(10) {
            for store in StoreKind::ALL {
                forecast.note_heartbeat(store, Sequence(entry), Timestamp(entry as i64));
            }
        }
        forecast
    }

    fn review(forecast: &mut Forecast, stores: [StoreState; 2]) -> (Option<i64>, u64, u64) {
        let found = forecast.review(&stores, Positions::both(Sequence(95)));
        (found.as_of.map(|it| it.0), found.kept.0, found.stored.0)
    }

    #[test]
    fn nothing_counts_past_a_gap_until_the_resync_has_passed_it() {
        let mut forecast = beating();
        let at = |files| [whole(StoreKind::Files, files), whole(StoreKind::Tables, 80)];
        assert_eq!(review(&mut forecast, at(20)), (Some(90), 95, 95));
        forecast.note_obstacle(
            StoreKind::Files,
            Hindrance::Break,
            Sequence(44),
            Sequence(45),
        );
        assert_eq!(review(&mut forecast, at(20)), (Some(40), 44, 44));
        assert_eq!(review(&mut forecast, at(60)), (Some(90), 95, 95));
    }

    #[test]
    fn an_object_counts_from_when_it_stopped_and_holds_no_acknowledgement_back() {
        let mut forecast = beating();
        let files = whole(StoreKind::Files, 90);
        review(&mut forecast, [files, whole(StoreKind::Tables, 35)]);
        let held = StoreState {
            is_whole: false,
            drops_changes: true,
            ..whole(StoreKind::Tables, 90)
        };
        assert_eq!(review(&mut forecast, [files, held]), (Some(30), 0, 95));
    }

    #[test]
    fn a_backup_with_no_copy_has_no_figure_and_acknowledges_nothing() {
        let empty = StoreState {
            has_copy: false,
            ..whole(StoreKind::Files, 0)
        };
        assert_eq!(
            review(&mut beating(), [empty, whole(StoreKind::Tables, 90)]),
            (None, 0, 0)
        );
    }
}
