//! What capture stores beside its catalog.

use serde::{Deserialize, Serialize};
use twinlog_journal::{ObjectId, Timestamp};
use twinlog_replicator::Rules;

use super::groups::renumber;
use crate::catalog::Catalog;

const NANOS_PER_SECOND: i64 = 1_000_000_000;
/// File times come from a coarse clock, so a change can be stamped this much too early.
pub(in crate::capture) const CLOCK_TICK_NANOS: i64 = 20_000_000;

/// It is stored: add no fields.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct CaptureHeader {
    pub(super) last_id: u64,
    /// Every change before this time is reflected in the versions.
    pub(in crate::capture) trusted_until: Timestamp,
    /// What the catalog's group numbers stand for.
    pub(super) groups: Vec<String>,
    /// The groups that have had their first start.
    pub(super) joined: Vec<String>,
}

impl CaptureHeader {
    /// For a catalog that is just what is on the disk now.
    pub(crate) fn new(catalog: &Catalog, rules: &Rules) -> Self {
        let groups = group_names(rules);
        Self {
            last_id: catalog.last_id().0,
            trusted_until: Timestamp::now(),
            joined: groups.clone(),
            groups,
        }
    }

    /// Makes the catalog's group numbers those of `rules`.
    pub(crate) fn renumber_groups(&mut self, catalog: &mut Catalog, rules: &Rules) {
        let groups = group_names(rules);
        if self.groups != groups {
            renumber(catalog, &std::mem::replace(&mut self.groups, groups), rules);
        }
    }

    /// Whether an object may have changed with no new ctime.
    pub(crate) fn doubts(&self, ctime: Timestamp) -> bool {
        let tick = if ctime.0 % NANOS_PER_SECOND == 0 {
            NANOS_PER_SECOND
        } else {
            CLOCK_TICK_NANOS
        };
        ctime.0.saturating_add(tick) >= self.trusted_until.0
    }

    pub(in crate::capture) fn last_id(&self) -> ObjectId {
        ObjectId(self.last_id)
    }

    pub(in crate::capture) fn has_any_of(&self, rules: &Rules) -> bool {
        self.groups
            .iter()
            .any(|group| rules.index_of(group).is_some())
    }
}

fn group_names(rules: &Rules) -> Vec<String> {
    rules.all().map(|(_, it)| it.group.clone()).collect()
}
