//! `twinlog release`

use serde_json::json;

use crate::args::Global;
use crate::config::LocalNode;
use crate::daemon;
use crate::failure::{Exit, Failure};
use crate::output::Output;
use crate::service::{self, Record};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Act for this systemd unit's last daemon, unless another is about to start
    #[arg(long, value_name = "NAME")]
    unit: Option<String>,
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let said = match &args.unit {
        None => Some(release(global.local_node()?).await?),
        Some(unit) => release_unit(unit).await?,
    };
    let result = json!({ "released": said.is_some() });
    let output = global.output();
    match said {
        // The unit asks at every restart.
        None if matches!(output, Output::Text) => Ok(Exit::Fine),
        said => output.conclude(Exit::Fine, &result, &said.unwrap_or_default()),
    }
}

async fn release_unit(unit: &str) -> Result<Option<String>, Failure> {
    let record = Record::of(unit)?;
    let Some(local) = record
        .local_node()?
        .filter(|_| service::stays_down(unit, record.down_for()))
    else {
        return Ok(None);
    };
    let said = match release(local).await {
        // Another daemon has the node.
        Err(Failure {
            exit: Exit::Refused,
            ..
        }) => None,
        other => Some(other?),
    };
    record.remove();
    Ok(said)
}

async fn release(local: LocalNode) -> Result<String, Failure> {
    let name = local.name.clone();
    Ok(if daemon::release(local).await? {
        format!(
            "{name} has no daemon. The application goes on, and nothing is replicated until one \
         starts"
        )
    } else {
        format!("{name} has no daemon, and takes no writes")
    })
}
