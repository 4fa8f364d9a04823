//! The part of a node's role that the `role-changed` alert reports.

use serde::{Deserialize, Serialize};
use twinlog_cluster::{Phase, Role};
use twinlog_journal::Epoch;
use twinlog_problems::{Code, Condition};

/// It is stored: add variants at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Part {
    Primary,
    Backup,
    Neither,
}

/// It is stored: add no fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct AnnouncedRole {
    epoch: Epoch,
    part: Part,
}

impl AnnouncedRole {
    /// `None` while the node is between two roles.
    pub(super) fn of(role: &Role) -> Option<Self> {
        let part = match role.phase {
            Phase::Primary(_) => Part::Primary,
            Phase::Backup | Phase::Resyncing { .. } => Part::Backup,
            Phase::Deposed | Phase::Stateless => Part::Neither,
            Phase::Promoting { .. } | Phase::Demoting | Phase::Rejoining { .. } => return None,
        };
        Some(Self {
            epoch: role.epoch.clone(),
            part,
        })
    }

    pub(super) fn change_from(&self, before: &Self, node: &str) -> Condition {
        Condition {
            code: Code::RoleChanged,
            group: None,
            peer: None,
            object: None,
            message: format!(
                "{node} is now {}, in epoch {}; it was {}",
                self.describe(),
                self.epoch.number.0,
                before.describe()
            ),
            is_routine: false,
        }
    }

    fn describe(&self) -> String {
        match self.part {
            Part::Primary => "the primary".into(),
            Part::Backup => format!("a backup of {}", self.epoch.primary),
            Part::Neither => "neither the primary nor a backup".into(),
        }
    }
}
