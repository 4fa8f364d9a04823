//! What an audit is asked, and what it answers.

use serde::{Deserialize, Serialize};
use twinlog_replicator::{DifferenceKind, Error, Pattern};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Request {
    /// Whether they are due or not. A pattern implies that.
    pub all: bool,
    pub pattern: Option<Pattern>,
    pub repair: bool,
    pub force: bool,
    /// It must not even apply what waits for `apply_every`.
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub object: String,
    pub kind: DifferenceKind,
    pub detail: String,
    pub repaired: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub audited: u64,
    /// Objects that are spilled or on their way back, or that a dry run cannot compare.
    pub skipped: u64,
    pub findings: Vec<Finding>,
    /// Why some objects could not be compared or repaired.
    pub failures: Vec<String>,
    /// Why the delete guard has stopped a repair.
    pub refusal: Option<String>,
}

/// All that a store's audits have done since the node became a backup, or its daemon started.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub audits: u64,
    pub audited: u64,
    pub findings: u64,
    pub repaired: u64,
}

impl Counters {
    pub(crate) fn add(&mut self, report: &Report) {
        let repaired = report.findings.iter().filter(|finding| finding.repaired);
        self.audits += 1;
        self.audited += report.audited;
        self.findings += report.findings.len() as u64;
        self.repaired += repaired.count() as u64;
    }
}

/// Is told how many objects are done, of how many. An error ends the audit.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> Result<(), Error>;
