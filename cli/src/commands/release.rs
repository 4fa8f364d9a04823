//! `twinlog release`

use serde_json::json;
use twinlog_config::LocalNode;
use twinlog_daemon::Stores;
use twinlog_daemon::systemd::{self, Record};
use twinlog_problems::{Exit, Failure};

use crate::global::Global;
use crate::offline::DATABASE_SYNTAX;
use crate::output::Output;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Act for this systemd unit's last daemon, unless another is about to start
    #[arg(long, value_name = "NAME")]
    unit: Option<String>,
}

pub(super) async fn run(
    args: &Args,
    global: &Global,
    stores: &dyn Stores,
) -> Result<Exit, Failure> {
    let text = match &args.unit {
        None => Some(release(global.local_node()?, stores).await?),
        Some(unit) => release_unit(unit, stores).await?,
    };
    let result = json!({ "released": text.is_some() });
    let output = global.output();
    match text {
        // The unit asks at every restart.
        None if output == Output::Text => Ok(Exit::Fine),
        text => output.conclude(Exit::Fine, &result, text.unwrap_or_default()),
    }
}

async fn release_unit(unit: &str, stores: &dyn Stores) -> Result<Option<String>, Failure> {
    let record = Record::of(unit)?;
    let local = match record.local_node(DATABASE_SYNTAX)? {
        Some(local) if systemd::stays_down(unit, record.down_for()) => local,
        _ => return Ok(None),
    };
    let text = match release(local, stores).await {
        // Another daemon has the node.
        Err(failure) if failure.exit == Exit::Refused => None,
        other => Some(other?),
    };
    record.remove();
    Ok(text)
}

async fn release(local: LocalNode, stores: &dyn Stores) -> Result<String, Failure> {
    let name = local.name.clone();
    Ok(if twinlog_daemon::release(local, stores).await? {
        format!(
            "{name} has no daemon. The application goes on, and nothing is replicated until one \
         starts"
        )
    } else {
        format!("{name} has no daemon, and takes no writes")
    })
}
