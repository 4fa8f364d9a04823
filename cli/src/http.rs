//! `/primary` and `/health`, for load balancers. Each connection gets one answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::daemon::Daemon;
use crate::status::Status;

/// These bound what a caller, who needs no key, can tie up.
const CALLERS_AT_ONCE: usize = 128;
const REQUEST_BYTES: usize = 8 << 10;
const MOST_HEADERS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(2);

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Runs until it is dropped.
pub(crate) async fn serve(listener: TcpListener, daemon: Arc<Daemon>) {
    let callers = Arc::new(Semaphore::new(CALLERS_AT_ONCE));
    while let Ok(permit) = Arc::clone(&callers).acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        let daemon = Arc::clone(&daemon);
        tokio::spawn(async move {
            // A caller that has gone needs no answer.
            let _ = tokio::time::timeout(PATIENCE, answer(socket, &daemon)).await;
            drop(permit);
        });
    }
}

/// The method and the path, or `None` for what is not a request.
async fn read_request(socket: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut limited) = (Vec::new(), socket.take(REQUEST_BYTES as u64));
    while limited.read_buf(&mut bytes).await? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                return Ok(request
                    .method
                    .map(String::from)
                    .zip(request.path.map(String::from)));
            }
            Err(_) => break,
        }
    }
    Ok(None)
}

async fn answer(mut socket: TcpStream, daemon: &Daemon) -> io::Result<()> {
    let request = read_request(&mut socket).await?;
    let request = request
        .as_ref()
        .map(|(method, target)| (&**method, target.split('?').next().unwrap_or_default()));
    let verdict = |holds: fn(&Status) -> bool| {
        let status = Status::of(daemon);
        (
            if holds(&status) {
                "200 OK"
            } else {
                "503 Service Unavailable"
            },
            status.summary(),
        )
    };
    let (code, body) = match request {
        None => (
            "400 Bad Request",
            json!({ "error": "this is not an HTTP request" }),
        ),
        Some(("GET" | "HEAD" | "OPTIONS", "/primary")) => verdict(Status::takes_writes),
        Some(("GET" | "HEAD" | "OPTIONS", "/health")) => verdict(|status| !status.has_failed()),
        Some((_, "/primary" | "/health")) => {
            ("405 Method Not Allowed", json!({ "error": "use GET" }))
        }
        Some(_) => (
            "404 Not Found",
            json!({ "error": "the routes are /primary and /health" }),
        ),
    };
    let body = format!("{body}\n");
    let sent = if matches!(request, Some(("HEAD", _))) {
        ""
    } else {
        &body
    };
    let answer = format!(
        "HTTP/1.1 {code}\r\nContent-Type: application/json\r\nContent-Length: {}\r\nAllow: GET, HEAD, OPTIONS\r\n\
         Cache-Control: no-store\r\nConnection: close\r\n\r\n{sent}",
        body.len()
    );
    socket.write_all(answer.as_bytes()).await?;
    socket.shutdown().await
}
