//! `twinlog spill`, `activate`, `resync` and `refresh`

use std::collections::BTreeMap;

use serde_json::json;
use twinlog_daemon::protocol::{ObjectCommand, ObjectOutcome, Work};
use twinlog_problems::{Exit, Failure, first_few};
use twinlog_replicator::{ObjectState, Pattern};

use super::moment::Moment;
use super::nodes::{Answers, Nodes, Scope, report};
use crate::global::Global;
use crate::output::confirm;

/// More than this many failures of single objects are only counted.
const MOST_FAILURES: usize = 10;

#[derive(clap::Args)]
struct Target {
    /// Such as file:uploads, 'file:**/*.png' or table:public.orders
    object: Pattern,
    #[command(flatten)]
    scope: Scope,
    /// Only list the objects that it would act on
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Args)]
pub(crate) struct SpillArgs {
    #[command(flatten)]
    target: Target,
    /// Apply the changes that came before this command (the default)
    #[arg(long)]
    drain: bool,
    /// Drop the changes that have been received and not applied. `activate` then resyncs
    #[arg(long, conflicts_with = "drain")]
    discard: bool,
}

#[derive(clap::Args)]
pub(crate) struct ActivateArgs {
    #[command(flatten)]
    target: Target,
    /// For an object that was restored by hand: skip the changes before a position (1:4200) or a time
    #[arg(long, value_name = "POSITION|TIME")]
    from: Option<Moment>,
}

#[derive(clap::Args)]
pub(crate) struct ResyncArgs {
    #[command(flatten)]
    target: Target,
    /// Go ahead even if that deletes most of a backup, or destroys what `saved_limit` has no room to save
    #[arg(long)]
    force: bool,
}

/// The fields are a promise to users' programs.
fn to_json((node, outcome): &(&str, ObjectOutcome)) -> serde_json::Value {
    json!({
        "object": outcome.object,
        "group": outcome.group,
        "node": node,
        "state": outcome.state,
        "reason": outcome.reason,
    })
}

/// A line for each state on each node.
fn by_state(objects: &[(&str, ObjectOutcome)]) -> String {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for (node, outcome) in objects {
        let list = names.entry((node, outcome.state)).or_default();
        list.push(outcome.object.clone());
    }
    let line = |((node, state), names): ((_, ObjectState), _)| {
        format!("{} on {node}: {}", state.name(), first_few(names))
    };
    names.into_iter().map(line).collect::<Vec<_>>().join("\n")
}

pub(super) async fn spill(args: &SpillArgs, global: &Global) -> Result<Exit, Failure> {
    let discard = args.discard;
    execute(&args.target, ObjectCommand::Spill { discard }, global).await
}

pub(super) async fn activate(args: &ActivateArgs, global: &Global) -> Result<Exit, Failure> {
    if let Some(Moment::Time(time)) = args.from
        && time > jiff::Timestamp::now()
    {
        return Err(Failure::usage(format!(
            "--from is {time}, which is in the future; give the time of what was restored"
        )));
    }
    let from = args.from.map(Moment::skip);
    execute(&args.target, ObjectCommand::Activate { from }, global).await
}

pub(super) async fn resync(args: &ResyncArgs, global: &Global) -> Result<Exit, Failure> {
    let force = args.force;
    execute(&args.target, ObjectCommand::Resync { force }, global).await
}

pub(super) async fn refresh(scope: &Scope, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let nodes = Nodes::find(&local, scope).await?;
    let answers = nodes.ask_backups(&Work::Refresh).await.require_any()?;
    let (failed, errors) = report(answers.failures);
    let behind: Vec<_> = answers.items.iter().map(to_json).collect();
    let mut states = answers.items.iter().map(|(_, outcome)| outcome.state);
    let is_held = states.any(|state| state == ObjectState::Held);
    let exit = failed.unwrap_or(if is_held { Exit::Degraded } else { Exit::Fine });
    let text = match &answers.items[..] {
        [] => "the backups have taken up every change so far".into(),
        behind => format!(
            "the backups have taken up every change so far, but for these:\n{}",
            by_state(behind)
        ),
    };
    let result = json!({ "refreshed": exit == Exit::Fine, "objects": behind, "errors": errors });
    global.output().conclude(exit, &result, &text)
}

async fn execute(target: &Target, how: ObjectCommand, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let pattern = &target.object;
    let dry_run = target.dry_run;
    let nodes = Nodes::find(&local, &target.scope).await?;
    let ask = async |dry_run| {
        let work = Work::Objects {
            pattern: pattern.clone(),
            how: how.clone(),
            dry_run,
        };
        let answers: Answers<'_, ObjectOutcome> = nodes.ask_backups(&work).await.require_any()?;
        if answers.items.is_empty() {
            return Err(Failure::usage(format!(
                "no replicated object matches {pattern}; `twinlog objects` lists them"
            )));
        }
        Ok(answers)
    };
    if matches!(how, ObjectCommand::Spill { discard: true }) && !dry_run && !target.yes {
        let chosen = ask(true).await?.items.into_iter();
        let names = first_few(chosen.map(|(node, each)| format!("{} on {node}", each.object)));
        confirm(&format!(
            "--discard drops the unapplied changes of {names}, which then needs a resync"
        ))?;
    }
    let mut answers = ask(dry_run).await?;
    let outcomes = answers.items.iter_mut();
    let of_objects = outcomes.filter_map(|(node, each)| Some(each.failure.take()?.because(node)));
    answers.failures.extend(of_objects.take(MOST_FAILURES));
    let (failed, errors) = report(answers.failures);
    let objects: Vec<_> = answers.items.iter().map(to_json).collect();
    let mut states = answers.items.iter().map(|(_, outcome)| outcome.state);
    let is_underway = states.any(|state| state != ObjectState::Active);
    let next = match how {
        _ if dry_run => "\nNothing was changed",
        ObjectCommand::Spill { .. } => {
            "\nChanges are queued until `twinlog activate` or `twinlog resync`"
        }
        _ if failed.is_none() && is_underway => {
            "\nIt goes on when apply does; see `twinlog status`"
        }
        _ => "",
    };
    let text = by_state(&answers.items) + next;
    let result = json!({ "objects": objects, "dry_run": dry_run, "errors": errors });
    let exit = failed.unwrap_or(Exit::Fine);
    global.output().conclude(exit, &result, &text)
}
