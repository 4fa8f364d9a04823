//! Runs the operator's hooks.

use crate::config::Program;
use crate::daemon::{Daemon, Turn};
use crate::failure::Failure;
use crate::program::Run;

/// `old` and `new` are the two primaries.
pub(super) fn run(
    daemon: &Daemon,
    name: &str,
    program: &Program,
    old: &str,
    new: &str,
) -> Result<(), Failure> {
    let run = Run {
        title: &format!("the {name} hook"),
        variables: &[("TWINLOG_OLD_PRIMARY", old), ("TWINLOG_NEW_PRIMARY", new)],
        input: &[],
        timeout: daemon.local.config.hooks.timeout,
        is_called_off: &|| daemon.halt.is_stopping(),
    };
    run.of(program, &daemon.local).map_err(Failure::failed)
}

/// Runs the start hook, if this node takes writes and still owes that.
pub(crate) fn start_application(daemon: &Daemon, turn: &mut Turn) -> Result<(), Failure> {
    let role = daemon.role();
    let name = &daemon.local.name;
    let Some(old) = role.starts_after.as_ref().filter(|_| role.takes_writes()) else {
        return Ok(());
    };
    if let Some(program) = &daemon.local.config.hooks.start {
        daemon.note(format!("running the start hook on {name}"));
        if let Err(failure) = run(daemon, "start", program, old, name) {
            let message = format!(
                "{name} is the primary, but {}. Mend that, and run `twinlog switchover --to \
                 {name}` to try it again",
                failure.message
            );
            turn.start_has_failed = true;
            turn.hook_failed.raise(message.clone());
            return Err(Failure::failed(message));
        }
    }
    turn.start_has_failed = false;
    turn.hook_failed.clear();
    let mut started = role.clone();
    started.starts_after = None;
    daemon.record(started)
}

/// For a primary that is fenced already, so that its address and its application make way. A failure stops nothing.
pub(crate) fn stop_application(daemon: &Daemon, heir: &str) {
    let name = &daemon.local.name;
    if let Some(program) = &daemon.local.config.hooks.stop {
        daemon.note(format!("running the stop hook on {name}"));
        if let Err(failure) = run(daemon, "stop", program, name, heir) {
            daemon.note(failure.message);
        }
    }
}
