//! `twinlog uninstall`
//!
//! All that could refuse is asked before anything is changed. The state goes last, so that a run which
//! is cut short can be repeated, or the daemon started again.

mod backlog;
mod daemon;
mod state;

use serde::Serialize;
use tokio::task::block_in_place;
use twinlog_config::LocalNode;
use twinlog_files::{Remains, is_covered, remove_mounts, remove_stage};
use twinlog_postgres::ScratchDatabase;
use twinlog_problems::{Exit, Failure};

use self::backlog::Backlog;
use self::daemon::Presence;
use self::state::State;
use super::switch::Options;
use crate::global::Global;
use crate::offline;
use crate::output::page::{BOLD, DOUBTFUL, PLAIN, Page, Span};
use crate::output::{Output, confirm, warn};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Go ahead even if this backup has changes that it has not applied, and the primary is gone
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    options: Options,
}

/// Its JSON fields are a promise to users' programs.
#[derive(Serialize)]
struct Outcome {
    node: String,
    /// False if there was nothing to remove.
    changed: bool,
    dry_run: bool,
    steps: Vec<String>,
    warnings: Vec<String>,
    /// What is left in the state directory.
    kept: Vec<String>,
}

/// One pass over the node, which either takes its steps or only lists them.
struct Pass<'a> {
    local: &'a LocalNode,
    /// Where each step is printed as it is taken. `None` for a dry run.
    output: Option<Output>,
    steps: Vec<String>,
}

pub(super) async fn run(args: &Args, global: &Global) -> Result<Exit, Failure> {
    let local = global.local_node()?;
    let output = global.output();
    let daemon = Presence::find(&local).await?;
    let mut lock = if is_running(daemon.as_ref()) {
        None
    } else {
        State::lock(&local).await?
    };
    let mut outcome = plan(&local, daemon.as_ref(), args)
        .await
        .map_err(|failure| failure.because("nothing was done"))?;
    if outcome.dry_run || !outcome.changed {
        return output.conclude(Exit::Fine, &outcome, outcome.plan());
    }
    // With JSON there is no plan to show them.
    if args.options.yes || output == Output::Json {
        outcome.warnings.iter().for_each(|warning| warn(warning));
    }
    if !args.options.yes {
        output.narrate(outcome.plan().plain())?;
        confirm(&format!("{} will no longer be replicated", local.name))?;
    }

    let mut pass = Pass {
        local: &local,
        output: Some(output),
        steps: Vec::new(),
    };
    if let Some(daemon) = &daemon {
        pass.step(daemon.step());
        // The unit needs it as it stops.
        drop(lock);
        lock = daemon.stop(&local).await?;
    }
    // The question may have been open for long, and only now is the node at rest.
    let verdict = if daemon.is_some() {
        "the daemon is stopped, but nothing is removed"
    } else {
        "nothing was done"
    };
    require_safe(&local, false, args.force)
        .await
        .map_err(|failure| failure.because(verdict))?;
    block_in_place(|| pass.remove(false)).map_err(|failure| {
        let reason = failure.message;
        Failure::failed(format!(
            "{reason}. Then run `twinlog uninstall` again, to finish"
        ))
    })?;
    drop(lock);
    outcome.steps = pass.steps;
    outcome.kept = State::kept(&local);
    output.conclude(Exit::Fine, &outcome, outcome.summary(&local))
}

fn is_running(daemon: Option<&Presence>) -> bool {
    daemon.is_some_and(|daemon| daemon.is_running)
}

async fn plan(
    local: &LocalNode,
    daemon: Option<&Presence>,
    args: &Args,
) -> Result<Outcome, Failure> {
    let mut warnings = require_safe(local, is_running(daemon), args.force).await?;
    warnings.extend(daemon.and_then(|daemon| daemon.warning(local)));
    let mut pass = Pass {
        local,
        output: None,
        steps: daemon.map(Presence::step).into_iter().collect(),
    };
    block_in_place(|| pass.remove(is_running(daemon)))?;
    Ok(Outcome {
        node: local.name.clone(),
        changed: !pass.steps.is_empty(),
        dry_run: args.options.dry_run,
        steps: pass.steps,
        warnings,
        kept: Vec::new(),
    })
}

/// Returns what the operator should know even so.
async fn require_safe(
    local: &LocalNode,
    is_running: bool,
    force: bool,
) -> Result<Vec<String>, Failure> {
    let role = State::role(local)?;
    let is_primary = role.as_ref().and_then(offline::is_primary);
    block_in_place(|| require_own_databases(local, is_primary, is_running))?;
    let backlog = Backlog::find(local, role.as_ref(), is_running).await?;
    backlog.require_dispensable(force)?;
    Ok(backlog.warnings)
}

fn in_database(error: twinlog_postgres::Error) -> Failure {
    twinlog_replicator::Error::from(error).into()
}

fn require_own_databases(
    local: &LocalNode,
    is_primary: Option<bool>,
    is_running: bool,
) -> Result<(), Failure> {
    for (installation, _) in offline::databases(local) {
        let down =
            |error| in_database(error).because("twinlog cannot be removed without its database");
        let Some(mut removal) = installation.removal().map_err(down)? else {
            continue;
        };
        if let Some(is_primary) = is_primary {
            removal.require_own(is_primary).map_err(in_database)?;
        }
        if !is_running {
            removal.require_unused().map_err(in_database)?;
        }
    }
    Ok(())
}

impl Pass<'_> {
    /// Notes a step before it is taken. False in a dry run.
    fn step(&mut self, step: String) -> bool {
        if let Some(output) = self.output {
            // The work goes on if nobody reads this.
            let _ = output.narrate(&step);
        }
        self.steps.push(step);
        self.output.is_some()
    }

    /// The directories come first, since the application may be waiting for them.
    fn remove(&mut self, is_running: bool) -> Result<(), Failure> {
        if !is_running {
            self.directories()?;
        }
        for (installation, _) in offline::databases(self.local) {
            let Some(mut removal) = installation.removal().map_err(in_database)? else {
                continue;
            };
            let name = installation.target.database();
            let dry_run = self.output.is_none();
            let mut note = |step| _ = self.step(format!("in the database {name}, {step}"));
            if dry_run {
                let steps = removal.plan().map_err(in_database)?;
                steps.into_iter().for_each(note);
            } else {
                ScratchDatabase::sweep(&installation.target)?;
                removal.run(&mut note).map_err(in_database)?;
            }
        }
        let state = State::of(self.local)?;
        let top = self.local.state_dir.display();
        if !state.own.is_empty() && self.step(format!("delete the journals and state in {top}")) {
            state.remove()?;
        }
        Ok(())
    }

    fn directories(&mut self) -> Result<(), Failure> {
        let in_directory =
            |error: twinlog_files::Error| Failure::from(twinlog_replicator::Error::from(error));
        for (path, groups) in offline::directories(self.local) {
            let shown = path.display();
            let is_covered = || is_covered(path).map_err(in_directory);
            if is_covered()? && self.step(format!("remove twinlog's mount from {shown}")) {
                remove_mounts(path, &self.local.group_directory(groups[0].0))
                    .map_err(in_directory)?;
                if is_covered()? {
                    return Err(Failure::refused(format!(
                        "the mount on {shown} is another twinlog daemon's; correct `path`, or \
                         stop that one"
                    )));
                }
            }
            for (group, _) in groups {
                let remains = Remains::of(path, &self.local.group_directory(group))?;
                if let Some(stage) = remains.and_then(|remains| remains.stage)
                    && self.step(format!("delete the unfinished copy {}", stage.display()))
                {
                    remove_stage(&stage).map_err(in_directory)?;
                }
            }
        }
        Ok(())
    }
}

impl Outcome {
    fn plan(&self) -> Page {
        let mut page = Page::default();
        let node = &self.node;
        let verdict = if self.changed {
            format!("Nothing is done yet. The data stays, and removing twinlog from {node} would:")
        } else {
            format!("twinlog has nothing to remove from {node}")
        };
        page.text(0, PLAIN, verdict);
        for (step, number) in self.steps.iter().zip(1..) {
            page.item(&[(Span::plain(format!("{number:3}.")), 5)], step);
        }
        for warning in &self.warnings {
            page.item(&[(Span::new(DOUBTFUL, "warning:"), 9)], warning);
        }
        page
    }

    fn summary(&self, local: &LocalNode) -> Page {
        let mut page = Page::default();
        page.gap();
        let verdict = format!("twinlog is removed from {}, and the data stays.", self.node);
        page.text(0, BOLD, verdict);
        for path in &self.kept {
            page.text(0, PLAIN, format!("Kept, for you to look at: {path}"));
        }
        let file = local.config.file.display();
        let key = local.config.key_file.display();
        let rest = format!(
            "Delete {file} and {key} too, and disable whatever starts the daemon, or it begins \
             anew."
        );
        page.text(0, PLAIN, rest);
        page
    }
}
