//! `twinlog wait`

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::timeout;
use twinlog_config::parse_duration;
use twinlog_daemon::Client;
use twinlog_problems::{Exit, Failure};

use crate::commands::status::text;
use crate::global::Global;

/// How long after the timeout the daemon may take to say what is in the way.
const EXPLANATION: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Give up after this long, such as 90s or 10m, and exit with 3
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_duration)]
    timeout: Duration,
    /// Wait for this group only
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let group = args.group.as_deref();
    let began = Instant::now();
    local.choose_groups(group)?;
    let client = Client(&local);
    if let Ok(waited) = timeout(args.timeout, client.wait(group)).await {
        waited?;
        let result = json!({ "caught_up": true, "waited_seconds": began.elapsed().as_secs_f64() });
        let text = "every change so far is applied on every backup";
        return global.output().conclude(Exit::Fine, &result, text);
    }
    let has_intervals = local
        .config
        .all_groups()
        .any(|group| group.apply_every.is_some());
    let reason = match timeout(EXPLANATION, client.status()).await {
        Ok(Ok(status)) if status.exit() == Exit::Fine && has_intervals => {
            " nothing is wrong, but apply_every has a backup wait for its next round".into()
        }
        Ok(Ok(status)) if status.exit() == Exit::Fine => {
            " nothing is wrong, but a backup is still catching up; give a longer --timeout".into()
        }
        Ok(Ok(status)) => text::problem_lines(&status),
        Ok(Err(failure)) => format!(" {}", failure.message),
        Err(_) => format!(" the daemon of {} does not answer; see its log", local.name),
    };
    let limit = humantime::format_duration(args.timeout);
    let message = format!("timed out after {limit}:{reason}");
    Err(Failure::new(Exit::Degraded, message))
}
