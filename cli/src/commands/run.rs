//! `twinlog run`

use serde_json::json;

use crate::args::Global;
use crate::daemon;
use crate::duty::Accepted;
use crate::failure::{Exit, Failure};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Start a node whose directory was emptied, replaced or rolled back. The backups are made to
    /// match the primary
    #[arg(long)]
    accept_directory: bool,
    /// Start a primary whose database was made anew or restored. The backups are made to match it
    #[arg(long)]
    accept_database: bool,
    /// Start a primary as `twinlog demote` leaves it, for a cluster manager to promote
    #[arg(long)]
    demoted: bool,
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let accepted = Accepted {
        directory: args.accept_directory,
        database: args.accept_database,
    };
    let name = local.name.clone();
    daemon::run(local, accepted, args.demoted).await?;
    let result = json!({ "node": name, "stopped": true });
    // The terminal may be long gone, and the stop was clean all the same.
    let _ = global
        .output()
        .print(&result, &format!("{name} has stopped"));
    Ok(Exit::Fine)
}
