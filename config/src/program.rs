//! Runs one of the operator's programs, for a limited time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::prctl;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::{LocalNode, Program};

const POLL: Duration = Duration::from_millis(2);
/// How much of a failed program's output is quoted.
const QUOTED_BYTES: u64 = 600;

pub struct Run<'a> {
    /// What messages call the program.
    pub title: &'a str,
    /// Beside `TWINLOG_NODE` and `TWINLOG_CONFIG`.
    pub variables: &'a [(&'a str, &'a str)],
    pub input: &'a [u8],
    pub timeout: Duration,
    /// Polled while the program runs. Once it is true, the program is killed.
    pub is_called_off: &'a dyn Fn() -> bool,
}

impl Run<'_> {
    /// Blocks. A program that outlasts its time is killed, with its process group.
    pub fn of(&self, program: &Program, local: &LocalNode) -> Result<(), String> {
        let fault = match self.fault(program, local) {
            Ok(None) => return Ok(()),
            Ok(Some(fault)) => fault,
            Err(cause) => format!("cannot be run: {cause}"),
        };
        let path = program.path.display();
        Err(format!("{}, {path}, {fault}", self.title))
    }

    fn fault(&self, program: &Program, local: &LocalNode) -> io::Result<Option<String>> {
        // Files, since a pipe would block on what is not read, and be kept open by what the program
        // leaves running. Neither may depend on free disk space.
        let input = memory_file()?;
        input.write_all_at(self.input, 0)?;
        let output = tempfile::tempfile_in(&local.state_dir)
            .or_else(|_| tempfile::tempfile())
            .or_else(|_| memory_file())?;
        let mut command = Command::new(&program.path);
        end_with_this_thread(&mut command);
        let mut child = command
            .args(&program.arguments)
            .env("TWINLOG_NODE", &local.name)
            .env("TWINLOG_CONFIG", &local.config.file)
            .envs(self.variables.iter().copied())
            .process_group(0)
            .stdin(input)
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        let began = Instant::now();
        let verdict = loop {
            match child.try_wait()? {
                Some(status) if status.success() => return Ok(None),
                Some(status) => break format!("has failed ({status})"),
                None if began.elapsed() < self.timeout && !(self.is_called_off)() => {
                    std::thread::sleep(POLL)
                }
                None => {
                    let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
                    let _ = child.wait();
                    let seconds = began.elapsed().as_secs_f64();
                    break format!("had not ended after {seconds:.0} s, and was killed");
                }
            }
        };
        Ok(Some(match output_tail(output).unwrap_or_default() {
            tail if tail.is_empty() => verdict,
            tail => format!("{verdict}, saying {tail:?}"),
        }))
    }
}

/// A hook that outlived its daemon could undo what the next one does.
#[expect(
    unsafe_code,
    reason = "the signal can only be asked for between fork and exec"
)]
fn end_with_this_thread(command: &mut Command) {
    // SAFETY: it is one system call, which takes no lock and allocates nothing.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("twinlog", MFdFlags::MFD_CLOEXEC)?.into())
}

fn output_tail(mut output: File) -> io::Result<String> {
    let mut tail = Vec::new();
    let end = output.seek(SeekFrom::End(0))?;
    output.seek(SeekFrom::Start(end.saturating_sub(QUOTED_BYTES)))?;
    output.take(QUOTED_BYTES).read_to_end(&mut tail)?;
    Ok(String::from_utf8_lossy(&tail).trim().to_owned())
}
