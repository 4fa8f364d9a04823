//! What a command can have any node's daemon do. A [`Job`] is answered with a stream of [`Reply`], and the
//! command puts the answers of several nodes together.

mod items;
mod peer;

use serde::{Deserialize, Serialize};
use twinlog_auditor::Request;
use twinlog_cluster::Report;
use twinlog_problems::Failure;
use twinlog_replicator::{JournalingCommand, LoanOrder, Pattern, PresentOrder};

pub use self::items::{
    Audited, Description, Happened, JournalingOutcome, Known, Marked, Names, ObjectCommand,
    ObjectOutcome, Owners,
};
pub use self::peer::Peers;
pub(crate) use self::peer::{receive, send};
use crate::rehearsal::Rehearsal;

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// Absent, it is for all groups.
    pub group: Option<String>,
    pub work: Work,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Work {
    List(Option<Pattern>),
    Journaling(JournalingCommand),
    Refresh,
    Objects {
        pattern: Pattern,
        how: ObjectCommand,
        dry_run: bool,
    },
    Audit(Request),
    History,
    Alerts,
    TestAlerts,
    Cluster(twinlog_cluster::Request),
    /// One node's report, for the other's.
    Report(Report),
    /// To the primary, for each group's timeline history.
    Histories,
    Describe(Owners),
    /// To the primary, with the mark's name.
    Mark(String),
    /// Has this node receive every change so far, if it can.
    ReceiveAll,
    CopyPresent(PresentOrder),
    /// For one group. It is answered with pieces.
    Lend(LoanOrder),
    Rehearsed(Rehearsal),
    /// As SIGTERM does.
    Stop,
}

impl Work {
    /// Whether only the node's own commands may ask for it.
    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::CopyPresent(_) | Self::Rehearsed(_) | Self::Stop)
    }
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress(Progress),
    Part(Vec<serde_json::Value>),
    Done(Result<(), Failure>),
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    pub task: String,
    pub done: u64,
    pub total: u64,
    pub copied_bytes: u64,
}
