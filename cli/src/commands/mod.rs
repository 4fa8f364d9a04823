//! The verbs, and what several of them share.

pub(crate) mod alerts;
pub(crate) mod audit;
mod check;
pub(crate) mod demo;
mod history;
pub(crate) mod init;
pub(crate) mod journal;
pub(crate) mod keygen;
pub(crate) mod manuals;
mod moment;
pub(crate) mod nodes;
pub(crate) mod objects;
pub(crate) mod order;
pub(crate) mod pause;
pub(crate) mod release;
pub(crate) mod run;
pub(crate) mod saved;
pub(crate) mod status;
pub(crate) mod steer;
pub(crate) mod switch;
pub(crate) mod uninstall;
pub(crate) mod wait;

use crate::args::{Args, Command};
use crate::failure::{Exit, Failure};

pub(crate) async fn dispatch(Args { command, global }: Args) -> Result<Exit, Failure> {
    match command {
        Command::Demo(args) => demo::run(&args, global.output()).await,
        Command::Init(args) => init::run(args, &global),
        Command::Keygen(args) => keygen::run(args, &global),
        Command::Run(args) => run::run(&args, &global).await,
        Command::Check => check::run(&global).await,
        Command::Status(args) => status::run(&args, &global).await,
        Command::Wait(args) => wait::run(&args, &global).await,
        Command::Pause(args) => pause::run(&args, &global, true).await,
        Command::Resume(args) => pause::run(&args, &global, false).await,
        Command::Journal(command) => journal::run(&command, &global).await,
        Command::Objects(args) => objects::run(&args, &global).await,
        Command::Deploy(options) => order::deploy(&options, &global).await,
        Command::Refresh(scope) => steer::refresh(&scope, &global).await,
        Command::Spill(args) => steer::spill(&args, &global).await,
        Command::Activate(args) => steer::activate(&args, &global).await,
        Command::Resync(args) => steer::resync(&args, &global).await,
        Command::Audit(args) => audit::run(&args, &global).await,
        Command::Saved(args) => saved::run(&args, &global),
        Command::Switchover(args) => switch::switchover(&args, &global).await,
        Command::Failover(args) => switch::failover(&args, &global).await,
        Command::Rejoin(options) => switch::rejoin(&options, &global).await,
        Command::Demote(options) => switch::demote(&options, &global).await,
        Command::Alerts(args) => alerts::run(&args, &global).await,
        Command::Release(args) => release::run(&args, &global).await,
        Command::History(scope) => history::run(&scope, &global).await,
        Command::Uninstall(args) => uninstall::run(&args, &global).await,
        Command::Completions(args) => manuals::completions(&args, global.output()),
        Command::Man(args) => manuals::man(&args, global.output()),
    }
}
