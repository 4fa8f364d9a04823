//! What a daemon does for a command that may have been given on any node. A job blocks.

mod audit;
mod describe;
mod journaling;
mod list;
mod objects;
mod restore;

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use twinlog_auditor::Auditor;
use twinlog_problems::Failure;
use twinlog_replicator::{Error, Listed, Pattern, Source, StoreApplier, StoreKind};

use crate::active_role::{ActiveRole, in_group};
use crate::protocol::{Job, Progress, Reply, Work};
use crate::{Daemon, switch};

const ITEMS_PER_PART: usize = 200;
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// Where a job's replies go. It fails once nobody listens, which ends the job.
pub(crate) struct Sink<'a> {
    send: &'a mut dyn FnMut(Reply) -> bool,
    part: Vec<serde_json::Value>,
    last_progress: Instant,
}

impl<'a> Sink<'a> {
    fn new(send: &'a mut dyn FnMut(Reply) -> bool) -> Self {
        Self {
            send,
            part: Vec::new(),
            last_progress: Instant::now(),
        }
    }

    fn send(&mut self, reply: Reply) -> Result<(), Error> {
        (self.send)(reply).then_some(()).ok_or(Error::Cancelled)
    }

    fn item(&mut self, item: &impl Serialize) -> Result<(), Error> {
        let item = serde_json::to_value(item).map_err(|cause| Error::Store(cause.into()))?;
        self.part.push(item);
        if self.part.len() >= ITEMS_PER_PART {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        let part = std::mem::take(&mut self.part);
        self.send(Reply::Part(part))
    }

    /// A switch goes on if nobody listens.
    fn step(&mut self, step: &str) {
        let _ = self.send(Reply::Progress(Progress {
            task: step.to_owned(),
            done: 0,
            total: 0,
            copied_bytes: 0,
        }));
    }

    /// For work that has no count of objects. It may be called often.
    fn report(&mut self, task: impl FnOnce() -> String) -> Result<(), Error> {
        if self.last_progress.elapsed() < PROGRESS_EVERY {
            return Ok(());
        }
        self.last_progress = Instant::now();
        self.send(Reply::Progress(Progress {
            task: task(),
            done: 0,
            total: 0,
            copied_bytes: 0,
        }))
    }

    /// What an applier's work is to call with the number of objects that are done, and of all.
    fn progress(&mut self, applier: &StoreApplier) -> impl FnMut(u64, u64) -> Result<(), Error> {
        let task = format!("{} of {}", applier.kind().objects(), applier.group());
        let before = applier.states().copied_bytes();
        move |done, total| {
            if self.last_progress.elapsed() < PROGRESS_EVERY {
                return Ok(());
            }
            self.last_progress = Instant::now();
            let task = task.clone();
            let copied_bytes = applier.states().copied_bytes() - before;
            self.send(Reply::Progress(Progress {
                task,
                done,
                total,
                copied_bytes,
            }))
        }
    }
}

/// A job on one daemon.
struct Task<'a> {
    active: &'a ActiveRole,
    group: Option<&'a str>,
}

/// `send` returns false once nobody listens.
pub(crate) fn run(job: &Job, daemon: &Daemon, send: &mut dyn FnMut(Reply) -> bool) {
    let sink = &mut Sink::new(send);
    let outcome = answer(job, daemon, sink);
    let _ = sink.flush().and_then(|()| sink.send(Reply::Done(outcome)));
}

fn answer(job: &Job, daemon: &Daemon, sink: &mut Sink<'_>) -> Result<(), Failure> {
    let group = job.group.as_deref();
    let mut on_groups =
        |work: &(dyn Fn(&Task<'_>, &mut Sink<'_>) -> Result<(), Failure> + Sync)| {
            run_as_task(daemon.require_active()?, group, work, sink)
        };
    match &job.work {
        Work::List(pattern) => on_groups(&|task, sink| task.list(pattern.as_ref(), sink))?,
        Work::Journaling(command) => {
            on_groups(&|task, sink| task.change_journaling(command, sink))?
        }
        Work::Refresh => on_groups(&|task, sink| {
            task.each_store(None, |it| objects::refresh(it.applier(), sink))
        })?,
        Work::Objects {
            pattern,
            how,
            dry_run,
        } => on_groups(&|task, sink| {
            task.each_store(Some(pattern), |it| {
                objects::run(it, pattern, how, *dry_run, sink)
            })
        })?,
        Work::Audit(request) => on_groups(&|task, sink| {
            task.each_store(request.pattern.as_ref(), |it| audit::run(it, request, sink))
        })?,
        Work::Mark(name) => on_groups(&|task, sink| task.mark(name, sink))?,
        Work::ReceiveAll => on_groups(&|task, _| task.receive_all())?,
        Work::CopyPresent(order) => on_groups(&|task, sink| task.copy_present(order, sink))?,
        Work::Lend(order) => restore::lend(daemon, group.unwrap_or_default(), order, sink)?,
        Work::Rehearsed(rehearsal) => *daemon.last_rehearsal.lock() = Some(*rehearsal),
        Work::Cluster(request) => {
            let answer = switch::answer(daemon, request.clone(), &mut |step| sink.step(step))?;
            sink.item(&answer)?;
        }
        Work::Report(theirs) => {
            let own = daemon.report();
            if theirs.epoch.supersedes(&own.epoch) {
                *daemon.later_epoch.lock() =
                    Some(theirs.epoch.clone()).filter(|_| !theirs.is_demoted && !theirs.is_blank);
                daemon.news.notify_one();
            }
            sink.item(&own)?;
        }
        Work::Histories => {
            let Some(active) = daemon.active().filter(|active| active.is_primary()) else {
                return Err(Failure::refused(
                    "it is not the primary just now; run `twinlog status` there",
                ));
            };
            sink.item(&active.each_group(|_, group| group.history())?)?;
        }
        Work::Alerts => sink.item(&daemon.alerts.overview())?,
        Work::TestAlerts => sink.item(&daemon.alerts.test())?,
        Work::History => list::history(daemon, group, sink)?,
        Work::Describe(owners) => sink.item(&describe::describe(daemon, owners))?,
        Work::Stop => {
            kill(Pid::this(), Signal::SIGTERM).map_err(|cause| Failure::failed(cause.desc()))?
        }
    }
    Ok(())
}

/// A change of role waits for whoever holds the groups. So that is not the thread which waits for a
/// command that may have been suspended.
fn run_as_task(
    active: Arc<ActiveRole>,
    group: Option<&str>,
    work: impl FnOnce(&Task<'_>, &mut Sink<'_>) -> Result<(), Failure> + Send,
    sink: &mut Sink<'_>,
) -> Result<(), Failure> {
    active.choose(group)?;
    let runtime = Handle::current();
    let (replies, mut to_send) = mpsc::channel(1);
    let work = move || {
        let _within = runtime.enter();
        let mut has_ended = false;
        let mut send = |reply| {
            let sent = runtime.block_on(active.node.during(replies.send(reply)));
            has_ended = sent.is_none();
            matches!(sent, Some(Ok(())))
        };
        let sink = &mut Sink::new(&mut send);
        let outcome = work(
            &Task {
                active: &active,
                group,
            },
            sink,
        );
        let flushed = sink.flush();
        if has_ended {
            return Err(Failure::failed(
                "its role has changed meanwhile, or it is stopping; run this again",
            ));
        }
        outcome.and(flushed.map_err(Failure::from))
    };
    std::thread::scope(|scope| {
        let working = scope.spawn(work);
        while (to_send.blocking_recv()).is_some_and(|reply| sink.send(reply).is_ok()) {}
        drop(to_send);
        working.join().expect("a panic ends the daemon")
    })
}

/// One of a primary's stores.
struct Captured<'a> {
    kind: StoreKind,
    /// Each group that names it, with its part in it.
    groups: Vec<(&'a str, &'a dyn Source)>,
}

impl Captured<'_> {
    /// Those of all its groups.
    fn objects(&self, pattern: Option<&Pattern>) -> Result<Vec<Listed>, Failure> {
        let (group, source) = self.groups[0];
        source.objects(pattern).map_err(in_group(group))
    }
}

fn fits(pattern: Option<&Pattern>, kind: StoreKind) -> bool {
    pattern.is_none_or(|pattern| pattern.store() == kind)
}

impl<'a> Task<'a> {
    fn wants(&self, group: &str) -> bool {
        self.group.is_none_or(|wanted| wanted == group)
    }

    /// On a backup. One that fails does not keep the others from their work.
    fn each_store(
        &self,
        pattern: Option<&Pattern>,
        mut work: impl FnMut(&Arc<Auditor>) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        let name = &self.active.node.name;
        let primary = &self.active.node.primary.name;
        let explain = |error: Error| match error {
            Error::Cancelled => Failure::failed(format!(
                "apply is paused or stopping; run `twinlog resume` on {name}, and then this again"
            )),
            _ if error.is_unreachable() => {
                Failure::from(error).because(&format!("the primary, {primary}, cannot be reached"))
            }
            _ => error.into(),
        };
        let mut outcome = Ok(());
        for auditor in &self.active.auditors {
            let group = auditor.applier().group();
            if self.wants(group) && fits(pattern, auditor.applier().kind()) {
                outcome = outcome.and(work(auditor).map_err(|it| explain(it).in_group(group)));
            }
        }
        outcome
    }

    /// On the primary, the stores that the job's group and the pattern leave.
    fn captured(&self, pattern: Option<&Pattern>) -> Vec<Captured<'a>> {
        let mut all = Vec::new();
        for kind in StoreKind::ALL {
            let source = |(name, _): (&'a str, _)| {
                let primary = self.active.primaries().find(|it| it.name() == name)?;
                Some((name, primary.source(kind)?))
            };
            for groups in self.active.local.stores(kind) {
                let groups: Vec<_> = groups.into_iter().filter_map(source).collect();
                if fits(pattern, kind) && groups.iter().any(|(name, _)| self.wants(name)) {
                    all.push(Captured { kind, groups });
                }
            }
        }
        all
    }
}
