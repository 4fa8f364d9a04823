//! `twinlog export`

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde_json::json;
use twinlog_problems::{Context, Exit, Failure};
use twinlog_replicator::{Monitor, StoreKind, printable_path};

use super::build::{Built, Order, Scope, blame_disk, supervise};
use super::instant::Instant;
use super::workshop::Destination;
use crate::global::Global;

const MANIFEST: &str = "manifest.json";
const EXAMPLE: &str = "\
Run it on a backup. Example:
  twinlog export /var/backups/shop";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// It must be absent or empty, and appears once it is complete
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    #[command(flatten)]
    instant: Instant,
}

fn create(path: &Path) -> Result<File, Failure> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)
        .context("create", path)
}

fn write(path: &Path, text: &str) -> Result<(), Failure> {
    create(path)?
        .write_all(text.as_bytes())
        .context("write", path)
}

/// Puts the export together in `top`.
fn assemble(
    top: &Path,
    built: &mut Built,
    scope: &Scope<'_>,
    monitor: &Monitor,
) -> Result<(), Failure> {
    if let Some(tree) = &built.tree {
        fs::rename(tree, top.join("files")).context("write in", top)?;
    }
    let name = scope.database().map(|own| own.database());
    if let Some((database, name)) = built.database.take().zip(name.as_ref()) {
        database.dump(name, create(&top.join("database.dump"))?, monitor)?;
        write(&top.join("roles.sql"), &built.roles_script)?;
    }
    let mut manifest = json!(built.summary);
    manifest["groups"] = json!(scope.group_names());
    manifest["path"] = json!(scope.path().map(printable_path));
    manifest["database"] = json!(name);
    manifest["version"] = json!(env!("CARGO_PKG_VERSION"));
    write(&top.join(MANIFEST), &format!("{manifest:#}\n"))
}

pub(in crate::commands) fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let scope = Scope::choose(&local, &args.instant, &StoreKind::ALL)?;
    let summary = supervise(&local.name, |monitor, _| {
        let destination = Destination::check(&args.directory, &local)?;
        let site = Some(destination.site());
        let own = scope.database();
        let order = Order {
            site,
            wants_files: scope.path().is_some(),
            server: own.as_ref(),
            patterns: &[],
        };
        let mut built = scope.build(&order, monitor)?;
        let workshop = built.workshop.take().expect("the order has a site");
        let top = workshop.subdirectory("export")?;
        assemble(&top, &mut built, &scope, monitor).map_err(|failure| blame_disk(failure, site))?;
        destination.prepare(&top)?;
        monitor.check()?;
        destination
            .publish(workshop, &top, MANIFEST)
            .map(|()| built.summary)
    })?;
    let text = format!(
        "exported {}, into {}",
        summary.words(),
        printable_path(&args.directory)
    );
    global.output().conclude(Exit::Fine, &summary, text)
}
