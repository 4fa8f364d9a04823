//! Carries a job to another node's daemon, and its replies back. Both travel as JSON, so that
//! releases can add fields.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twinlog_config::LocalNode;
use twinlog_problems::{Exit, Failure};
use twinlog_replicator::{Cancel, Channel, DialogueMessage, Error, Key};

use super::{Job, Reply, Work};

const DIAL_TIMEOUT: Duration = Duration::from_secs(8);
/// A daemon does not start until each node has reported, or has had this long.
const REPORT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Json(String);

impl DialogueMessage for Json {}

pub(crate) fn send(channel: &mut Channel, value: &impl Serialize) -> Result<(), Error> {
    channel.send(&Json(
        serde_json::to_string(value).map_err(|_| Channel::unexpected())?,
    ))
}

pub(crate) fn receive<T: DeserializeOwned>(channel: &mut Channel) -> Result<T, Error> {
    serde_json::from_str(&channel.receive::<Json>()?.0).map_err(|_| Channel::unexpected())
}

/// The other nodes. A command needs no daemon of its own to call them. All calls block.
pub struct Peers {
    pub local: LocalNode,
    pub key: Key,
    pub cancel: Cancel,
}

impl Peers {
    /// `reply` returns false once nobody listens.
    pub(crate) fn call(&self, on: &str, job: &Job, reply: &mut dyn FnMut(Reply) -> bool) {
        let Some(node) = self.local.config.nodes.get(on) else {
            let message = format!("the daemon was started without the node {on}; restart it");
            reply(Reply::Done(Err(Failure::usage(message))));
            return;
        };
        let timeout = match job.work {
            Work::Report(_) => REPORT_TIMEOUT,
            _ => DIAL_TIMEOUT,
        };
        let mut relay = || {
            let mut channel = Channel::to_node(&node.address, &self.key, timeout, &self.cancel)?;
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

    /// For work that is answered with one item.
    pub fn request<T: DeserializeOwned>(&self, node: &str, work: Work) -> Result<T, Failure> {
        let mut answer = Ok(Value::Null);
        self.call(node, &Job { group: None, work }, &mut |reply| {
            match reply {
                Reply::Part(mut part) if !part.is_empty() => answer = Ok(part.swap_remove(0)),
                Reply::Done(Err(failure)) => answer = Err(failure),
                Reply::Part(_) | Reply::Done(Ok(())) | Reply::Progress(_) => {}
            }
            true
        });
        serde_json::from_value(answer?).map_err(|_| {
            Failure::failed(format!(
                "{node} gives no answer that this release understands; upgrade the older one"
            ))
        })
    }

    /// Has `take` see each item as it comes.
    pub fn stream<T: DeserializeOwned>(
        &self,
        node: &str,
        job: &Job,
        mut take: impl FnMut(T) -> Result<(), Error>,
    ) -> Result<(), Failure> {
        let mut outcome = Ok(());
        self.call(node, job, &mut |reply| {
            outcome = match reply {
                Reply::Part(part) => part
                    .into_iter()
                    .try_for_each(|item| {
                        take(serde_json::from_value(item).map_err(|_| Channel::unexpected())?)
                    })
                    .map_err(Failure::from),
                Reply::Done(done) => done,
                Reply::Progress(_) => Ok(()),
            };
            outcome.is_ok()
        });
        outcome
    }

    /// As `request`, and a failure names the node.
    pub(crate) fn ask<T: DeserializeOwned>(&self, node: &str, work: Work) -> Result<T, Failure> {
        self.request(node, work)
            .map_err(|failure| failure.because(node))
    }
}
