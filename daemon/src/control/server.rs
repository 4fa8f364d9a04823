//! The daemon's end of the control socket.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use tokio::io::AsyncReadExt;
use tokio::net::UnixListener;
use tokio::sync::mpsc;
use twinlog_problems::{Context, Failure};
use twinlog_replicator::Group;

use super::{Request, SOCKET, SocketPath, Stream, Verb, receive, relay, send};
use crate::Daemon;
use crate::protocol::{Job, Reply};
use crate::status::Status;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) struct Server {
    listener: UnixListener,
    socket: SocketPath,
}

impl Server {
    /// The caller must have locked `state_dir`. Commands queue up until `serve` is called.
    pub(crate) fn bind(state_dir: &Path) -> Result<Self, Failure> {
        let bind = || {
            let socket = SocketPath::new(state_dir)?;
            // A killed daemon leaves one behind. If it cannot be removed, binding says why.
            let _ = fs::remove_file(socket.get());
            let listener = UnixListener::bind(socket.get())?;
            fs::set_permissions(socket.get(), PermissionsExt::from_mode(0o600))?;
            io::Result::Ok(Self { listener, socket })
        };
        bind().context("listen on", &state_dir.join(SOCKET))
    }

    /// Runs until it is dropped.
    pub(crate) async fn serve(self, daemon: Arc<Daemon>) {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => {
                    let daemon = Arc::clone(&daemon);
                    // A caller that has gone needs no answer.
                    tokio::spawn(daemon.answer(Stream::new(stream)));
                }
                Err(error) => {
                    tracing::warn!("cannot accept a command: {error}");
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.socket.get());
    }
}

impl Daemon {
    async fn answer(self: Arc<Self>, mut stream: Stream) -> io::Result<()> {
        let verb = match self.check(receive(&mut stream).await) {
            Ok(verb) => verb,
            Err(failure) => return send(&mut stream, &Err::<(), _>(failure)).await,
        };
        let done = match verb {
            Verb::Status => return send(&mut stream, &Ok::<_, Failure>(Status::of(&self))).await,
            Verb::Job { on, job } => {
                send(&mut stream, &Ok::<_, Failure>(())).await?;
                return self.run_job(on, job, stream).await;
            }
            Verb::Wait { group } => tokio::select! {
                waited = self.wait(group.as_deref()) => waited,
                _gone = stream.read_u8() => return Ok(()),
            },
            Verb::SetPaused { group, paused } => {
                let done = self.set_paused(group.as_deref(), paused).await;
                return send(&mut stream, &done).await;
            }
        };
        send(&mut stream, &done).await
    }

    fn check(&self, request: io::Result<Request>) -> Result<Verb, Failure> {
        let name = &self.local.name;
        match request {
            Ok(request) if request.node == *name => Ok(request.verb),
            Ok(Request { node, .. }) => Err(Failure::usage(format!(
                "the daemon that runs here is {name}, not {node}; run this on {node}, \
                 or give each node on this machine its own state_dir"
            ))),
            Err(cause) => Err(Failure::failed(format!(
                "the daemon does not understand this command ({cause}); \
                 if twinlog was upgraded, restart the daemon"
            ))),
        }
    }

    async fn run_job(self: Arc<Self>, on: String, job: Job, mut stream: Stream) -> io::Result<()> {
        let (replies, mut to_send) = mpsc::channel::<Reply>(4);
        tokio::task::spawn_blocking(move || {
            relay::run_on(&self, &on, &job, &mut |reply| {
                replies.blocking_send(reply).is_ok()
            })
        });
        while let Some(reply) = to_send.recv().await {
            send(&mut stream, &reply).await?;
        }
        Ok(())
    }

    /// It begins again whenever the node's role changes.
    async fn wait(&self, group: Option<&str>) -> Result<(), Failure> {
        loop {
            let active = self.until_active().await;
            let waiting = async {
                for group in active.choose(group)? {
                    group.wait().await;
                }
                Ok(())
            };
            if let Some(waited) = active.node.during(waiting).await {
                return waited;
            }
            drop(active);
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }

    /// Returns a warning for each group whose stores have not stopped together.
    async fn set_paused(&self, group: Option<&str>, paused: bool) -> Result<Vec<String>, Failure> {
        let active = self.require_active()?;
        let mut warnings = Vec::new();
        for group in active.choose(group)? {
            match group {
                Group::Backup(backup) if !paused => backup.resume()?,
                Group::Backup(backup) => warnings.extend(backup.pause().await?.map(|obstacle| {
                    format!(
                        "the files and tables of {} have not stopped at one position: {obstacle}",
                        backup.name()
                    )
                })),
                Group::Primary(_) => {
                    return Err(Failure::usage(format!(
                        "{} is the primary, and applies nothing; run this on a backup",
                        self.local.name
                    )));
                }
            }
        }
        Ok(warnings)
    }
}
