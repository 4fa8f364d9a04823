//! How a command talks to its node's daemon: lines of JSON, over a socket in `state_dir` that only
//! the daemon's user and root can reach. The daemon passes a job on to the node that it is for.

mod client;
mod relay;
mod server;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

pub(crate) use self::client::Client;
pub(crate) use self::relay::{answer_peer, call, run_on};
pub(crate) use self::server::Server;
use crate::jobs::Job;

const SOCKET: &str = "control.sock";
/// Bounds what either side can make the other allocate.
const MAX_LINE_BYTES: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
struct Request {
    /// The node that the caller means. Two nodes on one machine might share a `state_dir`.
    node: String,
    verb: Verb,
}

#[derive(Serialize, Deserialize)]
enum Verb {
    Status,
    Wait { group: Option<String> },
    SetPaused { group: Option<String>, paused: bool },
    Job { on: String, job: Job },
}

/// A short path to the socket, since an address holds only 107 bytes and `state_dir` may be longer.
struct SocketPath {
    directory: File,
}

impl SocketPath {
    fn new(state_dir: &Path) -> io::Result<Self> {
        File::open(state_dir).map(|directory| Self { directory })
    }

    fn get(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{SOCKET}", self.directory.as_raw_fd()).into()
    }
}

type Stream = BufReader<UnixStream>;

async fn send(stream: &mut Stream, value: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncBufRead + Unpin)) -> io::Result<T> {
    let mut line = Vec::new();
    let mut reader = stream.take(MAX_LINE_BYTES);
    reader.read_until(b'\n', &mut line).await?;
    if line.last() != Some(&b'\n') {
        return Err(match reader.limit() {
            0 => io::Error::other(format!(
                "a message is longer than {} MiB",
                MAX_LINE_BYTES >> 20
            )),
            _ => io::ErrorKind::UnexpectedEof.into(),
        });
    }
    Ok(serde_json::from_slice(&line)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_line_that_is_cut_is_a_lost_peer_and_an_endless_one_is_refused() {
        let line = b"{\"node\":\"alpha\",\"verb\":\"Status\"}\n";
        assert!(receive::<Request>(&mut &line[..]).await.is_ok());
        for length in 0..line.len() {
            let cut = receive::<Request>(&mut &line[..length]).await;
            assert_eq!(
                cut.err().map(|error| error.kind()),
                Some(io::ErrorKind::UnexpectedEof)
            );
        }
        let endless = receive::<Request>(&mut BufReader::new(tokio::io::repeat(b' '))).await;
        assert_eq!(
            endless.err().map(|error| error.to_string()).as_deref(),
            Some("a message is longer than 4 MiB")
        );
    }
}
