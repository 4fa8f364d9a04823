//! Which groups know an object. These types are stored: add no fields.

use std::ops::{BitAnd, BitOr};

use serde::{Deserialize, Serialize};
use twinlog_replicator::{GroupIndex, Handover, Journaling, Rules};

use super::Object;
use crate::change::{Description, Kind, Link};

/// Some of the groups that share a tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Groups(u32);

impl Groups {
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn all(rules: &Rules) -> Self {
        rules
            .all()
            .fold(Self::NONE, |all, (group, _)| all | group.into())
    }

    pub(crate) fn add(&mut self, others: impl Into<Self>) {
        self.0 |= others.into().0;
    }

    pub(crate) fn has(self, group: GroupIndex) -> bool {
        self & group.into() != Self::NONE
    }

    #[must_use]
    pub(crate) fn without(self, others: impl Into<Self>) -> Self {
        Self(self.0 & !others.into().0)
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = GroupIndex> {
        let count = (u32::BITS - self.0.leading_zeros()) as u8;
        (0..count)
            .map(GroupIndex)
            .filter(move |&group| self.has(group))
    }
}

impl From<GroupIndex> for Groups {
    fn from(group: GroupIndex) -> Self {
        Self(1 << group.0)
    }
}

impl From<Option<GroupIndex>> for Groups {
    fn from(group: Option<GroupIndex>) -> Self {
        group.map_or(Self::NONE, Self::from)
    }
}

impl BitOr for Groups {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Groups {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Membership {
    /// Known on the primary only.
    pub(crate) journaling: Journaling,
    /// Its changes are journaled. A backup knows any other object only as an implied directory.
    pub(crate) is_carried: bool,
    /// On the primary, the groups for which it is an implied directory. Each rescan works that out.
    #[serde(skip)]
    pub(crate) implied_for: Groups,
}

impl Membership {
    pub(crate) fn on_primary(journaling: Journaling, carrier: Option<GroupIndex>) -> Self {
        Self {
            journaling,
            is_carried: carrier.is_some(),
            implied_for: Groups::NONE,
        }
    }

    pub(crate) fn on_backup(is_carried: bool) -> Self {
        Self {
            is_carried,
            ..Self::default()
        }
    }

    pub(crate) fn carrier(self) -> Option<GroupIndex> {
        self.journaling.group().filter(|_| self.is_carried)
    }

    pub(crate) fn known_to(self) -> Groups {
        self.implied_for | self.carrier().into()
    }
}

/// The detail of a start entry: an object that already exists on the primary becomes known, or a
/// known directory changes its part.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Joining {
    pub(crate) kind: Kind,
    pub(crate) links: Vec<Link>,
    pub(crate) is_carried: bool,
    /// Of a directory, unless it only goes from carried to implied.
    pub(crate) description: Option<Description>,
    pub(crate) after: Vec<Handover>,
}

impl Joining {
    /// For a directory that a group is to know only for the sake of what it holds.
    pub(crate) fn implied(object: &Object, description: Option<Description>) -> Self {
        Self {
            kind: object.kind,
            links: object.links.to_vec(),
            is_carried: false,
            description,
            after: Vec::new(),
        }
    }
}
