//! Runs the operator's programs.

use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::config::Program;
use crate::daemon::{Daemon, Turn};
use crate::failure::Failure;

const POLL: Duration = Duration::from_millis(2);
/// How much of a failed hook's output is quoted.
const QUOTED_BYTES: u64 = 600;

/// `old` and `new` are the two primaries. A hook that outlasts its time is killed, with its process group.
pub(super) fn run(
    daemon: &Daemon,
    name: &str,
    program: &Program,
    old: &str,
    new: &str,
) -> Result<(), Failure> {
    let (config, shown) = (&daemon.local.config, program.path.display());
    let cannot = |cause: std::io::Error| {
        Failure::failed(format!("the {name} hook, {shown}, cannot be run: {cause}"))
    };
    // A file, since what the hook leaves running would keep a pipe open.
    let mut output = tempfile::tempfile_in(&daemon.local.state_dir)
        .or_else(|_| tempfile::tempfile())
        .map_err(cannot)?;
    let mut command = Command::new(&program.path);
    command
        .args(&program.arguments)
        .process_group(0)
        .stdin(Stdio::null());
    command
        .stdout(output.try_clone().map_err(cannot)?)
        .stderr(output.try_clone().map_err(cannot)?);
    command.envs([
        ("TWINLOG_NODE", &*daemon.local.name),
        ("TWINLOG_OLD_PRIMARY", old),
        ("TWINLOG_NEW_PRIMARY", new),
    ]);
    let (mut child, began) = (
        command
            .env("TWINLOG_CONFIG", &config.file)
            .spawn()
            .map_err(cannot)?,
        Instant::now(),
    );
    let verdict = loop {
        match child.try_wait().map_err(cannot)? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => break format!("has failed ({status})"),
            None if began.elapsed() < config.hooks.timeout && daemon.require_running().is_ok() => {
                std::thread::sleep(POLL)
            }
            None => {
                let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
                let _ = child.wait();
                break format!(
                    "had not ended after {:.0} s, and was killed",
                    began.elapsed().as_secs_f64()
                );
            }
        }
    };
    let (mut said, end) = (Vec::new(), output.seek(SeekFrom::End(0)).unwrap_or(0));
    let _ = output
        .seek(SeekFrom::Start(end.saturating_sub(QUOTED_BYTES)))
        .and_then(|_| output.take(QUOTED_BYTES).read_to_end(&mut said));
    let said =
        Some(String::from_utf8_lossy(&said).trim().to_owned()).filter(|said| !said.is_empty());
    Err(Failure::failed(format!(
        "the {name} hook, {shown}, {verdict}{}",
        said.map(|said| format!(", saying {said:?}"))
            .unwrap_or_default()
    )))
}

/// Runs the start hook, if this node takes writes and still owes that.
pub(crate) fn start_application(daemon: &Daemon, turn: &mut Turn) -> Result<(), Failure> {
    let (role, name) = (daemon.role(), &daemon.local.name);
    let Some(old) = role.starts_after.as_ref().filter(|_| role.takes_writes()) else {
        return Ok(());
    };
    if let Some(program) = &daemon.local.config.hooks.start {
        daemon.note(format!("running the start hook on {name}"));
        if let Err(failure) = run(daemon, "start", program, old, name) {
            let message = format!(
                "{name} is the primary, but {}. Mend that, and run `twinlog switchover --to {name}` to try it again",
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
