//! All that a state machine knows of its node.

use std::collections::BTreeMap;
use std::path::PathBuf;

use twinlog_journal::{Epoch, Timestamp};
use twinlog_problems::Failure;

use crate::{FenceReason, HookKind, Report, Role};

/// The node as it is at one event.
pub struct View {
    pub role: Role,
    /// It has nothing of the pair's.
    pub is_blank: bool,
    /// The disk may hold another role, because a write of it has failed half way.
    pub is_in_doubt: bool,
    /// The daemon was started so that a promotion leaves it fenced.
    pub fence_on_promotion: Option<FenceReason>,
    /// `None` between two roles, and on a node that is neither the primary nor a backup.
    pub running: Option<Running>,
    pub now: Timestamp,
    /// The other nodes that carry any of its groups.
    pub partners: Vec<String>,
    pub groups: Vec<String>,
    /// The nodes that cannot be the primary, each with a group that it does not carry.
    pub unfit_nodes: BTreeMap<String, String>,
    /// Those that are configured.
    pub hooks: Vec<HookKind>,
    /// Where a rejoin saves the node's own changes.
    pub saved_directory: PathBuf,
}

/// The groups that are running. They may still be those of an earlier role.
#[derive(Clone)]
pub struct Running {
    pub epoch: Epoch,
    /// A primary's capture has ended for a switchover.
    pub is_sealed: bool,
    /// A primary's stores are not fenced.
    pub is_serving: bool,
    /// On a backup, how far back the changes reach that a failover would lose.
    pub loss_seconds: Option<f64>,
    /// Each store of a backup has a copy that it could take over with.
    pub is_consistent: bool,
    pub links: Links,
}

/// How many groups have a link to their primary, or to each of their backups.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Links {
    None,
    Some,
    All,
}

impl View {
    pub(crate) fn name(&self) -> &str {
        &self.role.node
    }

    pub(crate) fn links(&self) -> Links {
        self.running
            .as_ref()
            .map_or(Links::None, |running| running.links)
    }

    pub(crate) fn runs_as_backup(&self) -> bool {
        (self.running.as_ref()).is_some_and(|running| running.epoch.primary != self.name())
    }

    pub(crate) fn saved_in(&self, folder: &str) -> String {
        self.saved_directory.join(folder).display().to_string()
    }

    /// What its role would be.
    pub fn role_after(&self, reports: &[Report]) -> Role {
        // A takeover that has been demoted again gives way to a primary that has never stopped.
        let is_serving = self.running.as_ref().is_some_and(|it| it.is_serving)
            || (self.role.is_backup()
                && reports
                    .iter()
                    .any(|it| it.is_serving && it.epoch == self.role.epoch));
        let mut reports = reports.to_vec();
        reports.retain(|report| !(is_serving && report.is_demoted));
        (self.role.clone()).after_reports(&reports, self.is_blank, &self.partners)
    }

    /// Each group that has several nodes needs its primary among them.
    pub(crate) fn require_all_groups(&self, node: &str) -> Result<(), Failure> {
        match self.unfit_nodes.get(node) {
            Some(group) => Err(Failure::refused(format!(
                "{node} does not carry the group {group}, so it cannot be the primary; choose \
                 another node"
            ))),
            None => Ok(()),
        }
    }
}
