//! `twinlog run`

use std::sync::Arc;

use serde_json::json;
use twinlog_daemon::{StartOptions, Stores};
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::StoreKind;

use crate::global::Global;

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

pub(super) async fn run(
    args: &Args,
    global: &Global,
    stores: Arc<dyn Stores>,
) -> Result<Exit, Failure> {
    let setup = global.setup(stores)?;
    let name = setup.local.name.clone();
    let accepted = [
        args.accept_directory.then_some(StoreKind::Files),
        args.accept_database.then_some(StoreKind::Tables),
    ];
    let options = StartOptions {
        accepted: accepted.into_iter().flatten().collect(),
        is_demoted: args.demoted,
        shows_writes: true,
    };
    twinlog_daemon::run(setup, options).await?;
    let result = json!({ "node": name, "stopped": true });
    // The terminal may be long gone, and the stop was clean all the same.
    let text = format!("{name} has stopped");
    let _ = global.output().print(&result, &text);
    Ok(Exit::Fine)
}
