//! Programs that a test runs. None outlives the test, even if that is killed.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::until;

pub(crate) fn from_runner(variable: &str) -> PathBuf {
    let path = std::env::var_os(variable);
    path.unwrap_or_else(|| panic!("{variable} is not set; run the tests with tests/run"))
        .into()
}

pub fn binary() -> PathBuf {
    from_runner("TWINLOG_TEST_BINARY")
}

/// The last release, which `tests/run` builds for a thorough run.
pub fn released_binary() -> PathBuf {
    from_runner("TWINLOG_TEST_RELEASED")
}

/// A test program that `tests/run` installs.
pub fn tool(name: &str) -> PathBuf {
    from_runner("TWINLOG_TEST_TOOLS").join(name)
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    command_as(&[], program)
}

/// `identity` is options of `setpriv`.
pub fn command_as(identity: &[&str], program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command
        .args(identity)
        .args(["--pdeathsig", "KILL"])
        .arg(program);
    command
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    command.stdin(Stdio::null());
    command
}

pub fn shell(directory: &Path, script: &str) -> Command {
    let mut shell = command("bash");
    shell
        .args(["-euo", "pipefail", "-c", script])
        .current_dir(directory);
    shell
}

/// Runs a script that must succeed, and returns what it printed.
#[track_caller]
pub fn sh(directory: &Path, script: &str) -> String {
    Outcome::of(&mut shell(directory, script)).exits(0).stdout
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command
            .output()
            .expect("the tests need setpriv, from util-linux");
        Self {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    /// However its lines are wrapped, or its columns padded.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let flat = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
        let said = [&self.stdout, &self.stderr]
            .into_iter()
            .any(|all| flat(all).contains(&flat(text)));
        assert!(
            said,
            "expected {text:?} in:\n{}\n{}",
            self.stdout, self.stderr
        );
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

/// Killed when it is dropped.
pub struct Running(pub Child);

impl Running {
    pub fn start(command: &mut Command) -> Self {
        Self(
            command
                .spawn()
                .expect("the tests need setpriv, from util-linux"),
        )
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id().cast_signed()), signal).unwrap();
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    #[track_caller]
    pub fn finish(mut self) -> Option<i32> {
        until("the process ends", || self.exited()).code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
