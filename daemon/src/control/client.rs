//! A command's end of the control socket.

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use twinlog_config::LocalNode;
use twinlog_problems::{Exit, Failure};

use super::{Request, SocketPath, Stream, Verb, receive, send};
use crate::protocol::{Job, Progress, Reply, Work};
use crate::status::Status;

const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECT: Duration = Duration::from_millis(25);

pub struct Client<'a>(pub &'a LocalNode);

impl Client<'_> {
    pub async fn status(&self) -> Result<Status, Failure> {
        let answer = timeout(STATUS_TIMEOUT, self.ask(Verb::Status)).await;
        let answer = answer.unwrap_or(Err(io::ErrorKind::TimedOut.into()));
        answer.map_err(|cause| self.unreachable(&cause))?
    }

    pub async fn is_running(&self) -> bool {
        !self
            .open(Verb::Status)
            .await
            .is_err_and(|cause| is_absent(&cause))
    }

    /// Has no time limit. It outlasts a daemon that has yet to start, or that restarts.
    pub async fn wait(&self, group: Option<&str>) -> Result<(), Failure> {
        loop {
            let group = group.map(String::from);
            match self.ask(Verb::Wait { group }).await {
                Err(cause) if is_absent(&cause) => sleep(RECONNECT).await,
                answer => return answer.map_err(|cause| self.unreachable(&cause))?,
            }
        }
    }

    /// Returns warnings.
    pub async fn set_paused(
        &self,
        group: Option<&str>,
        paused: bool,
    ) -> Result<Vec<String>, Failure> {
        // Apply may take long to come to rest, but a daemon that is stuck must not look like that.
        self.status().await?;
        let group = group.map(String::from);
        let answer = self.ask(Verb::SetPaused { group, paused }).await;
        answer.map_err(|cause| self.unreachable(&cause))?
    }

    /// Adds the job's results to `items`, also if it then fails.
    pub async fn run<T: DeserializeOwned>(
        &self,
        on: &str,
        job: Job,
        items: &mut Vec<T>,
        progress: impl Fn(Progress),
    ) -> Result<(), Failure> {
        let run = async {
            let mut stream = self
                .open(Verb::Job {
                    on: on.to_owned(),
                    job,
                })
                .await?;
            if let Err(failure) = receive::<Result<(), Failure>>(&mut stream).await? {
                return Ok(Err(failure));
            }
            loop {
                match receive(&mut stream).await? {
                    Reply::Progress(news) => progress(news),
                    Reply::Part(part) => items.append(&mut serde_json::from_value(part.into())?),
                    Reply::Done(outcome) => {
                        return Ok(outcome.map_err(|failure| failure.because(on)));
                    }
                }
            }
        };
        run.await.map_err(|cause| self.unreachable(&cause))?
    }

    /// For work that is answered with one item.
    pub async fn request<T: DeserializeOwned>(
        &self,
        on: &str,
        work: Work,
        progress: impl Fn(Progress),
    ) -> Result<T, Failure> {
        let mut items = Vec::new();
        self.run(on, Job { group: None, work }, &mut items, progress)
            .await?;
        items
            .pop()
            .ok_or_else(|| Failure::failed(format!("{on} has given no answer")))
    }

    async fn open(&self, verb: Verb) -> io::Result<Stream> {
        let socket = SocketPath::new(&self.0.state_dir)?;
        let mut stream = Stream::new(UnixStream::connect(socket.get()).await?);
        let node = self.0.name.clone();
        send(&mut stream, &Request { node, verb }).await?;
        Ok(stream)
    }

    async fn ask<T: DeserializeOwned>(&self, verb: Verb) -> io::Result<Result<T, Failure>> {
        receive(&mut self.open(verb).await?).await
    }

    fn unreachable(&self, cause: &io::Error) -> Failure {
        let name = &self.0.name;
        let state_dir = self.0.state_dir.display();
        let finding = match cause.kind() {
            _ if is_absent(cause) => {
                format!(
                    "is not running (state_dir {state_dir}); start its unit, as with `systemctl start \
                     twinlog`, or without one run `twinlog run --node {name}`"
                )
            }
            io::ErrorKind::PermissionDenied => {
                format!(
                    "is out of this user's reach; run this as root, or as the owner of {state_dir}"
                )
            }
            io::ErrorKind::TimedOut => format!(
                "has not answered for {STATUS_TIMEOUT:?}: it is still starting, or is stuck; see \
                 its log"
            ),
            _ => format!("cannot be reached through {state_dir}: {cause}"),
        };
        Failure::new(Exit::Unreachable, format!("the daemon of {name} {finding}"))
    }
}

fn is_absent(cause: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound, UnexpectedEof};
    matches!(
        cause.kind(),
        NotFound | ConnectionRefused | ConnectionReset | BrokenPipe | UnexpectedEof
    )
}
