//! What alerts must remember across restarts. It does no I/O. These types are stored: add enum
//! variants at the end, and no fields.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::alert::Alert;
use super::channel::Channel;
use super::role_change::AnnouncedRole;
use super::tracker::Active;

/// Bounds the state file, which is rewritten at each change.
const MOST_ENTRIES: usize = 500;
const MOST_RECENT: usize = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Entry {
    number: u64,
    alert: Alert,
    /// The channels that have yet to take it.
    unsent: BTreeSet<Channel>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Outbox {
    pub(super) active: Active,
    /// Oldest first. It is both the recent history and every channel's queue.
    entries: Vec<Entry>,
    next_number: u64,
    /// Why each failing channel fails.
    pub(super) failures: BTreeMap<Channel, String>,
    /// As of the last `role-changed`.
    pub(super) role: Option<AnnouncedRole>,
}

impl Outbox {
    /// Returns an unsent alert that had to make room: the oldest of the least severe.
    pub(super) fn add(&mut self, alert: Alert, unsent: BTreeSet<Channel>) -> Option<Alert> {
        let number = self.next_number;
        self.next_number += 1;
        self.entries.push(Entry {
            number,
            alert,
            unsent,
        });
        // An entry that is no longer recent stays only while some channel has yet to take it.
        let mut older = self.entries.len().saturating_sub(MOST_RECENT);
        self.entries.retain(|entry| {
            let is_recent = older == 0;
            older = older.saturating_sub(1);
            is_recent || !entry.unsent.is_empty()
        });
        if self.entries.len() <= MOST_ENTRIES {
            return None;
        }
        let older = &self.entries[..self.entries.len() - MOST_RECENT];
        let index = (0..older.len()).min_by_key(|&index| older[index].alert.severity)?;
        Some(self.entries.remove(index).alert)
    }

    /// Oldest first.
    pub(super) fn recent(&self) -> impl Iterator<Item = &Alert> {
        let first = self.entries.len().saturating_sub(MOST_RECENT);
        self.entries[first..].iter().map(|entry| &entry.alert)
    }

    /// Oldest first, each with its number.
    pub(super) fn unsent(&self, channel: Channel) -> impl Iterator<Item = (u64, &Alert)> {
        self.entries
            .iter()
            .filter(move |entry| entry.unsent.contains(&channel))
            .map(|entry| (entry.number, &entry.alert))
    }

    pub(super) fn mark_sent(&mut self, channel: Channel, through_number: u64) {
        for entry in &mut self.entries {
            if entry.number <= through_number {
                entry.unsent.remove(&channel);
            }
        }
    }

    /// For a channel that is no longer configured.
    pub(super) fn forget(&mut self, channel: Channel) {
        self.mark_sent(channel, u64::MAX);
        self.failures.remove(&channel);
    }
}

#[cfg(test)]
mod tests {
    use twinlog_cluster::Role;
    use twinlog_journal::Timestamp;
    use twinlog_problems::Code;
    use twinlog_state::state_file;

    use super::*;
    use crate::tracker::tests::condition;

    fn alert(code: Code) -> Alert {
        Alert::raised("beta", &condition(code), Timestamp(1))
    }

    #[test]
    fn what_is_sent_is_kept_only_while_it_is_recent() {
        let mut outbox = Outbox::default();
        outbox.add(alert(Code::Gap), [Channel::Email, Channel::Command].into());
        for _ in 0..2 * MOST_ENTRIES {
            assert_eq!(
                outbox.add(alert(Code::Lag), [Channel::Command].into()),
                None
            );
            outbox.mark_sent(Channel::Command, outbox.next_number);
        }
        assert_eq!(outbox.entries.len(), MOST_RECENT + 1);
        assert_eq!(
            outbox.unsent(Channel::Email).collect::<Vec<_>>(),
            [(0, &alert(Code::Gap))]
        );
        assert_eq!(outbox.unsent(Channel::Command).count(), 0);
    }

    #[test]
    fn a_flood_behind_a_dead_channel_is_bounded_and_spares_the_worst() {
        let mut outbox = Outbox::default();
        let mut add = |code| outbox.add(alert(code), [Channel::Email].into());
        add(Code::Diverged);
        let dropped: Vec<_> = (0..2 * MOST_ENTRIES)
            .filter_map(|_| add(Code::Lag))
            .collect();
        assert_eq!(dropped, vec![alert(Code::Lag); MOST_ENTRIES + 1]);
        assert_eq!(outbox.unsent(Channel::Email).count(), MOST_ENTRIES);
        assert_eq!(outbox.entries[0].alert, alert(Code::Diverged));
    }

    #[test]
    fn the_stored_form_is_that_of_version_1() {
        let mut outbox = Outbox::default();
        let gap = alert(Code::Gap);
        outbox.active.insert(gap.topic.clone(), gap.clone());
        outbox.add(gap.cleared(Timestamp(2)), Channel::ALL.into());
        outbox.failures.insert(Channel::Email, "down".into());
        outbox.role = AnnouncedRole::of(&Role::first("beta", "alpha", "boot", &[]));
        let stored =
            b"\x01\x03gap\x01\x04shop\0\0\x03gap\x01\x04shop\0\0\x02\0\x04beta\0\x03gap\x02\
            \x01\0\x03gap\x01\x04shop\0\0\x02\x01\x04beta\0\x03gap\x04\x03\0\x01\x02\
            \x01\x01\x01\x04down\x01\x01\0\x05alpha\x01";
        assert_eq!(state_file::decode(stored), Some(outbox));
    }
}
