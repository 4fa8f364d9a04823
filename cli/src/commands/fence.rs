//! `twinlog fence`

use serde_json::json;
use twinlog_daemon::Stores;
use twinlog_daemon::systemd::{self, Record};
use twinlog_problems::{Exit, Failure};

use crate::global::Global;
use crate::offline::DATABASE_SYNTAX;
use crate::output::warn;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Go by the configuration that this systemd unit's daemon last ran with
    #[arg(long, value_name = "NAME")]
    unit: Option<String>,
}

pub(super) async fn run(
    args: &Args,
    global: &Global,
    stores: &dyn Stores,
) -> Result<Exit, Failure> {
    let local = match &args.unit {
        Some(unit) => Record::of(unit)?.last_ready(DATABASE_SYNTAX)?,
        None => Some(global.local_node()?),
    };
    let is_fenced = match local {
        Some(local) => twinlog_daemon::fence(local, stores, systemd::tell_ready, warn).await?,
        None => false,
    };
    systemd::tell_ready();
    let text = if is_fenced {
        "this node was fenced, for its daemon to decide whether it takes writes"
    } else {
        "there is nothing to fence: this node is new, is the primary, or has a daemon"
    };
    global
        .output()
        .conclude(Exit::Fine, &json!({ "fenced": is_fenced }), text)
}
