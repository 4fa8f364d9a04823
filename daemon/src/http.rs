//! `/primary` and `/health` for load balancers, and `/metrics` for Prometheus. Each connection gets one answer.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::status::Status;
use crate::{Daemon, metrics};

/// These bound what a caller, who needs no key, can tie up.
const CALLERS_AT_ONCE: usize = 128;
const REQUEST_BYTES: usize = 8 << 10;
const MOST_HEADERS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(2);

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
            let _ = tokio::time::timeout(TIMEOUT, answer(socket, daemon)).await;
            drop(permit);
        });
    }
}

/// The method and the path, or `None` for what is not a request.
async fn read_request(socket: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let mut bytes = Vec::new();
    let mut limited = socket.take(REQUEST_BYTES as u64);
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

struct Answer {
    code: &'static str,
    content_type: &'static str,
    body: String,
}

impl Answer {
    fn json(code: &'static str, body: &serde_json::Value) -> Self {
        Self {
            code,
            content_type: "application/json",
            body: format!("{body}\n"),
        }
    }

    fn error(code: &'static str, message: &str) -> Self {
        Self::json(code, &json!({ "error": message }))
    }

    fn verdict(daemon: &Daemon, holds: fn(&Status) -> bool) -> Self {
        let status = Status::of(daemon);
        let code = if holds(&status) {
            "200 OK"
        } else {
            "503 Service Unavailable"
        };
        Self::json(code, &status.summary())
    }

    /// Some figures are behind locks that a slow disk keeps. Callers take turns, so that only one
    /// thread waits for those.
    async fn metrics(daemon: Arc<Daemon>) -> Self {
        static ONE_SCRAPE: Semaphore = Semaphore::const_new(1);
        let permit = ONE_SCRAPE.acquire().await;
        let scrape = move || {
            let _permit = permit;
            metrics::scrape(&daemon)
        };
        match tokio::task::spawn_blocking(scrape).await {
            Ok(Ok(body)) => Self {
                code: "200 OK",
                content_type: metrics::CONTENT_TYPE,
                body,
            },
            _ => Self::error("500 Internal Server Error", "cannot encode the metrics"),
        }
    }
}

async fn route(method: &str, target: &str, daemon: Arc<Daemon>) -> Answer {
    let reads = matches!(method, "GET" | "HEAD" | "OPTIONS");
    match target.split('?').next().unwrap_or_default() {
        "/primary" | "/health" | "/metrics" if !reads => {
            Answer::error("405 Method Not Allowed", "use GET")
        }
        "/primary" => Answer::verdict(&daemon, |status| status.takes_writes),
        "/health" => Answer::verdict(&daemon, |status| !status.has_failed()),
        "/metrics" => Answer::metrics(daemon).await,
        _ => Answer::error(
            "404 Not Found",
            "the routes are /primary, /health and /metrics",
        ),
    }
}

async fn answer(mut socket: TcpStream, daemon: Arc<Daemon>) -> io::Result<()> {
    let request = read_request(&mut socket).await?;
    let Answer {
        code,
        content_type,
        body,
    } = match &request {
        Some((method, target)) => route(method, target, daemon).await,
        None => Answer::error("400 Bad Request", "this is not an HTTP request"),
    };
    let is_head = request.is_some_and(|(method, _)| method == "HEAD");
    let answer = format!(
        "HTTP/1.1 {code}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET, HEAD, OPTIONS\r\n\
         Cache-Control: no-store\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if is_head { "" } else { &body }
    );
    socket.write_all(answer.as_bytes()).await?;
    socket.shutdown().await
}
