//! `twinlog spill`, `activate`, `resync` and `refresh`

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::json;
use twinlog_replicator::{ObjectState, Pattern, first_few};

use super::moment::Moment;
use super::nodes::{Answers, Nodes, Scope, report};
use crate::args::Global;
use crate::failure::{Exit, Failure};
use crate::jobs::Work;
use crate::jobs::steer::{Steered, Steering};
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
    /// Go ahead even if that deletes most of a backup
    #[arg(long)]
    force: bool,
}

/// Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct Object<'a> {
    object: &'a str,
    group: &'a str,
    node: &'a str,
    state: ObjectState,
    reason: Option<&'a str>,
}

pub(super) async fn spill(args: &SpillArgs, global: &Global) -> Result<Exit, Failure> {
    steer(
        &args.target,
        Steering::Spill {
            discard: args.discard,
        },
        global,
    )
    .await
}

pub(super) async fn activate(args: &ActivateArgs, global: &Global) -> Result<Exit, Failure> {
    if let Some(Moment::Time(time)) = args.from
        && time > jiff::Timestamp::now()
    {
        return Err(Failure::usage(format!(
            "--from is {time}, which is in the future; give the time of what was restored"
        )));
    }
    steer(
        &args.target,
        Steering::Activate {
            from: args.from.map(Moment::skip),
        },
        global,
    )
    .await
}

pub(super) async fn resync(args: &ResyncArgs, global: &Global) -> Result<Exit, Failure> {
    steer(&args.target, Steering::Resync { force: args.force }, global).await
}

pub(super) async fn refresh(scope: &Scope, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    Nodes::find(&local, scope)
        .await?
        .ask_backups::<()>(&Work::Refresh)
        .await
        .require_any()?;
    global.output().conclude(
        Exit::Fine,
        &json!({ "refreshed": true }),
        "the backups have taken up every change so far",
    )
}

async fn ask<'a>(
    nodes: &Nodes<'a>,
    pattern: &Pattern,
    how: &Steering,
    dry_run: bool,
) -> Result<Answers<'a, Steered>, Failure> {
    let work = Work::Steer {
        pattern: pattern.clone(),
        how: how.clone(),
        dry_run,
    };
    let answers = nodes.ask_backups(&work).await.require_any()?;
    match answers.items.is_empty() {
        true => Err(Failure::usage(format!(
            "no replicated object matches {pattern}; `twinlog objects` lists them"
        ))),
        false => Ok(answers),
    }
}

async fn steer(target: &Target, how: Steering, global: &Global) -> Result<Exit, Failure> {
    let (
        local,
        Target {
            object: pattern,
            dry_run,
            ..
        },
    ) = (global.local_node()?, target);
    let nodes = Nodes::find(&local, &target.scope).await?;
    if matches!(how, Steering::Spill { discard: true }) && !dry_run && !target.yes {
        let chosen = ask(&nodes, pattern, &how, true).await?.items;
        let names = first_few(
            chosen
                .iter()
                .map(|(node, steered)| format!("{} on {node}", steered.object)),
        );
        confirm(&format!(
            "--discard drops the unapplied changes of {names}, which then needs a resync"
        ))?;
    }
    let Answers {
        mut items,
        failures,
    } = ask(&nodes, pattern, &how, *dry_run).await?;
    let of_objects = items
        .iter_mut()
        .filter_map(|(node, steered)| Some(steered.failure.take()?.because(node)));
    let (exit, errors) = report(
        failures
            .into_iter()
            .map(|(_, failure)| failure)
            .chain(of_objects.take(MOST_FAILURES)),
    );
    let objects = Vec::from_iter(items.iter().map(
        |(
            node,
            Steered {
                object,
                group,
                state,
                reason,
                ..
            },
        )| Object {
            object,
            group,
            node,
            state: *state,
            reason: reason.as_deref(),
        },
    ));
    let mut by_state = BTreeMap::<_, Vec<_>>::new();
    objects.iter().for_each(|object| {
        by_state
            .entry((object.node, object.state))
            .or_default()
            .push(object.object.to_owned())
    });
    let mut lines =
        Vec::from_iter(by_state.into_iter().map(|((node, state), names)| {
            format!("{} on {node}: {}", state.name(), first_few(names))
        }));
    let is_underway = objects
        .iter()
        .any(|object| object.state != ObjectState::Active);
    lines.extend(match how {
        _ if *dry_run => Some("Nothing was changed".into()),
        Steering::Spill { .. } => {
            Some("Changes are queued until `twinlog activate` or `twinlog resync`".into())
        }
        _ if exit.is_none() && is_underway => {
            Some("It goes on when apply does; see `twinlog status`".into())
        }
        _ => None,
    });
    let result = json!({ "objects": objects, "dry_run": dry_run, "errors": errors });
    global
        .output()
        .conclude(exit.unwrap_or(Exit::Fine), &result, &lines.join("\n"))
}
