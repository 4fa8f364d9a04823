//! What a daemon does for a command that may have been given on any node.
//!
//! A job blocks, and answers with a stream of [`Reply`]. The command puts the answers of several
//! nodes together.

pub(crate) mod audit;
pub(crate) mod describe;
pub(crate) mod list;
pub(crate) mod order;
pub(crate) mod steer;

use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use twinlog_auditor::{Auditor, Request};
use twinlog_journal::StoreKind;
use twinlog_replicator::{Error, Group, Lane, Order, Pattern, Source};

use self::steer::Steering;
use crate::daemon::Daemon;
use crate::duty::Duty;
use crate::failure::Failure;
use crate::switch;

const ITEMS_PER_PART: usize = 200;
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    /// Absent, it is for all groups.
    pub(crate) group: Option<String>,
    pub(crate) work: Work,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Work {
    List(Option<Pattern>),
    Order(Order),
    Refresh,
    Steer {
        pattern: Pattern,
        how: Steering,
        dry_run: bool,
    },
    Audit(Request),
    History,
    Alerts,
    TestAlerts,
    Switch(switch::Request),
    Describe(describe::Owners),
    /// As SIGTERM does. Only the node's own commands may ask for it.
    Stop,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Progress(Progress),
    Part(Vec<serde_json::Value>),
    Done(Result<(), Failure>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) task: String,
    pub(crate) done: u64,
    pub(crate) total: u64,
    pub(crate) copied_bytes: u64,
}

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
        (self.send)(reply).then_some(()).ok_or(Error::Halted)
    }

    fn item(&mut self, item: &impl Serialize) -> Result<(), Error> {
        self.part
            .push(serde_json::to_value(item).map_err(|cause| Error::Store(cause.into()))?);
        if self.part.len() >= ITEMS_PER_PART {
            self.flush()
        } else {
            Ok(())
        }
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

    /// What a lane's work is to call with the number of objects that are done, and of all.
    fn progress(&mut self, lane: &Lane) -> impl FnMut(u64, u64) -> Result<(), Error> {
        let task = format!("{} of {}", lane.kind().objects(), lane.group());
        let before = lane.roster().copied_bytes();
        move |done, total| {
            if self.last_progress.elapsed() < PROGRESS_EVERY {
                return Ok(());
            }
            self.last_progress = Instant::now();
            let task = task.clone();
            let copied_bytes = lane.roster().copied_bytes() - before;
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
    duty: &'a Duty,
    group: Option<&'a str>,
}

impl Job {
    /// `send` returns false once nobody listens.
    pub(crate) fn run(&self, daemon: &Daemon, send: &mut dyn FnMut(Reply) -> bool) {
        let sink = &mut Sink::new(send);
        let group = self.group.as_deref();
        let outcome = match &self.work {
            Work::Switch(request) => {
                let answer = switch::answer(daemon, request, &mut |step| sink.step(step));
                answer.and_then(|answer| Ok(sink.item(&answer)?))
            }
            Work::Alerts => sink.item(&daemon.alerts.overview()).map_err(Failure::from),
            Work::TestAlerts => sink.item(&daemon.alerts.test()).map_err(Failure::from),
            Work::History => list::history(daemon, group, sink),
            Work::Describe(owners) => sink
                .item(&describe::Description::of(daemon, owners))
                .map_err(Failure::from),
            Work::Stop => {
                kill(Pid::this(), Signal::SIGTERM).map_err(|cause| Failure::failed(cause.desc()))
            }
            _ => daemon
                .require_duty()
                .and_then(|duty| self.run_as_task(duty, sink)),
        };
        let _ = sink.flush().and_then(|()| sink.send(Reply::Done(outcome)));
    }

    /// A change of role waits for whoever holds the duty. So that is not the thread which waits for a
    /// command that may have been suspended.
    fn run_as_task(&self, duty: Arc<Duty>, sink: &mut Sink<'_>) -> Result<(), Failure> {
        let runtime = Handle::current();
        let (replies, mut to_send) = mpsc::channel(1);
        let work = move || {
            let _within = runtime.enter();
            let mut has_ended = false;
            let mut send = |reply| {
                let sent = runtime.block_on(duty.node.during(replies.send(reply)));
                has_ended = sent.is_none();
                matches!(sent, Some(Ok(())))
            };
            let sink = &mut Sink::new(&mut send);
            let group = self.group.as_deref();
            let outcome = Task { duty: &duty, group }.run(&self.work, sink);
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
            while to_send
                .blocking_recv()
                .is_some_and(|reply| sink.send(reply).is_ok())
            {}
            drop(to_send);
            working.join().unwrap_or(Err(Error::Halted.into()))
        })
    }
}

/// A primary's directory or database.
struct Captured<'a> {
    kind: StoreKind,
    /// Each group that names it, with its part in it.
    groups: Vec<(&'a str, &'a dyn Source)>,
}

fn fits(pattern: Option<&Pattern>, kind: StoreKind) -> bool {
    pattern.is_none_or(|pattern| pattern.store() == kind)
}

impl<'a> Task<'a> {
    fn run(&self, work: &Work, sink: &mut Sink<'_>) -> Result<(), Failure> {
        self.duty.choose(self.group)?;
        match work {
            Work::List(pattern) => self.list(pattern.as_ref(), sink),
            Work::Order(order) => self.order(order, sink),
            Work::Refresh => self.each_lane(None, |auditor| steer::refresh(auditor.lane(), sink)),
            Work::Steer {
                pattern,
                how,
                dry_run,
            } => self.each_lane(Some(pattern), |auditor| {
                steer::run(auditor, pattern, how, *dry_run, sink)
            }),
            Work::Audit(request) => self.each_lane(request.pattern.as_ref(), |auditor| {
                audit::run(auditor, request, sink)
            }),
            // These are the daemon's own.
            Work::History
            | Work::Alerts
            | Work::TestAlerts
            | Work::Switch(_)
            | Work::Describe(_)
            | Work::Stop => Ok(()),
        }
    }

    fn wants(&self, group: &str) -> bool {
        self.group.is_none_or(|wanted| wanted == group)
    }

    /// One that fails does not keep the others from their work.
    fn each_lane(
        &self,
        pattern: Option<&Pattern>,
        mut work: impl FnMut(&Arc<Auditor>) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        let node = &self.duty.node;
        let mut outcome = Ok(());
        for auditor in &self.duty.auditors {
            let group = auditor.lane().group();
            let kind = auditor.lane().kind();
            if self.wants(group) && fits(pattern, kind) {
                outcome = outcome.and(work(auditor).map_err(|error| {
                    match error {
                        Error::Halted => Failure::failed(format!(
                            "apply is paused or stopping; run `twinlog resume` on {}, and then \
                             this again",
                            node.name
                        )),
                        error if error.is_unreachable() => Failure::from(error).because(&format!(
                            "the primary, {}, cannot be reached",
                            node.primary.name
                        )),
                        error => error.into(),
                    }
                    .in_group(group)
                }));
            }
        }
        outcome
    }

    /// Those that the job's group and the pattern leave.
    fn captured(&self, pattern: Option<&Pattern>) -> Vec<Captured<'a>> {
        let source = |name: &'a str, kind| match self
            .duty
            .groups
            .iter()
            .find(|group| group.name() == name)?
        {
            Group::Primary(primary) => Some((
                name,
                &**primary
                    .sources()
                    .iter()
                    .find(|source| source.kind() == kind)?,
            )),
            Group::Backup(_) => None,
        };
        let kinds = [StoreKind::Files, StoreKind::Tables]
            .into_iter()
            .filter(|&kind| fits(pattern, kind));
        let stores = kinds.flat_map(|kind| {
            let captured = move |groups: Vec<(&'a str, _)>| Captured {
                groups: groups
                    .iter()
                    .filter_map(|(name, _)| source(name, kind))
                    .collect(),
                kind,
            };
            self.duty.local.stores(kind).into_iter().map(captured)
        });
        stores
            .filter(|store| store.groups.iter().any(|(name, _)| self.wants(name)))
            .collect()
    }
}
