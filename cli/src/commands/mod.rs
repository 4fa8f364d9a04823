//! A module for each verb.

pub(crate) mod demo;
pub(crate) mod init;
pub(crate) mod journal;
pub(crate) mod keygen;
pub(crate) mod pause;
pub(crate) mod run;
mod status;
pub(crate) mod wait;

use crate::args::{Args, Command};
use crate::failure::{Exit, Failure};

pub(crate) async fn dispatch(Args { command, global }: Args) -> Result<Exit, Failure> {
    match command {
        Command::Demo(args) => demo::run(&args, global.output()).await,
        Command::Init(args) => init::run(&args, &global),
        Command::Keygen(args) => keygen::run(args, &global),
        Command::Run(args) => run::run(&args, &global).await,
        Command::Status => status::run(&global).await,
        Command::Wait(args) => wait::run(&args, &global).await,
        Command::Pause(args) => pause::run(&args, &global, true).await,
        Command::Resume(args) => pause::run(&args, &global, false).await,
        Command::Journal(command) => journal::run(&command, &global),
    }
}
