//! How a command talks to its node's daemon: lines of JSON, over a socket in `state_dir` that only
//! the daemon's user and root can reach. The daemon passes a job on to the node that it is for.

mod client;
mod line;
mod relay;
mod server;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::io::BufReader;
use tokio::net::UnixStream;

pub use self::client::Client;
use self::line::{receive, send};
pub(crate) use self::relay::answer_peer;
pub(crate) use self::server::Server;
use crate::protocol::Job;

const SOCKET: &str = "control.sock";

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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at_once<T>(work: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap()
            .block_on(work)
    }

    proptest! {
            #[test]
            fn any_names_come_back_and_a_line_that_is_cut_is_a_lost_peer(
                nodes in prop::collection::vec("(?s).*", 1..4),
                cut: prop::sample::Index,
            ) {
                let mut sent = Vec::new();
                for node in nodes.clone() {
                    at_once(send(&mut sent, &Request { node, verb: Verb::Status })).unwrap();
                }
    let mut part = &sent[..cut.index(sent.len() + 1)];
    let mut found = Vec::new();
                let lines = part.iter().filter(|&&byte| byte == b'\n').count();
                let error = loop {
                    match at_once(receive::<Request>(&mut part)) {
                        Ok(request) => found.push(request.node),
                        Err(error) => break error,
                    }
                };
                prop_assert_eq!((&found[..], error.kind()), (&nodes[..lines], io::ErrorKind::UnexpectedEof));
            }
        }

    #[test]
    fn a_line_that_is_endless_or_nested_without_end_is_refused() {
        let endless = at_once(receive::<Request>(&mut BufReader::new(tokio::io::repeat(
            b' ',
        ))));
        assert_eq!(
            endless.err().map(|error| error.to_string()).as_deref(),
            Some("a message is longer than 4 MiB")
        );
        let nested = "[".repeat(1 << 20) + "\n";
        assert!(at_once(receive::<serde_json::Value>(&mut nested.as_bytes())).is_err());
    }
}
