//! What an operator or another node can ask of a node, and the answers. All of it crosses the wire.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use twinlog_journal::{Epoch, EpochNumber, Sequence};
use twinlog_problems::{StoreCondition, first_few};

use crate::Report;

/// An entry of each group.
pub type Ends = BTreeMap<String, Sequence>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// To the primary of `epoch`.
    Switchover {
        to: Option<String>,
        epoch: EpochNumber,
        dry_run: bool,
    },
    Demote {
        dry_run: bool,
    },
    Failover {
        force: bool,
        accept_incomplete: bool,
        dry_run: bool,
    },
    Rejoin {
        dry_run: bool,
    },
    /// To the primary, from a backup that would fail over.
    Consent {
        candidate: String,
        dry_run: bool,
    },
    /// The rest go to the candidate of a switchover, in this order. It is to check that it can take over
    /// from the primary of `epoch`.
    Prepare {
        epoch: Epoch,
        dry_run: bool,
    },
    /// It is to apply every entry up to `ends`.
    CatchUp {
        ends: Ends,
        is_fenced: bool,
    },
    /// It is to apply the primary's very last entries, and then to record that it is offered `next`.
    Offer {
        ends: Ends,
        next: Epoch,
    },
    /// It is to become what the sender's report makes it, and to start the application.
    Finish(Report),
}

/// What comes of a request, or of an effect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Outcome(Outcome),
    Consent(Consent),
    /// Of the nodes that have answered.
    Reports(Vec<Report>),
    /// That of the store which is worst off.
    Stores(StoreCondition),
    Ends(Ends),
    LeftBehind(Vec<String>),
    Incomplete(Vec<Incomplete>),
    Fork(Fork),
}

/// What a command has done, or would do. Its JSON fields are a promise to users' programs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// False if the goal held already.
    pub changed: bool,
    pub dry_run: bool,
    pub old_primary: String,
    pub primary: String,
    pub epoch: u32,
    /// The verdict, or with a dry run what is at stake.
    pub summary: String,
    pub steps: Vec<String>,
    /// What was incomplete at a failover.
    pub incomplete: Vec<Incomplete>,
    /// How far back the changes reach that a failover loses, if that is known.
    pub loss_seconds: Option<f64>,
    /// Where a rejoin has put this node's own changes.
    pub saved_in: Option<String>,
}

/// Something of which a backup has less than its journal says. Its JSON fields are a promise too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incomplete {
    pub group: String,
    pub object: String,
    pub reason: String,
    /// The group is a state that the primary passed through all the same, so a failover needs no
    /// `--accept-incomplete`.
    #[serde(skip)]
    pub is_consistent: bool,
}

impl Incomplete {
    pub fn of_group(group: &str, reason: String) -> Self {
        Self {
            group: group.into(),
            object: "*".into(),
            reason,
            is_consistent: false,
        }
    }

    pub(crate) fn list(all: &[Self]) -> String {
        first_few(
            all.iter()
                .map(|it| format!("{} in group {} ({})", it.object, it.group, it.reason)),
        )
    }
}

/// The primary's consent to a failover.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Consent {
    /// Each group's last entry.
    pub ends: Ends,
    /// It is demoted and sound, so a switchover can do better.
    pub can_hand_over: bool,
    /// Otherwise the application may go on writing there, whatever its daemon does.
    pub can_fence: bool,
}

/// Where a node's history has parted from the primary's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    /// The last entries that both have.
    pub shared: Ends,
    pub own_entries: u64,
    /// A new folder for what only this node has.
    pub folder: String,
}
