//! An OpenSSL session that reads, ticks and fails as a plain socket does.

use std::io::{self, BufReader, Read, Write};
use std::net::TcpStream;

use openssl::error::ErrorStack;
use openssl::ssl::{self, Ssl, SslRef, SslStream, SslVerifyMode};
use openssl::x509::X509VerifyResult;

use super::READ_BYTES;
use super::socket::is_tick;

pub(super) struct TlsStream {
    stream: SslStream<Transport>,
    /// An error that came after some data, and is for the next read.
    failure: Option<io::Error>,
}

impl TlsStream {
    pub(super) fn new(session: Ssl, socket: TcpStream) -> io::Result<Self> {
        let transport = Transport {
            socket: BufReader::with_capacity(READ_BYTES, socket),
            may_wait: true,
        };
        Ok(Self {
            stream: SslStream::new(session, transport)?,
            failure: None,
        })
    }

    pub(super) fn session(&self) -> &SslRef {
        self.stream.ssl()
    }

    /// Runs the handshake. After a tick, it can be called again.
    pub(super) fn connect(&mut self) -> io::Result<()> {
        let Err(error) = self.stream.connect() else {
            return Ok(());
        };
        let verdict = self.session().verify_result();
        let is_checked = self.session().verify_mode() != SslVerifyMode::NONE;
        if is_checked && verdict != X509VerifyResult::OK {
            return Err(refusal(format!("invalid peer certificate: {verdict}")));
        }
        Err(error
            .into_io_error()
            .unwrap_or_else(|error| explain(&error)))
    }
}

impl Read for TlsStream {
    /// Returns all the records that have arrived. OpenSSL gives one at a time, and a WAL sender puts
    /// each change in its own, so capture would otherwise do a batch's work for every row.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(error) = self.failure.take() {
            return Err(error);
        }
        let mut filled = self.stream.read(buffer).map_err(reword)?;
        self.stream.get_mut().may_wait = false;
        while filled < buffer.len() {
            match self.stream.read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(bytes) => filled += bytes,
                Err(error) => {
                    self.failure = (!is_tick(&error)).then(|| reword(error));
                    break;
                }
            }
        }
        self.stream.get_mut().may_wait = true;
        Ok(filled)
    }
}

impl Write for TlsStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData};
        match self.stream.write(bytes) {
            // Under TLS 1.3 a server rejects our certificate after the handshake, and hangs up. Its
            // reason is still there to be read.
            Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                let alert = self.read(&mut [0]).err();
                Err(alert
                    .filter(|alert| alert.kind() == InvalidData)
                    .unwrap_or(error))
            }
            written => written.map_err(reword),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The socket as OpenSSL sees it.
struct Transport {
    socket: BufReader<TcpStream>,
    /// If not, a read gives only what is buffered.
    may_wait: bool,
}

impl Read for Transport {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.may_wait && self.socket.buffer().is_empty() {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        self.socket.read(buffer).map_err(as_retriable)
    }
}

impl Write for Transport {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.socket.get_mut().write(bytes).map_err(as_retriable)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// OpenSSL gives a connection up after any error but `WouldBlock`, even one that a signal caused.
fn as_retriable(error: io::Error) -> io::Error {
    if is_tick(&error) {
        io::ErrorKind::WouldBlock.into()
    } else {
        error
    }
}

/// For when either side turns the other down.
pub(super) fn refusal(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, reason.into())
}

/// OpenSSL's own messages are long, and name its source files.
pub(super) fn reason(errors: &ErrorStack) -> &'static str {
    let found = errors.errors().iter().find_map(|error| error.reason());
    found.unwrap_or("OpenSSL gives no reason")
}

fn explain(error: &ssl::Error) -> io::Error {
    let cause = error.ssl_error().map_or("it closed the connection", reason);
    refusal(format!("TLS failed: {cause}"))
}

fn reword(error: io::Error) -> io::Error {
    let own = error.get_ref().and_then(|inner| inner.downcast_ref());
    own.map(explain).unwrap_or(error)
}
