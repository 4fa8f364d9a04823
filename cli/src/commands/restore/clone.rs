//! `twinlog clone`

use std::path::PathBuf;

use twinlog_postgres::{ScratchDatabase, Target};
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{Pattern, StoreKind, printable_path};

use super::build::{Order, Scope, supervise};
use super::instant::Instant;
use super::workshop::Destination;
use crate::global::Global;
use crate::offline::databases;

const EXAMPLE: &str = "\
Run it on a backup. Example:
  twinlog clone --at 10m --postgres 'dbname=undo user=postgres' table:public.orders";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// Only these objects, such as file:uploads or table:public.orders
    #[arg(value_name = "PATTERN")]
    patterns: Vec<Pattern>,
    /// Where the files go; it must be absent or empty
    #[arg(long, value_name = "DIR", required_unless_present = "postgres")]
    path: Option<PathBuf>,
    /// The database for the tables; it must be absent or empty
    #[arg(long, value_name = "CONNECTION")]
    postgres: Option<String>,
    #[command(flatten)]
    instant: Instant,
}

pub(in crate::commands) fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    // Not by the parser of arguments, whose errors would quote a password.
    let target = args
        .postgres
        .as_deref()
        .map(str::parse::<Target>)
        .transpose();
    let target = target.map_err(|reason| Failure::usage(format!("--postgres {reason}")))?;
    let flags = [
        (StoreKind::Files, "--path", args.path.is_some()),
        (StoreKind::Tables, "--postgres", target.is_some()),
    ];
    let kinds: Vec<_> = flags
        .iter()
        .filter(|(.., is_given)| *is_given)
        .map(|(kind, ..)| *kind)
        .collect();
    let scope = Scope::choose(&local, &args.instant, &kinds)?;
    for ((kind, flag, is_given), is_there) in flags
        .into_iter()
        .zip([scope.path().is_some(), scope.database().is_some()])
    {
        if is_given && !is_there {
            return Err(Failure::usage(format!(
                "no {} are replicated here; leave out {flag}",
                kind.objects()
            )));
        } else if !is_given && args.patterns.iter().any(|pattern| pattern.store() == kind) {
            return Err(Failure::usage(format!(
                "a pattern names {}; add {flag} to say where they go",
                kind.objects()
            )));
        }
    }

    let summary = supervise(&local.name, |monitor, _| {
        let destination = args
            .path
            .as_deref()
            .map(|path| Destination::check(path, &local))
            .transpose()?;
        if let Some(target) = &target {
            let replicated: Vec<_> = databases(&local)
                .into_iter()
                .map(|(it, _)| it.target)
                .collect();
            ScratchDatabase::require_free(target, &replicated)?;
        }
        let site = destination.as_ref().map(Destination::site);
        let order = Order {
            site,
            wants_files: site.is_some(),
            server: target.as_ref(),
            patterns: &args.patterns,
        };
        let built = scope.build(&order, monitor)?;
        if built.summary.objects == 0 && !args.patterns.is_empty() {
            return Err(Failure::usage(
                "no object matches at that instant; check the pattern, or try an earlier --at",
            ));
        }
        let files = destination.as_ref().zip(built.tree.as_deref());
        files
            .iter()
            .try_for_each(|(destination, tree)| destination.prepare(tree))?;
        monitor.check()?;
        if let Some((database, target)) = built.database.zip(target.as_ref()) {
            database.publish(target)?;
        }
        if let Some(((destination, tree), workshop)) = files.zip(built.workshop) {
            destination.publish(workshop, tree, "")?;
        }
        Ok(built.summary)
    })?;
    let places = args
        .path
        .iter()
        .map(|path| printable_path(path))
        .chain(target.map(|it| format!("the database {it:?}")));
    let text = format!(
        "cloned {}, into {}",
        summary.words(),
        places.collect::<Vec<_>>().join(" and ")
    );
    global.output().conclude(Exit::Fine, &summary, text)
}
