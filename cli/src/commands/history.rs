//! `twinlog history`

use serde::Serialize;
use twinlog_daemon::protocol::{Happened, Work};
use twinlog_problems::{Exit, Failure};
use twinlog_state::EventKind;

use super::nodes::{Nodes, Scope, report};
use crate::global::Global;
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
    let nodes = Nodes::find(&local, scope).await?;
    let mut answers = nodes
        .ask_all::<Happened>(&Work::History)
        .await
        .require_any()?;
    let exit = match report(answers.failures) {
        (None | Some(Exit::Unreachable), _) => Exit::Fine,
        (Some(exit), _) => exit,
    };
    answers.items.sort_by_key(|(_, item)| item.event.time);
    let mut lines = Vec::new();
    let mut rows = Vec::new();
    for (node, Happened { group, event }) in &answers.items {
        let time = event.time.instant();
        let group = group.as_deref();
        lines.push(Line {
            time: time.to_string(),
            node,
            group,
            kind: event.kind,
            summary: &event.summary,
            objects: &event.objects,
        });
        let row = [
            &local_time(time),
            *node,
            group.unwrap_or("-"),
            &event.summary,
        ];
        rows.push(row.map(String::from));
    }
    let text = if lines.is_empty() {
        "nothing has been switched, copied or audited yet".into()
    } else {
        table(["TIME", "NODE", "GROUP", "EVENT"], rows)
    };
    global.output().conclude(exit, &lines, &text)
}
