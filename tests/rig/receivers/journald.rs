//! A systemd-journald that belongs to one test.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::disk::memory_disk;
use crate::process::{Outcome, Running, command, sh};
use crate::sandbox::Sandbox;
use crate::{until, until_true};

const PROGRAM: &str = "/lib/systemd/systemd-journald";
const SOCKETS: &str = "/run/systemd/journal";

pub struct Journald(Running);

impl Journald {
    pub fn start(sandbox: &Sandbox) -> Self {
        assert!(
            Path::new(PROGRAM).exists(),
            "this test needs {PROGRAM}, from Debian's systemd"
        );
        for directory in ["/run", "/var/log"] {
            memory_disk(Path::new(directory), 128);
        }
        // A container may have none.
        sh(
            sandbox.top(),
            "echo 0123456789abcdef0123456789abcdef >id; mount --bind id /etc/machine-id",
        );
        fs::create_dir_all("/run/systemd/journald.conf.d").unwrap();
        let settings = "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\nForwardToWall=no\n";
        fs::write("/run/systemd/journald.conf.d/test.conf", settings).unwrap();
        let mut journald = command(PROGRAM);
        let process = Running::start(
            journald
                .env("SYSTEMD_LOG_TARGET", "null")
                .stderr(Stdio::null()),
        );
        until_true("journald listens", || {
            ["socket", "stdout"]
                .iter()
                .all(|name| Path::new(SOCKETS).join(name).exists())
        });
        Self(process)
    }

    /// It stands still, with its queue full.
    pub fn freeze(&self) {
        self.0.signal(Signal::SIGSTOP);
        let stat = format!("/proc/{}/stat", self.0.0.id());
        until_true("journald has stopped", || {
            fs::read_to_string(&stat).unwrap().contains(") T ")
        });
        // Each sender has a bound of its own too.
        let takes_one = || {
            let socket = UnixDatagram::unbound().unwrap();
            socket.set_nonblocking(true).unwrap();
            socket
                .send_to(b"MESSAGE=filler\n", Path::new(SOCKETS).join("socket"))
                .is_ok()
        };
        while takes_one() {}
    }

    pub fn thaw(&self) {
        self.0.signal(Signal::SIGCONT);
    }

    /// Those that match arguments of `journalctl`, oldest first.
    pub fn entries(&self, matches: &[&str]) -> Vec<Value> {
        let found = Outcome::of(command("journalctl").args(["-qo", "json"]).args(matches));
        found
            .stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[track_caller]
    pub fn until(&self, matches: &[&str]) -> Value {
        until(&format!("the journal has {matches:?}"), || {
            self.entries(matches).into_iter().next()
        })
    }
}
