//! What a command can have any node's daemon do. A [`Job`] is answered with a stream of [`Reply`], and the
//! command puts the answers of several nodes together.

mod items;
mod peer;

use serde::{Deserialize, Serialize};
use twinlog_auditor::Request;
use twinlog_cluster::Report;
use twinlog_problems::Failure;
use twinlog_replicator::{JournalingCommand, Pattern};

pub use self::items::{
    Audited, Description, Happened, JournalingOutcome, Known, Names, ObjectCommand, ObjectOutcome,
    Owners,
};
pub use self::peer::Peers;
pub(crate) use self::peer::{receive, send};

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
    /// As SIGTERM does. Only the node's own commands may ask for it.
    Stop,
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
