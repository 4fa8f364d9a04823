//! `twinlog journal …`. `show` and `verify` read the files themselves, so they need no daemon.

pub(crate) mod show;
mod verify;

use std::path::PathBuf;

use twinlog_config::LocalNode;
use twinlog_problems::{Context, Exit, Failure};
use twinlog_replicator::{Action, journal_directory};

use super::journaling;
use crate::global::Global;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Start journaling objects, and copy them to the backups
    Start(journaling::Args),
    /// End their journaling. The backups keep their copies
    End(journaling::Args),
    /// Journal them to another group
    Move(journaling::Args),
    /// Print the entries that the journal still holds
    Show(Box<show::Args>),
    /// Check every frame, and name the file and offset of any damage
    Verify(verify::Args),
}

pub(super) async fn run(command: &Command, global: &Global) -> Result<Exit, Failure> {
    match command {
        Command::Start(args) => journaling::run(Action::Start, args, global).await,
        Command::End(args) => journaling::run(Action::End, args, global).await,
        Command::Move(args) => journaling::run(Action::Move, args, global).await,
        Command::Show(args) => show::run(args, &global.local_node()?, global.output()),
        Command::Verify(args) => verify::run(args, &global.local_node()?, global.output()),
    }
}

/// A journal that is not there must not pass for an empty, sound one.
fn existing_journal(local: &LocalNode, group: &str) -> Result<PathBuf, Failure> {
    let directory = journal_directory(&local.group_directory(group));
    if !directory.try_exists().context("read", &directory)? {
        return Err(Failure::failed(format!(
            "there is no journal in {}; check --node, or start the daemon with `twinlog run`",
            directory.display()
        )));
    }
    Ok(directory)
}
