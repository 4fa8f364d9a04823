//! `twinlog pause` and `twinlog resume`

use serde_json::json;
use twinlog_daemon::Client;
use twinlog_problems::{Exit, Failure};

use crate::global::Global;
use crate::output::warn;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Act on this group only
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

pub(super) async fn run(args: &Args, global: &Global, paused: bool) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let group = args.group.as_deref();
    let groups = local.choose_groups(group)?;
    let warnings = Client(&local).set_paused(group, paused).await?;
    warnings.iter().for_each(|warning| warn(warning));
    let node = &local.name;
    let names = groups.join(", ");
    let text = if paused {
        format!("apply of {names} is paused on {node}, until `twinlog resume`")
    } else {
        format!("apply of {names} is running on {node}")
    };
    let result = json!({ "node": node, "groups": groups, "paused": paused, "warnings": warnings });
    global.output().conclude(Exit::Fine, &result, &text)
}
