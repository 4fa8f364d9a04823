//! Carries a job to another node's daemon, and its replies back. Both travel as JSON, so that
//! releases can add fields.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use twinlog_replicator::{Channel, Error, Halt, Key};

use crate::config::LocalNode;
use crate::daemon::Daemon;
use crate::failure::{Exit, Failure};
use crate::jobs::{Job, Reply, Work};
use crate::switch::Request;

const PATIENCE: Duration = Duration::from_secs(8);
/// A daemon does not start until each node has reported, or has had this long.
const REPORT_PATIENCE: Duration = Duration::from_secs(2);

fn send(channel: &mut Channel, value: &impl Serialize) -> Result<(), Error> {
    channel.send(&serde_json::to_string(value).map_err(|_| Channel::unexpected())?)
}

fn receive<T: DeserializeOwned>(channel: &mut Channel) -> Result<T, Error> {
    serde_json::from_str(&channel.receive::<String>()?).map_err(|_| Channel::unexpected())
}

/// Blocks. `reply` returns false once nobody listens.
pub(crate) fn run_on(daemon: &Daemon, on: &str, job: &Job, reply: &mut dyn FnMut(Reply) -> bool) {
    if on == daemon.local.name {
        return job.run(daemon, reply);
    }
    call(&daemon.local, &daemon.key, &daemon.halt, on, job, reply);
}

/// As `run_on`, for another node. A command needs no daemon of its own for this.
pub(crate) fn call(
    local: &LocalNode,
    key: &Key,
    halt: &Halt,
    on: &str,
    job: &Job,
    reply: &mut dyn FnMut(Reply) -> bool,
) {
    let Some(node) = local.config.nodes.get(on) else {
        reply(Reply::Done(Err(Failure::usage(format!(
            "the daemon was started without the node {on}; restart it"
        )))));
        return;
    };
    let patience = if matches!(job.work, Work::Switch(Request::Report(_))) {
        REPORT_PATIENCE
    } else {
        PATIENCE
    };
    let mut relay = || {
        let mut channel = Channel::to_node(&node.address, key, patience, halt)?;
        send(&mut channel, &(on, job))?;
        loop {
            let next = receive(&mut channel)?;
            let is_last = matches!(next, Reply::Done(_));
            if !reply(next) || is_last {
                return Ok::<_, Error>(());
            }
        }
    };
    if let Err(error) = relay() {
        let message = format!(
            "it cannot be reached at {}: {error}; check that its daemon is running",
            node.address
        );
        reply(Reply::Done(Err(Failure::new(Exit::Unreachable, message))));
    }
}

/// Blocks.
pub(crate) fn answer_peer(daemon: &Daemon, mut channel: Channel) {
    let name = &daemon.local.name;
    let asked = receive::<(String, Job)>(&mut channel);
    let mut reply = |reply| send(&mut channel, &reply).is_ok();
    match asked {
        Ok((
            _,
            Job {
                work: Work::Stop, ..
            },
        )) => {
            _ = reply(Reply::Done(Err(Failure::refused(
                "only its own node may stop it",
            ))))
        }
        Ok((on, job)) if on == *name => job.run(daemon, &mut reply),
        Ok(_) => {
            _ = reply(Reply::Done(Err(Failure::usage(format!(
                "{name} answers at its address; correct the configuration"
            )))))
        }
        Err(_) => {
            _ = reply(Reply::Done(Err(Failure::failed(
                "it does not understand this command; upgrade twinlog there",
            ))))
        }
    }
    // Closing at once could cut off replies that are still on their way.
    while channel.receive::<()>().is_ok() {}
}
