//! The changes of role that an operator asks for, and what nodes ask of each other during them.
//!
//! All of it blocks. Once begun, a change goes on whether or not its command is still there.

mod consent;
mod failover;
mod heir;
mod hooks;
mod rejoin;
mod switchover;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::runtime::Handle;
use twinlog_journal::Epoch;
use twinlog_replicator::{Report, Shortfall, Term};

pub(crate) use self::hooks::{start_application, stop_application};
pub(crate) use self::rejoin::{Fork, conclude_rejoin};
use crate::control::run_on;
use crate::daemon::{Daemon, Turn};
use crate::duty::Ends;
use crate::failure::Failure;
use crate::jobs::{Job, Reply, Work};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    /// To the primary of `epoch`.
    Switchover {
        to: Option<String>,
        epoch: Epoch,
        dry_run: bool,
    },
    Demote {
        dry_run: bool,
    },
    Failover {
        force: bool,
        accept_incomplete: bool,
        dry_run: bool,
    },
    Rejoin {
        dry_run: bool,
    },

    /// One node's report, for the other's.
    Report(Report),
    /// To the primary, for each group's history.
    Histories,
    /// To the primary, from a backup that would fail over.
    Consent {
        heir: String,
        dry_run: bool,
    },
    /// The rest go to the heir of a switchover, in this order. It is to check that it can take over.
    Prepare {
        term: Term,
        dry_run: bool,
    },
    /// It is to apply every entry up to `ends`, and then to accept the offer if there is one.
    Drain {
        ends: Ends,
        is_fenced: bool,
        offer: Option<Term>,
    },
    /// It is to become what the sender's report makes it, and to start the application.
    Finish(Report),
}

/// What a command has done, or would do. Its JSON fields are a promise to users' programs.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outcome {
    /// False if the goal held already.
    pub(crate) changed: bool,
    pub(crate) dry_run: bool,
    pub(crate) old_primary: String,
    pub(crate) primary: String,
    pub(crate) epoch: u32,
    /// The verdict, or with a dry run what is at stake.
    pub(crate) summary: String,
    pub(crate) steps: Vec<String>,
    /// What was not whole at a failover.
    pub(crate) incomplete: Vec<Shortfall>,
    /// Where a rejoin has put this node's own changes.
    pub(crate) saved_in: Option<String>,
}

/// One change of role, on the node that leads it.
struct Switch<'a> {
    daemon: &'a Daemon,
    tell: &'a mut dyn FnMut(&str),
    dry_run: bool,
    steps: Vec<String>,
}

/// `tell` is given each step as it begins.
pub(crate) fn answer(
    daemon: &Daemon,
    request: &Request,
    tell: &mut dyn FnMut(&str),
) -> Result<Value, Failure> {
    fn json(value: Result<impl Serialize, Failure>) -> Result<Value, Failure> {
        serde_json::to_value(value?).map_err(|cause| Failure::failed(cause.to_string()))
    }
    let switch = Switch {
        daemon,
        tell,
        dry_run: false,
        steps: Vec::new(),
    };
    let switch = |dry_run| Switch { dry_run, ..switch };
    match request.clone() {
        Request::Switchover { to, epoch, dry_run } => {
            json(switch(dry_run).switchover(to.as_deref(), epoch))
        }
        Request::Demote { dry_run } => json(switch(dry_run).demote()),
        Request::Failover {
            force,
            accept_incomplete,
            dry_run,
        } => json(switch(dry_run).failover(force, accept_incomplete)),
        Request::Rejoin { dry_run } => json(switch(dry_run).rejoin()),
        Request::Report(theirs) => {
            let own = daemon.report();
            if theirs.term.supersedes(&own.term) {
                daemon.news.notify_one();
            }
            json(Ok(own))
        }
        Request::Histories => json(rejoin::histories(daemon)),
        Request::Consent { heir, dry_run } => json(consent::give(daemon, &heir, dry_run)),
        Request::Prepare { term, dry_run } => json(heir::prepare(daemon, &term, dry_run)),
        Request::Drain {
            ends,
            is_fenced,
            offer,
        } => json(heir::drain(daemon, &ends, is_fenced, offer)),
        Request::Finish(report) => json(heir::finish(daemon, report)),
    }
}

fn ask<T: DeserializeOwned>(daemon: &Daemon, node: &str, request: Request) -> Result<T, Failure> {
    let mut answer = Value::Null;
    let mut outcome = Ok(());
    run_on(
        daemon,
        node,
        &Job {
            group: None,
            work: Work::Switch(request),
        },
        &mut |reply| {
            match reply {
                Reply::Part(mut part) => answer = part.pop().unwrap_or(answer.take()),
                Reply::Done(done) => outcome = done,
                Reply::Progress(_) => {}
            }
            true
        },
    );
    outcome.map_err(|failure| failure.because(node))?;
    serde_json::from_value(answer).map_err(|cause| {
        Failure::failed(format!(
            "{node} gives an answer that this release does not understand: {cause}"
        ))
    })
}

/// The reports of those nodes that answer. Each is told this node's.
pub(crate) fn poll(daemon: &Daemon) -> Vec<Report> {
    let own = daemon.report();
    let runtime = Handle::current();
    std::thread::scope(|scope| {
        let ask_one = |node| {
            let own = own.clone();
            let runtime = &runtime;
            scope.spawn(move || {
                let _within = runtime.enter();
                ask::<Report>(daemon, node, Request::Report(own))
            })
        };
        let threads: Vec<_> = daemon.local.partners().into_iter().map(ask_one).collect();
        threads
            .into_iter()
            .filter_map(|thread| thread.join().ok()?.ok())
            .collect()
    })
}

impl Switch<'_> {
    fn name(&self) -> &str {
        &self.daemon.local.name
    }

    /// Learns what the other nodes know, and finishes whatever that leaves half done.
    fn refresh(&self, turn: &mut Turn) -> Result<Vec<Report>, Failure> {
        let before = self.daemon.role();
        let reports = poll(self.daemon);
        self.daemon.hear(turn, &reports)?;
        if self.daemon.role() != before {
            // A failure is in `status`, and may be why this command is given.
            let _ = self.daemon.conform(turn);
        }
        Ok(reports)
    }

    /// Records a step before it is taken. False in a dry run.
    fn step(&mut self, step: String) -> bool {
        if !self.dry_run {
            (self.tell)(&step);
            self.daemon.note(step.clone());
        }
        self.steps.push(step);
        !self.dry_run
    }

    /// Nothing has changed unless there are steps.
    fn outcome(&mut self, old_primary: &str, term: &Term, summary: String) -> Outcome {
        if !self.dry_run && !self.steps.is_empty() {
            self.daemon.note(summary.clone());
        }
        Outcome {
            changed: !self.steps.is_empty(),
            dry_run: self.dry_run,
            old_primary: old_primary.to_owned(),
            primary: term.primary.clone(),
            epoch: term.epoch.0,
            steps: std::mem::take(&mut self.steps),
            incomplete: Vec::new(),
            saved_in: None,
            summary,
        }
    }
}
