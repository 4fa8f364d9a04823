//! Which objects an audit takes, and in what order. It does no I/O, and is told the time.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use twinlog_journal::Timestamp;
use twinlog_replicator::Subject;

const DAY: Duration = Duration::from_secs(86_400);
const TRUSTED_AFTER_CLEAN_AUDITS: u8 = 3;

/// An object's last audit. It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) time: Timestamp,
    version: u64,
    pub(crate) differed: bool,
    /// In a row, and with no change between them.
    clean_audits: u8,
    /// What was found and has not been repaired.
    pub(crate) outstanding: Option<String>,
}

impl Record {
    pub(crate) fn after(
        last: Option<&Self>,
        version: u64,
        found: Option<String>,
        time: Timestamp,
    ) -> Self {
        let before = last
            .filter(|last| last.version == version)
            .map_or(0, |last| last.clean_audits);
        Self {
            differed: found.is_some(),
            clean_audits: if found.is_some() {
                0
            } else {
                before.saturating_add(1)
            },
            outstanding: found,
            time,
            version,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Flagged,
    Differed,
    NeverAudited,
    Changed,
    Unchanged,
    Trusted,
}

impl Class {
    fn of(subject: &Subject, last: Option<&Record>) -> Self {
        match last {
            _ if subject.is_suspect => Self::Flagged,
            None => Self::NeverAudited,
            Some(last) if last.differed => Self::Differed,
            Some(last) if last.version != subject.version => Self::Changed,
            Some(last) if last.clean_audits < TRUSTED_AFTER_CLEAN_AUDITS => Self::Unchanged,
            Some(_) => Self::Trusted,
        }
    }

    fn interval(self) -> Duration {
        match self {
            Self::Flagged | Self::Differed | Self::NeverAudited => Duration::ZERO,
            Self::Changed => DAY,
            Self::Unchanged => DAY * 7,
            Self::Trusted => DAY * 30,
        }
    }
}

/// The most urgent first, and within a class the one that has waited longest. With `now`, those
/// that are not due are left out.
pub(crate) fn order(
    subjects: impl Iterator<Item = (Subject, Option<Record>)>,
    now: Option<Timestamp>,
) -> Vec<Subject> {
    let ranked = subjects.filter_map(|(subject, last)| {
        let class = Class::of(&subject, last.as_ref());
        let time = last.map(|last| last.time);
        // A clock that has been set back must not put audits off.
        let is_due = now
            .zip(time)
            .is_none_or(|(now, time)| now < time || now.since(time) >= class.interval());
        is_due.then_some(((class, time, subject.id), subject))
    });
    let mut ranked: Vec<_> = ranked.collect();
    ranked.sort_unstable_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, subject)| subject).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use twinlog_journal::ObjectId;

    use super::*;

    /// Audits under a clock that moves only when it is told to.
    #[derive(Default)]
    struct World {
        hour: i64,
        subjects: Vec<Subject>,
        records: HashMap<ObjectId, Record>,
    }

    impl World {
        fn add(&mut self, id: u64) {
            self.subjects.push(Subject {
                id: ObjectId(id),
                version: 0,
                bytes: 0,
                is_suspect: false,
            });
        }

        fn get(&mut self, id: u64) -> &mut Subject {
            self.subjects
                .iter_mut()
                .find(|subject| subject.id.0 == id)
                .unwrap()
        }

        /// Returns the objects that it took, in order.
        fn audit_after(&mut self, hours: i64, differing: &[u64]) -> Vec<u64> {
            self.hour += hours;
            let now = Timestamp(self.hour * 3_600_000_000_000);
            let taken = order(
                self.subjects
                    .iter()
                    .map(|subject| (*subject, self.records.get(&subject.id).cloned())),
                Some(now),
            );
            for &Subject { id, version, .. } in &taken {
                let found = differing.contains(&id.0).then(String::new);
                self.records.insert(
                    id,
                    Record::after(self.records.get(&id), version, found, now),
                );
                self.get(id.0).is_suspect = false;
            }
            taken.iter().map(|subject| subject.id.0).collect()
        }
    }

    #[test]
    fn the_six_classes_are_taken_in_order() {
        let mut world = World::default();
        world.add(1);
        for _ in 0..3 {
            assert_eq!(world.audit_after(7 * 24, &[]), [1]);
        }
        for id in [2, 3, 5, 6] {
            world.add(id);
        }
        assert_eq!(world.audit_after(1, &[5]), [2, 3, 5, 6]);
        world.add(4);
        world.get(3).version += 1;
        world.get(6).is_suspect = true;
        assert_eq!(world.audit_after(30 * 24, &[]), [6, 5, 4, 3, 2, 1]);
    }

    #[test]
    fn hourly_audits_take_a_busy_object_daily_and_a_still_one_weekly_and_then_monthly() {
        let mut world = World::default();
        world.add(1);
        world.add(2);
        let mut hours = [Vec::new(), Vec::new()];
        for hour in 0..80 * 24 {
            world.get(1).version += 1;
            for id in world.audit_after(1, &[]) {
                hours[id as usize - 1].push(hour);
            }
        }
        assert_eq!(hours[0], (0..80).map(|day| day * 24).collect::<Vec<_>>());
        assert_eq!(hours[1], [0, 7, 14, 44, 74].map(|day| day * 24));
    }

    #[test]
    fn a_difference_or_a_clock_that_was_set_back_makes_an_object_due_at_once() {
        let mut world = World::default();
        world.add(1);
        assert_eq!(world.audit_after(100, &[1]), [1]);
        assert_eq!(world.audit_after(0, &[]), [1]);
        assert_eq!(world.audit_after(1, &[]), []);
        assert_eq!(world.audit_after(-50, &[]), [1]);
    }
}
