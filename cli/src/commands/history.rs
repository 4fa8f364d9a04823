//! `twinlog history`

use serde::Serialize;
use twinlog_daemon::protocol::{Happened, Work};
use twinlog_problems::{Exit, Failure};
use twinlog_state::EventKind;

use super::nodes::{Nodes, Scope, report};
use crate::commands::Global;
use crate::output::{local_time, table};

/// Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct Line<'a> {
    time: String,
    node: &'a str,
    /// Absent for a switch.
    group: Option<&'a str>,
    kind: EventKind,
    summary: &'a str,
    objects: &'a [String],
}

pub(super) async fn run(scope: &Scope, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let mut answers = Nodes::find(&local, scope)
        .await?
        .ask_all::<Happened>(&Work::History)
        .await
        .require_any()?;
    let (exit, _) = report(answers.failures.into_iter().map(|(_, failure)| failure));
    answers
        .items
        .sort_by_key(|(_, happened)| happened.event.time);
    let lines: Vec<_> = answers
        .items
        .iter()
        .map(|(node, Happened { group, event })| Line {
            time: event.time.instant().to_string(),
            kind: event.kind,
            summary: &event.summary,
            objects: &event.objects,
            node,
            group: group.as_deref(),
        })
        .collect();
    let rows = answers
        .items
        .iter()
        .map(|(node, Happened { group, event })| {
            [
                local_time(event.time.instant()),
                node.to_string(),
                group.clone().unwrap_or("-".into()),
                event.summary.clone(),
            ]
        });
    let text = if lines.is_empty() {
        "nothing has been switched, copied or audited yet".into()
    } else {
        table(["TIME", "NODE", "GROUP", "EVENT"], rows)
    };
    global.output().conclude(
        exit.filter(|&exit| exit != Exit::Unreachable)
            .unwrap_or(Exit::Fine),
        &lines,
        &text,
    )
}
