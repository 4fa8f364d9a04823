//! Two real daemons on loopback, with all their files in one scratch folder.

use std::fs::{self, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use twinlog_config::{Config, LocalNode};
use twinlog_daemon::{Client, writes_flag};
use twinlog_files::remove_mounts;
use twinlog_problems::{Context, Failure};

use super::servers::Servers;
use super::{child, scratch_folder};
use crate::commands::init::{self, NodeAddress};
use crate::commands::status::text;
use crate::offline::DATABASE_SYNTAX;

const WINDOW: &str = "1h";
const START_POLL: Duration = Duration::from_millis(10);

pub(super) struct Pair {
    pub(super) primary: Member,
    pub(super) backup: Member,
    pub(super) takes_snapshots: bool,
    pub(super) scratch: TempDir,
}

pub(super) struct Member {
    pub(super) local: LocalNode,
    pub(super) tree: PathBuf,
    log: PathBuf,
    daemon: Option<Child>,
}

impl Pair {
    pub(super) fn lay_out(servers: Option<&Servers>) -> Result<Self, Failure> {
        let scratch = scratch_folder()?;
        let top = scratch.path();
        let names = ["alpha", "beta"];
        let ports = names.map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
        let node = |index: usize| {
            let port = ports[index].as_ref().ok();
            let address = port.and_then(|port| port.local_addr().ok());
            let address = address.ok_or(Failure::failed("cannot listen on 127.0.0.1"))?;
            let name = names[index].to_owned();
            let address = address.to_string();
            Ok::<_, Failure>(NodeAddress { name, address })
        };
        let each = |suffix| names.map(|name| format!("{name}={}/{name}{suffix}", top.display()));
        let args = init::Args {
            restore_window: Some(WINDOW.into()),
            primary: Some(node(0)?),
            backup: vec![node(1)?],
            path: each("").into(),
            state_dir: each("-state").into(),
            postgres: servers
                .iter()
                .flat_map(|both| names.iter().zip([&both.primary, &both.backup]))
                .map(|(name, server)| format!("{name}={}", server.connection_string()))
                .collect(),
            group: "demo".into(),
        };
        let file = init::write(&args, &top.join("twinlog.toml"))?.file;
        // Or else the daemon might repair the damage before the audit could show it.
        add_to_group(&file, "auto_repair = false")?;
        // The damage that the demo does must not page anyone.
        let text = fs::read_to_string(&file).context("read", &file)?;
        fs::write(&file, format!("alerts.journald = false\n{text}")).context("write", &file)?;
        let member = |name| {
            let tree = top.join(name);
            fs::create_dir(&tree).context("create", &tree)?;
            Ok::<_, Failure>(Member {
                local: Config::load(&file, DATABASE_SYNTAX)?.into_local(Some(name))?,
                log: tree.with_extension("log"),
                daemon: None,
                tree,
            })
        };
        Ok(Self {
            primary: member(names[0])?,
            backup: member(names[1])?,
            takes_snapshots: false,
            scratch,
        })
    }

    /// Falls back to snapshots for a user who cannot mount, and then gives the reason.
    pub(super) async fn start(&mut self) -> Result<Option<String>, Failure> {
        let reason = match self.primary.start().await {
            Err(failure) if failure.message.contains("FUSE") => {
                failure.message.lines().last().map(String::from)
            }
            started => started.map(|()| None)?,
        };
        if reason.is_some() {
            let lines = "capture = \"snapshot\"\nrefresh_every = \"1h\"";
            let file = &self.primary.local.config.file;
            let text = fs::read_to_string(file).context("read", file)?;
            // Snapshots leave no journal to go back by.
            fs::write(
                file,
                text.replace(&format!("restore_window = \"{WINDOW}\""), lines),
            )
            .context("write", file)?;
            self.takes_snapshots = true;
            self.primary.start().await?;
        }
        self.backup.start().await.map(|()| reason)
    }

    /// Returns once the backup has all that was written, however long a large tree takes.
    pub(super) async fn catch_up(&mut self) -> Result<(), Failure> {
        let client = Client(&self.primary.local);
        let failed = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                match client.status().await {
                    Ok(status) if !status.is_stuck() => {}
                    Ok(status) => return Failure::failed(text::plain(&status)),
                    Err(failure) => return failure,
                }
            }
        };
        tokio::select! {
            waited = client.wait(None) => waited,
            failure = failed => Err(failure),
            failure = self.backup.until_exit() => Err(failure),
        }
    }

    pub(super) async fn remove(mut self) -> Result<(), Failure> {
        let stopped = self.primary.stop().await.and(self.backup.stop().await);
        let top = self.scratch.keep();
        // A copy of the user's tree may have directories that are closed even to their owner.
        let removed = fs::remove_dir_all(&top).or_else(|_| {
            open_directories(&top)?;
            fs::remove_dir_all(&top)
        });
        stopped.and(removed.context("remove", &top))
    }
}

fn add_to_group(file: &Path, lines: &str) -> Result<(), Failure> {
    let text = fs::read_to_string(file).context("read", file)?;
    fs::write(file, format!("{text}{lines}\n")).context("write", file)
}

fn open_directories(directory: &Path) -> io::Result<()> {
    fs::set_permissions(directory, PermissionsExt::from_mode(0o700))?;
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            open_directories(&entry.path())?;
        }
    }
    Ok(())
}

impl Member {
    /// Returns once its mount is in place.
    pub(super) async fn start(&mut self) -> Result<(), Failure> {
        let spawned = self.spawn();
        self.daemon = Some(spawned.context("start a daemon for", &self.tree)?);
        while Client(&self.local).status().await.is_err() {
            if let Ok(failure) = timeout(START_POLL, self.until_exit()).await {
                return Err(failure);
            }
        }
        Ok(())
    }

    fn spawn(&self) -> io::Result<Child> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["run", "--node", &self.local.name, "--config"]);
        command.arg(&self.local.config.file);
        command.stderr(File::create(&self.log)?);
        child::spawn(&mut command, Signal::SIGTERM)
    }

    async fn until_exit(&mut self) -> Failure {
        if let Some(daemon) = &mut self.daemon {
            let _ = daemon.wait().await;
        }
        let log = fs::read(&self.log).unwrap_or_default();
        let name = &self.local.name;
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end();
        Failure::failed(format!("the daemon of {name} has stopped:\n{log}"))
    }

    pub(super) async fn kill(&mut self) -> Result<(), Failure> {
        if let Some(daemon) = &mut self.daemon {
            let killed = daemon.kill().await;
            killed.context("kill the daemon of", &self.tree)?;
        }
        Ok(())
    }

    /// Leaves nothing of it on the machine but its files.
    async fn stop(&mut self) -> Result<(), Failure> {
        if let Some(daemon) = &mut self.daemon {
            child::stop(daemon, Signal::SIGTERM)
                .await
                .context("stop the daemon of", &self.tree)?;
        }
        writes_flag::forget(&self.local.config.file, Some(&self.local.name));
        for (group, _) in self.local.groups() {
            remove_mounts(&self.tree, &self.local.group_directory(group))
                .map_err(twinlog_replicator::Error::from)?;
        }
        Ok(())
    }
}
