//! `twinlog journal …`. These read the files themselves, so they need no daemon.

mod moment;
pub(super) mod show;
mod verify;

use std::path::PathBuf;

use twinlog_replicator::journal_directory;

use crate::args::Global;
use crate::config::LocalNode;
use crate::failure::{Context, Exit, Failure};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the entries that the journal still holds
    Show(Box<show::Args>),
    /// Check every frame, and name the file and offset of any damage
    Verify(verify::Args),
}

pub(super) fn run(command: &Command, global: &Global) -> Result<Exit, Failure> {
    let (local, output) = (global.local_node()?, global.output());
    match command {
        Command::Show(args) => show::run(args, &local, output),
        Command::Verify(args) => verify::run(args, &local, output),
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
