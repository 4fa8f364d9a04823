//! The command line.

use clap::{Parser, Subcommand};

use crate::commands::{
    alerts, audit, demo, fence, init, journal, journaling, keygen, manuals, mark, nodes, objects,
    pause, release, restore, run, saved, spill, status, switch, uninstall, wait,
};
use crate::global::Global;
use crate::output::Output;

const EXIT_CODES: &str = "\
Exit codes: 0 fine, 1 failed, 2 bad usage or configuration, 3 degraded, damage
found or timed out, 4 daemon or peer unreachable, 5 refused for safety.";

/// Keeps an application's files and PostgreSQL tables live on a second Linux node.
#[derive(Parser)]
#[command(name = "twinlog", version, after_help = EXIT_CODES)]
pub struct Args {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run a real pair in a scratch folder, check it and clean up
    Demo(demo::Args),
    /// Write a configuration and a key for a new pair
    Init(init::Args),
    /// Write only the key
    Keygen(keygen::Args),
    /// Test this node's set-up and its peers, and give the fix for each fault
    Check,
    /// Run this node's daemon in the foreground
    Run(run::Args),
    /// Say whether the backups are up to date, and what to do if not
    Status(status::Args),
    /// Exit with 0 if the application can write on this node, and with 3 if not
    IsPrimary,
    /// Return when every change made so far is applied on every backup
    Wait(wait::Args),
    /// Stop applying changes on this backup; receiving goes on
    Pause(pause::Args),
    /// Go on applying changes on this backup
    Resume(pause::Args),
    /// List objects, with their group, state and last audit
    Objects(objects::Args),
    /// Start, end or move journaling, or read this node's journal
    #[command(subcommand)]
    Journal(journal::Command),
    /// Start journaling all that start_journaling matches
    Deploy(journaling::Options),
    /// Take a snapshot, or apply what waits for apply_every, now
    Refresh(nodes::Scope),
    /// Queue an object's changes on the backups, while all else goes on
    Spill(spill::SpillArgs),
    /// Apply a spilled object's queue, and make it active again
    Activate(spill::ActivateArgs),
    /// Copy what differs in an object, while all else goes on
    Resync(spill::ResyncArgs),
    /// Compare the backups with the primary, and repair them if asked
    Audit(audit::Args),
    /// List or discard what repairs, resyncs and rejoins have saved on this node
    Saved(saved::Args),
    /// Name the present, so that a clone can go back to it
    Mark(mark::Args),
    /// Build a writable copy of the files, the tables or both, as of one instant
    Clone(restore::clone::Args),
    /// Write the files and a dump of the database, as of one instant, for a backup program
    Export(restore::export::Args),
    /// Run a program on a clone, and record whether it has passed
    Rehearse(restore::rehearse::Args),
    /// Make a backup the primary, and the primary its backup, with no loss
    Switchover(switch::SwitchoverArgs),
    /// Make this backup the primary, because the primary has failed
    Failover(switch::FailoverArgs),
    /// Save what only this node has, and make it a backup
    Rejoin(switch::Options),
    /// Fence this primary until `twinlog failover` is run on some node
    Demote(switch::Options),
    /// List recent switches, audits and copies
    History(nodes::Scope),
    /// List active and recent alerts, or send one as a test
    Alerts(alerts::Args),
    /// Give the application its plain directory, if the daemon is not coming back
    Release(release::Args),
    /// Make a node that is not the primary read-only, with no daemon; each boot runs it
    Fence(fence::Args),
    /// Remove twinlog from this node's directories and databases; the data stays
    Uninstall(uninstall::Args),
    /// Print a script that completes these commands in a shell
    Completions(manuals::CompletionsArgs),
    /// Write a manual page for each command
    Man(manuals::ManArgs),
}

impl Args {
    pub fn output(&self) -> Output {
        self.global.output()
    }
}
