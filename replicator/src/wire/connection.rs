//! One authenticated connection.
//!
//! A task for each direction keeps heartbeats flowing whatever the connection's user is doing, so
//! a peer that is merely busy is never taken for a dead one.

use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::{Key, LinkError, Message, key};
use crate::state_file::{decode, encode};

const MAGIC: &[u8; 8] = b"twinlog\n";
/// The oldest and newest protocol versions that this release speaks.
const VERSIONS: (u16, u16) = (2, 2);
/// A frame and its wrapping. Bounds what a peer can make this node allocate.
const MAX_MESSAGE_BYTES: usize = twinlog_journal::MAX_FRAME_BYTES + 64;
/// Messages that may wait in each direction.
const QUEUE: usize = 16;
const HEARTBEAT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(8);

pub(crate) struct Connection {
    pub(crate) incoming: Incoming,
    pub(crate) outgoing: Outgoing,
    /// Dropping these closes the socket.
    _tasks: JoinSet<()>,
}

pub(crate) struct Incoming(mpsc::Receiver<Result<Message, LinkError>>);

pub(crate) struct Outgoing(mpsc::Sender<Vec<u8>>);

impl Connection {
    pub(crate) async fn dial(address: &str, key: &Key) -> Result<Self, LinkError> {
        promptly(async {
            let socket = TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            let name = ServerName::try_from(key::NAME).expect("the name is a constant");
            let connector = TlsConnector::from(key.client.clone());
            Self::greet(connector.connect(name, socket).await?.into()).await
        })
        .await
    }

    pub(crate) async fn accept(socket: TcpStream, key: &Key) -> Result<Self, LinkError> {
        promptly(async {
            socket.set_nodelay(true)?;
            let acceptor = TlsAcceptor::from(key.server.clone());
            Self::greet(acceptor.accept(socket).await?.into()).await
        })
        .await
    }

    /// This exchange is the same in every release, so that any two can name their mismatch.
    async fn greet(mut stream: TlsStream<TcpStream>) -> Result<Self, LinkError> {
        let greeting = [
            &MAGIC[..],
            &VERSIONS.0.to_le_bytes(),
            &VERSIONS.1.to_le_bytes(),
        ];
        stream.write_all(&greeting.concat()).await?;
        stream.flush().await?;
        let mut magic = [0; MAGIC.len()];
        stream.read_exact(&mut magic).await?;
        if magic != *MAGIC {
            return Err(LinkError::Foreign("its greeting is wrong".into()));
        }
        let theirs = (stream.read_u16_le().await?, stream.read_u16_le().await?);
        if theirs.0.max(VERSIONS.0) > theirs.1.min(VERSIONS.1) {
            let ours = VERSIONS;
            return Err(LinkError::Version { ours, theirs });
        }

        let (reader, writer) = tokio::io::split(stream);
        let (received, incoming) = mpsc::channel(QUEUE);
        let (outgoing, to_send) = mpsc::channel(QUEUE);
        let mut tasks = JoinSet::new();
        tasks.spawn(async move {
            let mut reading = std::pin::pin!(read_messages(reader, &received));
            // A failed write leaves the reader to find the reason, after the peer's last words.
            let error = tokio::select! {
                error = &mut reading => error,
                _ = write_messages(writer, to_send) => reading.await,
            };
            let _ = received.send(Err(error)).await;
        });
        Ok(Self {
            incoming: Incoming(incoming),
            outgoing: Outgoing(outgoing),
            _tasks: tasks,
        })
    }

    pub(crate) async fn send(&self, message: &Message) -> Result<(), LinkError> {
        self.outgoing.send(message).await
    }

    pub(crate) async fn receive(&mut self) -> Result<Message, LinkError> {
        self.incoming.receive().await
    }

    /// Sends a last message, and keeps the socket open until the peer has gone.
    pub(crate) async fn finish(mut self, message: &Message) {
        if self.send(message).await.is_ok() {
            while self.receive().await.is_ok() {}
        }
    }
}

impl Outgoing {
    pub(crate) async fn send(&self, message: &Message) -> Result<(), LinkError> {
        let sent = self.0.send(encode(message)).await;
        sent.map_err(|_| LinkError::Closed)
    }
}

impl Incoming {
    /// Cancel-safe.
    pub(crate) async fn receive(&mut self) -> Result<Message, LinkError> {
        self.0.recv().await.unwrap_or(Err(LinkError::Closed))
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.0.is_closed()
    }

    /// A message that has already arrived.
    pub(crate) fn ready(&mut self) -> Option<Result<Message, LinkError>> {
        self.0.try_recv().ok()
    }
}

async fn promptly<T>(work: impl Future<Output = Result<T, LinkError>>) -> Result<T, LinkError> {
    let finished = timeout(SILENCE, work).await;
    finished.unwrap_or(Err(LinkError::Silent(SILENCE.as_secs())))
}

async fn read_messages(
    mut reader: impl AsyncRead + Unpin,
    received: &mpsc::Sender<Result<Message, LinkError>>,
) -> LinkError {
    loop {
        match read_message(&mut reader).await {
            Ok(Message::Heartbeat) => {}
            Ok(Message::Refused(refusal)) => return LinkError::Refused(refusal),
            Ok(Message::Failed(reason)) => return LinkError::Failed(reason),
            Ok(message) => drop(received.send(Ok(message)).await),
            Err(error) => return error,
        }
    }
}

/// The time limit is on each read, so that a large message may cross a slow link.
pub(crate) async fn read_message(
    reader: &mut (impl AsyncRead + Unpin),
) -> Result<Message, LinkError> {
    let bytes = promptly(async { Ok(reader.read_u32_le().await?) }).await? as usize;
    if bytes > MAX_MESSAGE_BYTES {
        let limit = MAX_MESSAGE_BYTES;
        return Err(LinkError::Oversized { bytes, limit });
    }
    let mut body = Vec::with_capacity(bytes);
    let mut rest = reader.take(bytes as u64);
    while body.len() < bytes {
        if promptly(async { Ok(rest.read_buf(&mut body).await?) }).await? == 0 {
            return Err(LinkError::Closed);
        }
    }
    decode(&body).ok_or(LinkError::Unexpected)
}

async fn write_messages(
    writer: impl AsyncWrite + Unpin,
    mut to_send: mpsc::Receiver<Vec<u8>>,
) -> std::io::Result<()> {
    let mut writer = tokio::io::BufWriter::new(writer);
    loop {
        let body = match timeout(HEARTBEAT, to_send.recv()).await {
            Ok(Some(body)) => body,
            Ok(None) => return Ok(()),
            Err(_idle) => encode(&Message::Heartbeat),
        };
        writer.write_u32_le(body.len() as u32).await?;
        writer.write_all(&body).await?;
        if to_send.is_empty() {
            writer.flush().await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(length: u32, body: &[u8]) -> Result<Message, LinkError> {
        let bytes = [&length.to_le_bytes(), body].concat();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build();
        runtime.unwrap().block_on(read_message(&mut &bytes[..]))
    }

    proptest! {
        #[test]
        fn a_message_is_read_whole_or_not_at_all(content: Vec<u8>, cut: prop::sample::Index) {
            let body = encode(&Message::Store(content.clone().into()));
            let length = body.len() as u32;
            let whole = read(length, &body);
            prop_assert!(matches!(whole, Ok(Message::Store(found)) if found == content));
            let part = read(length, &body[..cut.index(body.len())]);
            prop_assert!(matches!(part, Err(LinkError::Closed)));
        }

        #[test]
        fn any_body_is_refused_or_holds_no_more_than_was_sent(kind in 0..16u8, rest: Vec<u8>) {
            let body = [&[kind], &rest[..]].concat();
            match read(body.len() as u32, &body) {
                Ok(message) => prop_assert!(encode(&message).len() <= body.len()),
                Err(error) => prop_assert!(matches!(error, LinkError::Unexpected)),
            }
        }

        #[test]
        fn a_length_past_the_limit_is_refused_before_its_body(length in MAX_MESSAGE_BYTES as u32 + 1..) {
            let is_refused = matches!(read(length, &[]), Err(LinkError::Oversized { .. }));
            prop_assert!(is_refused);
        }
    }
}
