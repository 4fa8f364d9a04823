//! `twinlog audit`

use std::collections::HashSet;

use serde::Serialize;
use serde::de::IgnoredAny;
use twinlog_auditor::{Finding, Request};
use twinlog_config::LocalNode;
use twinlog_daemon::protocol::{Audited, Work};
use twinlog_problems::{Exit, Failure, counted};
use twinlog_replicator::{DifferenceKind, Pattern};

use super::nodes::{Nodes, Scope, report};
use crate::global::Global;
use crate::output::table;

#[derive(Default, clap::Args)]
pub(crate) struct Args {
    /// Only these, whether they are due or not, such as file:uploads or 'table:public.*'
    pattern: Option<Pattern>,
    /// Every object, and not only those that are due
    #[arg(long)]
    all: bool,
    /// Copy what differs from the primary
    #[arg(long)]
    repair: bool,
    /// Repair even if that deletes most of a backup, or destroys what `saved_limit` has no room to save
    #[arg(long, requires = "repair")]
    force: bool,
    /// Change nothing: repair nothing, and leave out a backup with `apply_every`, which an audit brings up to date
    #[arg(long)]
    dry_run: bool,
    /// Nothing is asked, so this is only for scripts that give it to every command.
    #[arg(long, short, hide = true)]
    yes: bool,
    #[command(flatten)]
    scope: Scope,
}

/// Its JSON fields are a promise to users' programs.
#[derive(Default, Serialize)]
pub(super) struct Outcome {
    audited: u64,
    /// Objects that are spilled, or on their way back.
    skipped: u64,
    pub(super) findings: Vec<Found>,
    errors: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Found {
    #[serde(flatten)]
    pub(super) finding: Finding,
    group: String,
    node: String,
}

impl Args {
    pub(super) fn repair_all() -> Self {
        Self {
            all: true,
            repair: true,
            ..Self::default()
        }
    }
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let (exit, outcome) = audit(args, &global.local_node()?).await?;
    let text = outcome.text(args);
    global.output().conclude(exit, &outcome, &text)
}

pub(super) async fn audit(args: &Args, local: &LocalNode) -> Result<(Exit, Outcome), Failure> {
    let repair = args.repair && !args.dry_run;
    let request = Request {
        all: args.all,
        pattern: args.pattern.clone(),
        force: args.force && repair,
        dry_run: args.dry_run,
        repair,
    };
    let nodes = Nodes::find(local, &args.scope).await?;
    let work = Work::Audit(request);
    let answers = nodes.ask_backups(&work).await.require_any()?;
    let mut outcome = Outcome::default();
    let mut failures = answers.failures;
    let mut unjournaled = HashSet::new();
    for (node, item) in answers.items {
        match item {
            Audited::Counts { audited, skipped } => {
                outcome.audited += audited;
                outcome.skipped += skipped;
            }
            // A fault in journaling lies on the primary, so every backup reports it. One is enough.
            Audited::Finding { finding, .. }
                if finding.kind == DifferenceKind::Journaling
                    && !unjournaled.insert(finding.object.clone()) => {}
            Audited::Finding { group, finding } => outcome.findings.push(Found {
                finding,
                group,
                node: node.to_owned(),
            }),
            Audited::Failure(message) => failures.push(Failure::failed(message).because(node)),
            Audited::Refusal(message) => {
                failures.insert(0, Failure::refused(message).because(node))
            }
        }
    }
    if let Some(pattern) = &args.pattern
        && outcome.audited + outcome.skipped == 0
        && outcome.findings.is_empty()
        && failures.is_empty()
    {
        let work = Work::List(args.pattern.clone());
        if nodes.ask_primary::<IgnoredAny>(work).await?.is_empty() {
            return Err(Failure::usage(format!(
                "no object matches {pattern}; `twinlog objects` lists them"
            )));
        }
    }
    let (failed, errors) = report(failures);
    outcome.errors = errors;
    let verdict = match outcome.unrepaired() {
        0 => Exit::Fine,
        _ => Exit::Degraded,
    };
    Ok((failed.unwrap_or(verdict), outcome))
}

impl Outcome {
    fn unrepaired(&self) -> usize {
        let findings = self.findings.iter();
        findings.filter(|found| !found.finding.repaired).count()
    }

    pub(super) fn text(&self, args: &Args) -> String {
        let audited = counted(self.audited, "object", "objects");
        let found = counted(self.findings.len() as u64, "difference", "differences");
        let mut text = match (self.findings.len(), self.unrepaired()) {
            (0, _) if self.audited == 0 && self.skipped > 0 => "nothing was audited".to_owned(),
            (0, _) if self.audited == 0 && !args.all && args.pattern.is_none() => {
                "no object is due for an audit; --all audits every one".to_owned()
            }
            (0, _) => format!("{audited} audited, and no difference found"),
            (_, 0) => format!("{audited} audited, and {found} found and repaired"),
            (_, left) if args.repair && !args.dry_run => {
                format!("{audited} audited, and {found} found; {left} not repaired")
            }
            _ => {
                format!("{audited} audited, and {found} found; `twinlog audit --repair` mends them")
            }
        };
        if self.skipped > 0 {
            let skipped = counted(self.skipped, "object was", "objects were");
            text += &format!("\n{skipped} left out, not being active");
            if args.dry_run {
                text += ", or being on a backup with apply_every, which an audit would bring up to date";
            }
        }
        let row = |Found { finding, node, .. }: &Found| {
            let result = if finding.repaired {
                "repaired"
            } else {
                "differs"
            };
            [&finding.object, node, result, &finding.detail].map(String::from)
        };
        if !self.findings.is_empty() {
            let header = ["OBJECT", "BACKUP", "RESULT", "DIFFERENCE"];
            text += &format!("\n\n{}", table(header, self.findings.iter().map(row)));
        }
        text
    }
}
