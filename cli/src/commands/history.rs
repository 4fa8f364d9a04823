//! `twinlog history`

use serde::Serialize;
use twinlog_replicator::EventKind;

use super::nodes::{Nodes, Scope, report};
use crate::args::Global;
use crate::failure::{Exit, Failure};
use crate::jobs::Work;
use crate::jobs::list::Happened;
use crate::output::{instant, local_time, table};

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
            time: instant(event.time).to_string(),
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
                local_time(instant(event.time)),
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
