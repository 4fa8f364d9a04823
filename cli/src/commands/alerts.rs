//! `twinlog alerts`

use std::time::Duration;

use serde_json::json;
use tokio::task::block_in_place;
use tokio::time::timeout;
use twinlog_alerts::{Alert, Outcome, Overview, Trial, try_channels};
use twinlog_config::LocalNode;
use twinlog_daemon::Client;
use twinlog_daemon::protocol::Work;
use twinlog_problems::{Code, Exit, Failure, counted};

use crate::global::Global;
use crate::output::{Output, local_time, table, warn};

/// It is run when nodes are in trouble, so it waits only briefly for each.
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
/// The JSON has all that the nodes keep.
const RECENT_SHOWN: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Send a test alert through each of this node's channels, and say which worked
    Test,
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    match args.command {
        None => list(&local, global.output()).await,
        Some(Command::Test) => test(&local, global.output()).await,
    }
}

async fn list(local: &LocalNode, output: Output) -> Result<Exit, Failure> {
    // So that a daemon which is absent or stuck is reported as by every other command.
    let client = Client(local);
    client.status().await?;
    let mut overviews = Vec::<(&str, Overview)>::new();
    let mut unreachable = Vec::new();
    for node in local.partners() {
        let silence = Failure::new(Exit::Unreachable, "it does not answer").because(node);
        let answer = timeout(PEER_TIMEOUT, client.request(node, Work::Alerts, drop)).await;
        match answer.unwrap_or(Err(silence)) {
            Ok(overview) => overviews.push((node, overview)),
            Err(failure) => {
                warn(&format!("no alerts are listed from {}", failure.message));
                unreachable.push(node);
            }
        }
    }
    // Last, so that it is not stale by the wait for a peer.
    let own = client.request(&local.name, Work::Alerts, drop).await?;
    overviews.insert(0, (&local.name, own));
    let gather = |part: fn(&Overview) -> &Vec<Alert>| {
        let mut alerts: Vec<_> = overviews.iter().flat_map(|(_, all)| part(all)).collect();
        alerts.sort_by_key(|alert| alert.time);
        alerts
    };
    let active = gather(|all| &all.active);
    let recent = gather(|all| &all.recent);
    let outboxes = overviews
        .iter()
        .flat_map(|(node, all)| all.outboxes.iter().map(move |outbox| (node, outbox)));

    let mut text = match active.len() {
        0 => "no alert is active".to_owned(),
        count => counted(count as u64, "alert is active:", "alerts are active:"),
    };
    for alert in &active {
        text += &format!("\n  {}\n    {}", headline(alert), alert.message);
    }
    let mut channels = Vec::new();
    for (node, outbox) in outboxes {
        let channel = outbox.channel.name();
        let unsent = outbox.unsent;
        let failure = &outbox.failure;
        let state = json!({ "node": node, "channel": channel, "unsent": unsent, "error": failure });
        channels.push(state);
        if let Some(fault) = failure {
            text += &format!("\n\n{channel} fails on {node}, with {unsent} unsent: {fault}");
        }
    }
    if !recent.is_empty() {
        let shown = &recent[recent.len().saturating_sub(RECENT_SHOWN)..];
        text += "\n\nRecent:";
        text.extend(shown.iter().map(|alert| format!("\n  {}", headline(alert))));
    }
    let active: Vec<_> = active.into_iter().map(Alert::json).collect();
    let recent: Vec<_> = recent.into_iter().map(Alert::json).collect();
    let all = json!({
        "active": active,
        "recent": recent,
        "channels": channels,
        "unreachable": unreachable,
    });
    output.conclude(Exit::Fine, &all, &text)
}

fn headline(alert: &Alert) -> String {
    let line = format!("{}  {alert}", local_time(alert.time.instant()));
    // An event is never active, so its message would be shown nowhere else.
    let is_event = Code::named(&alert.topic.code).is_some_and(Code::is_event);
    match alert.object.as_ref().or(alert.topic.peer.as_ref()) {
        Some(subject) => format!("{line}: {subject}"),
        None if is_event => format!("{line}: {}", alert.message),
        None => line,
    }
}

/// A daemon that runs does the sending, since it is its user, its environment and its settings that count.
async fn test(local: &LocalNode, output: Output) -> Result<Exit, Failure> {
    let client = Client(local);
    let node = &local.name;
    let (sender, trial): (_, Trial) = if client.is_running().await {
        client.status().await?;
        (
            "daemon",
            client.request(node, Work::TestAlerts, drop).await?,
        )
    } else {
        ("command", block_in_place(|| try_channels(local)))
    };
    let mut channels = Vec::new();
    let mut rows = Vec::new();
    for (channel, outcome) in &trial {
        let (result, fault) = match outcome {
            Outcome::Sent => ("sent", None),
            Outcome::Absent => ("absent", None),
            Outcome::Partly(_) | Outcome::Failed(_) => ("failed", outcome.fault()),
        };
        channels.push(json!({ "channel": channel, "result": result, "error": fault }));
        let reason = fault.map(|fault| format!(": {fault}")).unwrap_or_default();
        rows.push([channel.name().to_owned(), format!("{result}{reason}")]);
    }
    let outcomes = || trial.iter().map(|(_, outcome)| outcome);
    let (exit, verdict) = if outcomes().any(|outcome| outcome.fault().is_some()) {
        (Exit::Failed, "not every channel works")
    } else if outcomes().all(|outcome| matches!(outcome, Outcome::Absent)) {
        (
            Exit::Failed,
            "alerts reach nobody; add `command` under [alerts], or `to` under [alerts.email]",
        )
    } else {
        (Exit::Fine, "the test alert was sent")
    };
    let how = match sender {
        "daemon" => "The daemon sent it, with the configuration that it was started with.",
        _ => "This command sent it, since no daemon is running.",
    };
    let table = table(["CHANNEL", "RESULT"], rows);
    let text = format!("{node}: {verdict}\n\n{table}\n\n{how}");
    let result = json!({ "node": node, "sender": sender, "channels": channels });
    output.conclude(exit, &result, &text)
}
