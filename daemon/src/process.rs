//! What the daemon needs of its own process: a log, limits and signals.

use std::path::Path;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use twinlog_alerts::journald;
use twinlog_config::LocalNode;
use twinlog_problems::{Context, Failure};

pub(crate) fn prepare(local: &LocalNode) -> Result<(), Failure> {
    let log = tracing_subscriber::fmt()
        .with_target(false)
        .log_internal_errors(false);
    match journald::Log::in_place_of_stderr(local) {
        Some(journal) => log
            .with_writer(journal)
            .without_time()
            .with_level(false)
            .init(),
        None => log.with_writer(std::io::stderr).init(),
    }
    // A daemon that has lost a thread could look healthy. A crash is recovered from.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    // Each file that the application has deleted but keeps open costs the daemon a descriptor.
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    if let Err(cause) = raised {
        tracing::warn!("cannot raise the limit on open files: {cause}");
    }
    // It may have been started from within the directory that it is about to cover.
    std::env::set_current_dir("/").context("enter", Path::new("/"))
}

/// Where it cannot be read, each start counts as a boot.
pub(crate) fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
        .unwrap_or_else(|_| fastrand::u64(..).to_string())
}

pub(crate) struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
}

impl Signals {
    /// From here on a signal waits for `until_stop`, so a start is never left half done.
    pub(crate) fn catch() -> Result<Self, Failure> {
        let catch = |kind| {
            signal(kind).map_err(|cause| Failure::failed(format!("cannot catch signals: {cause}")))
        };
        Ok(Self {
            terminate: catch(SignalKind::terminate())?,
            interrupt: catch(SignalKind::interrupt())?,
            hangup: catch(SignalKind::hangup())?,
        })
    }

    /// A closed terminal must not take the application's directory away, so SIGHUP stops nothing.
    pub(crate) async fn until_stop(&mut self) {
        loop {
            tokio::select! {
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hangup.recv() => {
                    tracing::info!("SIGHUP is ignored; a new configuration takes effect at a restart");
                }
            }
        }
    }
}
