//! `twinlog is-primary`

use serde_json::json;
use twinlog_daemon::{Client, writes_flag};
use twinlog_problems::{Exit, Failure};

use crate::global::Global;
use crate::output::Output;

/// It prints only on a terminal or as JSON, since cron would mail every line.
pub(super) async fn run(global: &Global) -> Result<Exit, Failure> {
    // Most users can read neither the configuration nor the daemon's socket.
    let local = match global.local_node() {
        Err(failure) if matches!(global.config.try_exists(), Ok(false)) => return Err(failure),
        local => local.ok(),
    };
    let status = match &local {
        Some(local) => Client(local).status().await.ok(),
        None => None,
    };
    let node = local
        .as_ref()
        .map(|local| &*local.name)
        .or(global.node.as_deref());
    let is_primary = match status {
        Some(status) => status.takes_writes,
        None => writes_flag::is_raised(&global.config, node),
    };
    let (exit, text) = if is_primary {
        (Exit::Fine, "this node takes writes")
    } else {
        (Exit::Degraded, "this node takes no writes")
    };
    match global.output() {
        Output::Text if !std::io::IsTerminal::is_terminal(&std::io::stdout()) => Ok(exit),
        output => output.conclude(exit, &json!({ "is_primary": is_primary }), text),
    }
}
