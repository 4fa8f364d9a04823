//! One message on the control socket: a line of JSON.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// Bounds what either side can make the other allocate.
const MAX_LINE_BYTES: u64 = 4 << 20;

pub(super) async fn send(
    stream: &mut (impl AsyncWrite + Unpin),
    value: &impl Serialize,
) -> io::Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

pub(super) async fn receive<T: DeserializeOwned>(
    stream: &mut (impl AsyncBufRead + Unpin),
) -> io::Result<T> {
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
