//! `twinlog journal start`, `end` and `move`, and `twinlog deploy`

use serde_json::json;
use twinlog_daemon::protocol::{JournalingOutcome, Work};
use twinlog_problems::{Exit, Failure, counted, first_few};
use twinlog_replicator::{Action, JournalingCommand, Pattern};

use super::nodes::{Nodes, Scope};
use crate::global::Global;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Such as file:uploads, 'file:**/*.png' or table:public.orders
    object: Pattern,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The group, where it is not evident. For a start or a move, the receiving one
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// Only say what would change
    #[arg(long)]
    dry_run: bool,
    /// Nothing is asked, so this is only for scripts that give it to every command.
    #[arg(long, short, hide = true)]
    yes: bool,
}

pub(super) async fn run(action: Action, args: &Args, global: &Global) -> Result<Exit, Failure> {
    execute(action, Some(args.object.clone()), &args.options, global).await
}

pub(super) async fn deploy(options: &Options, global: &Global) -> Result<Exit, Failure> {
    execute(Action::Deploy, None, options, global).await
}

async fn execute(
    action: Action,
    pattern: Option<Pattern>,
    options: &Options,
    global: &Global,
) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let dry_run = options.dry_run;
    let scope = Scope {
        group: options.group.clone(),
        backup: None,
    };
    let work = Work::Journaling(JournalingCommand {
        action,
        pattern,
        dry_run,
    });
    let objects: Vec<JournalingOutcome> =
        Nodes::find(&local, &scope).await?.ask_primary(work).await?;
    let changed: Vec<_> = objects.iter().filter(|object| object.changed).collect();
    let count = counted(changed.len() as u64, "object", "objects");
    let names = first_few(changed.iter().map(|object| object.object.clone()));
    let (verb, next) = match action {
        Action::End => ("ended", "The backups keep their copies, which now go stale"),
        Action::Move => (
            "moved",
            "`twinlog wait` returns when the backups have followed",
        ),
        _ => (
            "started",
            "`twinlog wait` returns when the backups have their copies",
        ),
    };
    let mut text = match (changed.is_empty(), dry_run) {
        (true, _) if action == Action::Deploy => {
            "all that start_journaling matches is journaled already\nWhat another group has stays there, until `twinlog journal move`".to_owned()
        }
        (true, _) => "nothing had to change".to_owned(),
        (false, true) => format!("journaling would be {verb} for {count}: {names}"),
        (false, false) => format!("journaling is {verb} for {count}: {names}\n{next}"),
    };
    let idle = first_few(
        objects
            .iter()
            .filter_map(|each| Some(format!("{} ({})", each.object, each.reason.as_ref()?))),
    );
    if action != Action::End && !idle.is_empty() {
        text += &format!("\nNot replicated: {idle}");
    }
    let result = json!({ "changed": changed.len(), "dry_run": dry_run, "objects": objects });
    global.output().conclude(Exit::Fine, &result, &text)
}
