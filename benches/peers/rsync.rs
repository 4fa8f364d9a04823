//! rsync's daemon on loopback, and lsyncd feeding it. Neither uses TLS, and lsyncd syncs nothing to disk.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use rig::process::{Outcome, Running, command};
use rig::sandbox::Sandbox;
use rig::until_true;

const URL: &str = "rsync://127.0.0.1/copy/";

pub(crate) struct Receiver {
    pub(crate) tree: PathBuf,
    _daemon: Running,
}

pub(crate) struct Lsyncd {
    pub(crate) tree: PathBuf,
    daemon: Running,
}

impl Receiver {
    pub(crate) fn start(sandbox: &Sandbox) -> Self {
        let tree = sandbox.directory("rsync-copy");
        let config = sandbox.top().join("rsyncd.conf");
        let module = format!(
            "[copy]\npath = {}\nread only = no\nuid = 0\ngid = 0\n",
            tree.display()
        );
        fs::write(
            &config,
            format!("reverse lookup = no\nlog file = /dev/null\n{module}"),
        )
        .unwrap();
        let _daemon = Running::start(
            command("rsync")
                .args(["--daemon", "--no-detach", "--address=127.0.0.1", "--config"])
                .arg(config),
        );
        until_true("rsync listens", || {
            TcpStream::connect("127.0.0.1:873").is_ok()
        });
        Self { tree, _daemon }
    }

    pub(crate) fn take(&self, source: &Path, options: &str) {
        Outcome::of(
            command("rsync")
                .current_dir(source)
                .args([options, ".", URL]),
        )
        .exits(0);
    }
}

impl Lsyncd {
    /// Returns once it has copied what is in its directory.
    pub(crate) fn start(sandbox: &Sandbox, fill: impl FnOnce(&Path)) -> Self {
        let [tree, config, log] = [
            sandbox.directory("lsyncd-tree"),
            sandbox.top().join("lsyncd.lua"),
            sandbox.top().join("lsyncd.log"),
        ];
        fill(&tree);
        let settings = format!("settings {{ nodaemon = true, logfile = {log:?} }}
            sync {{ default.rsync, source = {tree:?}, target = '{URL}', delay = 0, rsync = {{ archive = true }} }}");
        fs::write(&config, settings).unwrap();
        let daemon = Running::start(
            command("lsyncd")
                .arg(config)
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        );
        until_true("lsyncd has started", || {
            fs::read_to_string(&log).is_ok_and(|log| log.contains("finished"))
        });
        Self { tree, daemon }
    }

    /// Whether it runs no rsync.
    pub(crate) fn is_idle(&self) -> bool {
        fs::read(format!("/proc/{0}/task/{0}/children", self.daemon.0.id()))
            .unwrap()
            .is_empty()
    }
}
