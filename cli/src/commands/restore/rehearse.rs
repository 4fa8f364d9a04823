//! `twinlog rehearse`

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use serde_json::json;
use twinlog_config::LocalNode;
use twinlog_daemon::protocol::{Job, Work};
use twinlog_daemon::{Client, Rehearsal};
use twinlog_journal::Timestamp;
use twinlog_problems::{Context, Exit, Failure};
use twinlog_replicator::{Monitor, StoreKind};

use super::build::{Built, Order, Scope, supervise};
use super::instant::Instant;
use super::private_mounts::Enclosure;
use super::workshop::require_apart;
use crate::global::Global;
use crate::output::{Output, warn};

const EXAMPLE: &str = "\
Run it on a backup, as root. The program finds the clone at the group's own path, and by the PG… variables. Example:
  twinlog rehearse -- /usr/local/bin/shop-drill";

#[derive(clap::Args)]
#[command(after_help = EXAMPLE)]
pub(crate) struct Args {
    /// What to run on the clone. It passes if it exits with 0
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    program: Vec<OsString>,
    /// Where the clone's files lie meanwhile [default: beside the group's directory, or in state_dir]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    #[command(flatten)]
    instant: Instant,
}

/// The directory's own file system has room for its like, and may share its blocks.
fn usual_site<'a>(path: &'a Path, local: &'a LocalNode) -> &'a Path {
    let device = |path: &Path| path.metadata().map(|it| it.dev()).ok();
    path.parent()
        .filter(|parent| device(parent) == device(path))
        .unwrap_or(&local.state_dir)
}

fn run_program(
    args: &Args,
    built: &Built,
    path: Option<&Path>,
    output: Output,
    monitor: &Monitor,
) -> Result<ExitStatus, Failure> {
    let mut command = Command::new(&args.program[0]);
    command.args(&args.program[1..]);
    if let Some(path) = path {
        command.env("TWINLOG_CLONE_PATH", path);
    }
    if let Some(database) = &built.database {
        command.env("TWINLOG_CLONE_POSTGRES", database.target().public_text());
        for (name, value) in database.target().variables() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }
    if output == Output::Json {
        command.stdout(std::io::stderr());
    }
    let status = Enclosure::start(command, built.tree.as_deref().zip(path))?
        .wait(|| monitor.check().is_ok());
    // Ctrl-C reaches the program too, and its end is then no verdict.
    monitor.check()?;
    status.ok_or_else(|| Failure::failed("cannot wait for the program"))
}

async fn record(local: &LocalNode, passed: bool) {
    let rehearsal = Rehearsal {
        time: Timestamp::now().instant(),
        passed,
    };
    if let Err(failure) = rehearsal.store(local) {
        warn(&failure.message);
    }
    // A daemon that does not run reads it at its start.
    let job = Job {
        group: None,
        work: Work::Rehearsed(rehearsal),
    };
    let _ = Client(local)
        .run::<()>(&local.name, job, &mut Vec::new(), drop)
        .await;
}

pub(in crate::commands) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let scope = Scope::choose(&local, &args.instant, &StoreKind::ALL)?;
    let scratch = args
        .scratch
        .as_ref()
        .map(|it| it.canonicalize().context("use", it))
        .transpose()?;
    let site = scope
        .path()
        .map(|path| scratch.as_deref().unwrap_or(usual_site(path, &local)));
    site.iter()
        .try_for_each(|site| require_apart(site, &local))?;
    Enclosure::require_allowed()?;

    let mut has_verdict = false;
    let outcome = supervise(&local.name, |monitor, bar| {
        let own = scope.database();
        let built = scope.build(
            &Order {
                site,
                wants_files: site.is_some(),
                server: own.as_ref(),
                patterns: &[],
            },
            monitor,
        );
        bar.end();
        // A backup that cannot be cloned has failed its drill. An instant that it does not have is only refused.
        let is_tried = built.is_ok() || args.instant.at.is_none();
        let ran = built.and_then(|built| {
            Ok((
                run_program(args, &built, scope.path(), global.output(), monitor)?,
                built.summary,
            ))
        });
        has_verdict = is_tried && monitor.check().is_ok();
        ran
    });
    let passed = outcome.as_ref().is_ok_and(|(status, _)| status.success());
    if has_verdict {
        record(&local, passed).await;
    }
    let (status, summary) = outcome?;
    let mut result = json!(summary);
    result["passed"] = passed.into();
    if passed {
        return global.output().conclude(
            Exit::Fine,
            &result,
            format!("passed, on a clone of {}", summary.words()),
        );
    }
    let text = format!(
        "failed: the program has ended with {status}, on a clone of {}",
        summary.words()
    );
    global.output().conclude(Exit::Failed, &result, text)
}
