//! `twinlog mark`

use serde_json::json;
use twinlog_daemon::protocol::{Marked, Work};
use twinlog_problems::{Exit, Failure};

use super::moment::Moment;
use super::nodes::{Nodes, Scope};
use crate::global::Global;
use crate::output::warn;

const LONGEST_NAME_BYTES: usize = 200;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// What `--at` is to call it, such as before-deploy. The latest of one name counts
    #[arg(value_parser = check_name)]
    name: String,
    /// This group only
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

pub(super) fn check_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    if name.is_empty() || name.len() > LONGEST_NAME_BYTES || name.contains(char::is_control) {
        return Err(format!(
            "write a name of up to {LONGEST_NAME_BYTES} bytes, with no control characters"
        ));
    } else if name.parse::<Moment>().is_ok() {
        return Err(
            "`--at` would take that for a position, a time or an age; begin it with a word".into(),
        );
    }
    Ok(name.to_owned())
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let scope = Scope {
        group: args.group.clone(),
        backup: None,
    };
    let nodes = Nodes::find(&local, &scope).await?;
    let marks: Vec<Marked> = nodes.ask_primary(Work::Mark(args.name.clone())).await?;
    let mut lines = Vec::new();
    for Marked {
        group,
        position,
        late,
        ..
    } in &marks
    {
        lines.push(format!(
            "marked {position} of group {group} as {}",
            args.name
        ));
        let keeps_history = |node: &&str| local.config.groups[group][*node].history.is_some();
        let keepers: Vec<_> = nodes.backups_of(group).filter(keeps_history).collect();
        if keepers.is_empty() {
            warn(&format!(
                "no backup of group {group} has a restore_window, so none can go back to the mark"
            ));
        } else if keepers.iter().all(|node| late.iter().any(|it| it == node)) {
            warn(&format!(
                "no backup of group {group} has caught up, so the mark is not yet sure to be restorable; see `twinlog status`"
            ));
        }
    }
    let first = marks.first();
    let groups: Vec<_> = marks
        .iter()
        .map(|it| json!({ "name": it.group, "position": it.position }))
        .collect();
    let result = json!({ "name": args.name, "position": first.map(|it| &it.position), "time": first.map(|it| it.time.instant()), "groups": groups });
    global
        .output()
        .conclude(Exit::Fine, &result, lines.join("\n"))
}
