//! The demo's long-lived children.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::{Child, Command};
use tokio::time::timeout;

const STOP_TIMEOUT: Duration = Duration::from_secs(30);

/// In a process group of its own, so that Ctrl-C reaches only the demo, which then stops it. It
/// gets `stop` if the demo is killed.
#[expect(unsafe_code, reason = "only pre_exec can tie a child to its parent")]
pub(super) fn spawn(command: &mut Command, stop: Signal) -> io::Result<Child> {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .process_group(0);
    let stop_with_parent = move || Ok(nix::sys::prctl::set_pdeathsig(stop)?);
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(stop_with_parent) }.spawn()
}

pub(super) async fn stop(child: &mut Child, signal: Signal) -> io::Result<()> {
    let Some(pid) = child.id() else {
        return Ok(());
    };
    kill(Pid::from_raw(pid.cast_signed()), signal)?;
    match timeout(STOP_TIMEOUT, child.wait()).await {
        Ok(exited) => exited.map(drop),
        Err(_) => child.kill().await,
    }
}
