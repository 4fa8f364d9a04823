//! A group as it runs on one node, in either role.

use std::sync::Arc;

use twinlog_journal::Intake;

use crate::{Backup, Error, GroupStatus, Primary, Problems};

#[derive(Clone)]
pub enum Group {
    Primary(Arc<Primary>),
    Backup(Arc<Backup>),
}

impl Group {
    pub fn name(&self) -> &str {
        match self {
            Self::Primary(primary) => primary.name(),
            Self::Backup(backup) => backup.name(),
        }
    }

    /// Those of this node alone.
    pub fn problems(&self) -> &Problems {
        match self {
            Self::Primary(primary) => &primary.problems,
            Self::Backup(backup) => backup.problems(),
        }
    }

    /// What this node has captured or received.
    pub fn intake(&self) -> Intake {
        match self {
            Self::Primary(primary) => primary.journal.intake(),
            Self::Backup(backup) => backup.uplink.journal.intake(),
        }
    }

    pub fn status(&self) -> GroupStatus {
        match self {
            Self::Primary(primary) => primary.status(),
            Self::Backup(backup) => backup.status(),
        }
    }

    /// Whether it has a link to its primary, or to each of its backups.
    pub fn is_in_touch(&self) -> bool {
        match self {
            Self::Primary(primary) => primary.is_in_touch(),
            Self::Backup(backup) => backup.uplink.is_connected(),
        }
    }

    /// Whether it is a backup that is known to have heard from a primary. It does not wait for the disk.
    pub fn has_followed(&self) -> bool {
        let Self::Backup(backup) = self else {
            return false;
        };
        let state = backup.uplink.state.try_lock();
        state.is_some_and(|state| state.history.last_epoch().is_some())
    }

    /// Returns once every change made before the call is applied on every backup.
    pub async fn wait(&self) {
        match self {
            Self::Primary(primary) => primary.wait().await,
            Self::Backup(backup) => backup.uplink.wait().await,
        }
    }

    pub async fn stop(&self) -> Result<(), Error> {
        match self {
            Self::Primary(primary) => primary.stop().await,
            Self::Backup(backup) => backup.stop().await,
        }
    }
}
