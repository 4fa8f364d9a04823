//! The verbs, and what several of them share.

mod alerts;
mod args;
mod audit;
mod check;
mod demo;
mod fence;
mod history;
mod init;
mod is_primary;
mod journal;
mod journaling;
mod keygen;
mod manuals;
mod mark;
mod moment;
mod nodes;
mod objects;
mod pause;
mod release;
mod restore;
mod run;
mod saved;
mod spill;
mod status;
mod switch;
mod uninstall;
mod wait;

use std::sync::Arc;

use twinlog_daemon::Stores;
use twinlog_problems::{Exit, Failure};

pub use self::args::Args;
use self::args::Command;
pub(crate) use self::check::Rounds as CheckRounds;
pub(crate) use self::journal::show::save as save_journal;

pub async fn dispatch(args: Args, stores: Arc<dyn Stores>) -> Result<Exit, Failure> {
    let Args { command, global } = args;
    match command {
        Command::Demo(args) => demo::run(&args, global.output()).await,
        Command::Init(args) => init::run(args, &global),
        Command::Keygen(args) => keygen::run(args, &global),
        Command::Run(args) => run::run(&args, &global, stores).await,
        Command::Check => check::run(&global).await,
        Command::Status(args) => status::run(&args, &global).await,
        Command::Wait(args) => wait::run(&args, &global).await,
        Command::Pause(args) => pause::run(&args, &global, true).await,
        Command::Resume(args) => pause::run(&args, &global, false).await,
        Command::Journal(command) => journal::run(&command, &global).await,
        Command::Objects(args) => objects::run(&args, &global).await,
        Command::Deploy(options) => journaling::deploy(&options, &global).await,
        Command::Refresh(scope) => spill::refresh(&scope, &global).await,
        Command::Spill(args) => spill::spill(&args, &global).await,
        Command::Activate(args) => spill::activate(&args, &global).await,
        Command::Resync(args) => spill::resync(&args, &global).await,
        Command::Audit(args) => audit::run(&args, &global).await,
        Command::Saved(args) => saved::run(&args, &global),
        Command::Mark(args) => mark::run(&args, &global).await,
        Command::Clone(args) => restore::clone::run(&args, &global),
        Command::Export(args) => restore::export::run(&args, &global),
        Command::Rehearse(args) => restore::rehearse::run(&args, &global).await,
        Command::Switchover(args) => switch::switchover(&args, &global).await,
        Command::Failover(args) => switch::failover(&args, &global).await,
        Command::Rejoin(options) => switch::rejoin(&options, &global, stores).await,
        Command::Demote(options) => switch::demote(&options, &global).await,
        Command::Alerts(args) => alerts::run(&args, &global).await,
        Command::Release(args) => release::run(&args, &global, &*stores).await,
        Command::Fence(args) => fence::run(&args, &global, &*stores).await,
        Command::IsPrimary => is_primary::run(&global).await,
        Command::History(scope) => history::run(&scope, &global).await,
        Command::Uninstall(args) => uninstall::run(&args, &global).await,
        Command::Completions(args) => manuals::completions(&args, global.output()),
        Command::Man(args) => manuals::man(&args, global.output()),
    }
}
