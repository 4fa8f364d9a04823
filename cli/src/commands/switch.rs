//! `twinlog switchover`, `failover`, `rejoin` and `demote`

use std::sync::Arc;

use twinlog_cluster::{Answer, Outcome, Request};
use twinlog_config::LocalNode;
use twinlog_daemon::protocol::{Progress, Work};
use twinlog_daemon::{Client, StandIn, Stores};
use twinlog_journal::EpochNumber;
use twinlog_problems::{Exit, Failure};

use crate::global::Global;
use crate::output::{Output, confirm};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Check, and list the steps, but take none
    #[arg(long)]
    pub(super) dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    pub(super) yes: bool,
}

#[derive(clap::Args)]
pub(crate) struct SwitchoverArgs {
    /// The node that is to be the primary [default: the only backup]
    #[arg(long, value_name = "NODE")]
    to: Option<String>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct FailoverArgs {
    /// Go ahead with no fence hook: you have made sure that no other node takes writes
    #[arg(long)]
    force: bool,
    /// Take over even with objects that are not whole, and list them
    #[arg(long)]
    accept_incomplete: bool,
    #[command(flatten)]
    options: Options,
}

pub(super) async fn switchover(args: &SwitchoverArgs, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let nodes: Vec<_> = local.config.nodes.keys().cloned().collect();
    if let Some(to) = &args.to
        && !nodes.contains(to)
    {
        return Err(Failure::usage(format!(
            "there is no node named {to:?}; give --to with one of: {}",
            nodes.join(", ")
        )));
    }
    let status = Client(&local).status().await?;
    let request = |dry_run| Request::Switchover {
        to: args.to.clone(),
        epoch: EpochNumber(status.epoch),
        dry_run,
    };
    run_on(&status.primary, request, &args.options, &local, global).await
}

pub(super) async fn failover(args: &FailoverArgs, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let request = |dry_run| Request::Failover {
        force: args.force,
        accept_incomplete: args.accept_incomplete,
        dry_run,
    };
    run_on(&local.name, request, &args.options, &local, global).await
}

pub(super) async fn demote(options: &Options, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let request = |dry_run| Request::Demote { dry_run };
    run_on(&local.name, request, options, &local, global).await
}

pub(super) async fn rejoin(
    options: &Options,
    global: &Global,
    stores: Arc<dyn Stores>,
) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let output = global.output();
    let request = |dry_run| Request::Rejoin { dry_run };
    if Client(&local).is_running().await {
        return run_on(&local.name, request, options, &local, global).await;
    }
    let stand_in = StandIn::open(global.setup(stores)?).await?;
    let rejoin = async |dry_run| {
        let answer = stand_in.answer(request(dry_run), &mut |step| _ = output.narrate(step));
        let mut outcome = outcome(answer?)?;
        if !dry_run {
            outcome.summary += ". Start its daemon now";
        }
        Ok(outcome)
    };
    let exit = options.run(output, rejoin).await;
    stand_in.stop().and(exit)
}

/// Has the daemon of `node` carry out a switch. `request` is told whether it is a dry run.
async fn run_on(
    node: &str,
    request: impl Fn(bool) -> Request,
    options: &Options,
    local: &LocalNode,
    global: &Global,
) -> Result<Exit, Failure> {
    let output = global.output();
    let ask = async |dry_run| send(local, node, request(dry_run), output).await;
    options.run(output, ask).await
}

pub(super) async fn send(
    local: &LocalNode,
    node: &str,
    request: Request,
    output: Output,
) -> Result<Outcome, Failure> {
    let narrate = |step: Progress| _ = output.narrate(&step.task);
    let work = Work::Cluster(request);
    outcome(Client(local).request(node, work, narrate).await?)
}

fn outcome(answer: Answer) -> Result<Outcome, Failure> {
    match answer {
        Answer::Outcome(outcome) => Ok(outcome),
        _ => Err(Failure::failed(
            "the daemon has not said what it has done; restart it",
        )),
    }
}

impl Options {
    /// `ask` is told whether it is a dry run. Nothing is confirmed where the goal holds already.
    async fn run(
        &self,
        output: Output,
        ask: impl AsyncFn(bool) -> Result<Outcome, Failure>,
    ) -> Result<Exit, Failure> {
        if self.dry_run || !self.yes {
            let plan = ask(true).await?;
            if self.dry_run {
                let mut text = plan.summary.clone();
                if plan.changed {
                    text += ". Nothing was done; the steps would be:";
                }
                for (step, number) in plan.steps.iter().zip(1..) {
                    text += &format!("\n{number}. {step}");
                }
                return output.conclude(Exit::Fine, &plan, &text);
            } else if plan.changed {
                confirm(&plan.summary)?;
            }
        }
        let outcome = ask(false).await?;
        let mut text = outcome.summary.clone();
        for one in &outcome.incomplete {
            text += &format!(
                "\n  not whole: {} in group {}: {}",
                one.object, one.group, one.reason
            );
        }
        output.conclude(Exit::Fine, &outcome, &text)
    }
}
