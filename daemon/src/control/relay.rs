//! Runs a job on the node that it is for.

use twinlog_problems::Failure;
use twinlog_replicator::Channel;

use crate::Daemon;
use crate::protocol::{Job, Reply, receive, send};
use crate::switch::peers;

/// Blocks. `reply` returns false once nobody listens.
pub(super) fn run_on(daemon: &Daemon, on: &str, job: &Job, reply: &mut dyn FnMut(Reply) -> bool) {
    if on == daemon.local.name {
        crate::jobs::run(job, daemon, reply);
    } else {
        peers(daemon).call(on, job, reply);
    }
}

/// Blocks.
pub(crate) fn answer_peer(daemon: &Daemon, mut channel: Channel) {
    let name = &daemon.local.name;
    let asked = match receive::<(String, Job)>(&mut channel) {
        Ok((_, job)) if job.work.is_local() => {
            Err(Failure::refused("only its own node may ask for that"))
        }
        Ok((on, job)) if on == *name => Ok(job),
        Ok(_) => Err(Failure::usage(format!(
            "{name} answers at its address; correct the configuration"
        ))),
        Err(_) => Err(Failure::failed(
            "it does not understand this command; upgrade twinlog there",
        )),
    };
    let mut reply = |reply| send(&mut channel, &reply).is_ok();
    match asked {
        Ok(job) => crate::jobs::run(&job, daemon, &mut reply),
        Err(failure) => _ = reply(Reply::Done(Err(failure))),
    }
    // Closing at once could cut off replies that are still on their way.
    while receive::<()>(&mut channel).is_ok() {}
}
