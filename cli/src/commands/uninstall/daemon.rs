//! Stops the node's daemon for good.

use std::fs::File;
use std::time::{Duration, Instant};

use tokio::process::Command;
use twinlog_config::LocalNode;
use twinlog_daemon::Client;
use twinlog_daemon::protocol::Work;
use twinlog_daemon::systemd::Record;
use twinlog_problems::{Exit, Failure};

use super::state::State;
use crate::commands::nodes::describe_own;
use crate::offline;
use crate::offline::DATABASE_SYNTAX;

const STOP_TIMEOUT: Duration = Duration::from_secs(90);

/// A daemon that runs, or that systemd may be about to start again.
pub(super) struct Presence {
    pub(super) is_running: bool,
    unit: Option<String>,
    takes_writes: bool,
}

impl Presence {
    pub(super) async fn find(local: &LocalNode) -> Result<Option<Self>, Failure> {
        if !Client(local).is_running().await {
            return Ok(Record::unit_of(local, DATABASE_SYNTAX).map(|unit| Self {
                is_running: false,
                unit: Some(unit),
                takes_writes: false,
            }));
        }
        let own = describe_own(local).await?;
        let is_same_file =
            own.config_file.canonicalize().ok() == local.config.file.canonicalize().ok();
        if !is_same_file && own.config_digest != local.config.digest {
            return Err(Failure::refused(format!(
                "the daemon on {} runs with {}, which is another configuration; correct --config \
                 or state_dir",
                local.state_dir.display(),
                own.config_file.display()
            )));
        }
        Ok(Some(Self {
            is_running: true,
            unit: own.unit,
            takes_writes: Client(local).status().await?.takes_writes,
        }))
    }

    pub(super) fn step(&self) -> String {
        match &self.unit {
            Some(unit) => format!("stop and disable {unit}, and with it any mount"),
            None => "stop the daemon, and with it any mount".into(),
        }
    }

    pub(super) fn warning(&self, local: &LocalNode) -> Option<String> {
        let warning = "files that the application has open will fail; stop it first, or restart \
                       it afterwards";
        let has_mounts = self.takes_writes && !offline::directories(local).is_empty();
        has_mounts.then(|| warning.into())
    }

    /// Returns the lock that the daemon had.
    pub(super) async fn stop(&self, local: &LocalNode) -> Result<Option<File>, Failure> {
        match &self.unit {
            Some(unit) => {
                disable(unit).await?;
                Record::of(unit)?.forget();
            }
            None => {
                // It may be gone before it has answered. The lock shows when it has stopped.
                let _: Result<(), _> = Client(local).request(&local.name, Work::Stop, drop).await;
            }
        }
        let began = Instant::now();
        loop {
            match State::lock(local).await {
                Err(busy) if busy.exit == Exit::Refused && began.elapsed() < STOP_TIMEOUT => {}
                Err(busy) if busy.exit == Exit::Refused => {
                    return Err(Failure::failed(
                        "the daemon has not stopped, or something has started it again; stop it, \
                         and run this again",
                    ));
                }
                locked => return locked,
            }
        }
    }
}

/// Or else systemd would start it again, at the next boot if not before.
async fn disable(unit: &str) -> Result<(), Failure> {
    let mut systemctl = Command::new("systemctl");
    let reason = match systemctl.args(["disable", "--now", unit]).output().await {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(cause) => cause.to_string(),
    };
    Err(Failure::failed(format!(
        "cannot stop {unit}: {reason}; run `systemctl disable --now {unit}`, and then this again"
    )))
}
