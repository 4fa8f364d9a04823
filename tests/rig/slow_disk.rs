//! Makes some of a daemon's calls on some files hang, by way of strace.

use std::fs;
use std::path::{Path, PathBuf};

use crate::process::{Outcome, Running, command, shell};
use crate::{patience, until_true};

/// The calls go on once it is dropped.
pub struct SlowDisk {
    _strace: Running,
    trace: PathBuf,
}

impl SlowDisk {
    /// `calls` are separated by commas. The trace is kept in `scratch`.
    pub fn attach(daemon: u32, calls: &str, files: &[PathBuf], scratch: &Path) -> Self {
        let trace = scratch.join("trace");
        let mut strace = command("strace");
        strace
            .args(["-fqqy", &format!("--attach={daemon}"), "-o"])
            .arg(&trace);
        strace.arg(format!("--trace={calls}"));
        let seconds = 2 * patience().as_secs();
        strace.arg(format!("--inject={calls}:delay_enter={seconds}s"));
        for file in files {
            strace.arg("-P").arg(file);
        }
        let _strace = Running::start(&mut strace);
        until_true("strace is attached to every thread", || {
            let untraced = format!("grep -qsx 'TracerPid:.0' /proc/{daemon}/task/*/status");
            Outcome::of(&mut shell(scratch, &untraced)).code != Some(0)
        });
        Self { _strace, trace }
    }

    /// Whether a call on a file with this name has begun.
    pub fn has_call_on(&self, name: &str) -> bool {
        fs::read_to_string(&self.trace).is_ok_and(|trace| trace.contains(name))
    }
}
