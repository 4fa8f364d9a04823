//! `twinlog status`

mod screen;
pub(super) mod text;
mod trend;
mod watch;

use std::time::Duration;

use twinlog_config::{LocalNode, parse_duration};
use twinlog_daemon::Client;
use twinlog_problems::{Exit, Failure};

use crate::global::Global;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Keep showing it, with rates and the lag so far, until Ctrl-C
    #[arg(long, short)]
    watch: bool,
    /// How often to look
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = interval, requires = "watch")]
    every: Duration,
}

fn interval(text: &str) -> Result<Duration, String> {
    match parse_duration(text)? {
        interval if interval >= SHORTEST_INTERVAL => Ok(interval),
        _ => Err(format!("give at least {SHORTEST_INTERVAL:?}")),
    }
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let output = global.output();
    if args.watch {
        return watch::run(&Client(&local), args.every, output).await;
    }
    let status = Client(&local).status().await;
    let status = status.map_err(|failure| naming_stranded(failure, &local))?;
    output.conclude(status.exit(), &status, text::page(&status))
}

/// A daemon that has stopped may have left processes with files that fail.
fn naming_stranded(mut failure: Failure, local: &LocalNode) -> Failure {
    for (name, group) in local.groups() {
        let state_directory = local.group_directory(name);
        let stranded = |path| twinlog_files::stranded_processes(path, &state_directory);
        if let Some(advice) = group.path.as_deref().and_then(stranded) {
            failure.message += &format!(". Besides, {advice}");
        }
    }
    failure
}
