//! A connection's bytes: a unix socket or TCP.
//!
//! Every read and write gives up after a [`TICK`], so that its caller can notice a stop.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::User;
use rustix::net::sockopt;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::{Interrupt, Target};

const TICK: Duration = Duration::from_millis(200);
const USUAL_KEEPALIVE_SECONDS: i32 = 5;

pub(super) trait Socket: Read + Write + Send {}

impl<T: Read + Write + Send> Socket for T {}

/// A socket on which a session can begin.
pub(super) struct Link {
    pub(super) socket: Box<dyn Socket>,
    /// Of the server's certificate, for channel binding.
    pub(super) certificate_hash: Option<Vec<u8>>,
}

impl Link {
    pub(super) fn plain(socket: impl Socket + 'static) -> Self {
        Self {
            socket: Box::new(socket),
            certificate_hash: None,
        }
    }
}

pub(super) fn is_tick(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    matches!(error.kind(), WouldBlock | Interrupted)
}

/// How long one attempt to connect may take.
pub(super) struct Wait<'a> {
    pub(super) began: Instant,
    pub(super) limit: Option<Duration>,
    pub(super) interrupt: &'a Interrupt,
}

impl Wait<'_> {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.limit.map(|limit| self.began + limit)
    }

    /// Repeats `step` after each tick. The error of a stop is of the kind `Interrupted`.
    pub(super) fn until_done<T>(&self, mut step: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        loop {
            match step() {
                Err(error) if is_tick(&error) => {}
                done => return done,
            }
            if (self.interrupt)() {
                return Err(io::ErrorKind::Interrupted.into());
            }
            if self.limit.is_some_and(|limit| self.began.elapsed() > limit) {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
    }
}

/// With peer authentication the server asks the kernel who connected, so root connects as `user`.
/// `required_peer` is the system user whom the server must run as.
pub(super) fn open_unix(
    path: &Path,
    user: Option<&User>,
    required_peer: Option<&str>,
) -> io::Result<Link> {
    let address = match path.as_os_str().as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(path)?,
    };
    let connect = || {
        if let Some(user) = user {
            set_thread_res_gid(Gid::ROOT, Gid::from_raw(user.gid.as_raw()), Gid::ROOT)?;
            set_thread_res_uid(Uid::ROOT, Uid::from_raw(user.uid.as_raw()), Uid::ROOT)?;
        }
        UnixStream::connect_addr(&address)
    };
    // The identity is that of one thread, and ends with it.
    let joined = std::thread::scope(|scope| scope.spawn(connect).join());
    let socket = joined.map_err(|_| io::ErrorKind::Other)??;
    if let Some(required) = required_peer {
        require_peer(&socket, required)?;
    }
    socket.set_read_timeout(Some(TICK))?;
    socket.set_write_timeout(Some(TICK))?;
    Ok(Link::plain(socket))
}

fn require_peer(socket: &UnixStream, required: &str) -> io::Result<()> {
    let uid = getsockopt(socket, PeerCredentials)?.uid();
    let found = User::from_uid(uid.into())?.map_or(format!("uid {uid}"), |user| user.name);
    if found == required {
        return Ok(());
    }
    Err(io::Error::other(format!(
        "it runs as {found}, but requirepeer names {required}"
    )))
}

/// `limit` holds for each of the host's addresses.
pub(super) fn open_tcp(target: &Target, limit: Option<Duration>) -> io::Result<TcpStream> {
    let mut connected = Err(io::ErrorKind::NotFound.into());
    for address in (target.address(), target.port()).to_socket_addrs()? {
        connected = connected.or_else(|_| match limit {
            Some(limit) => TcpStream::connect_timeout(&address, limit),
            None => TcpStream::connect(address),
        });
    }
    let socket = connected?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(TICK))?;
    socket.set_write_timeout(Some(TICK))?;
    if target.integer("keepalives") != Some(0) {
        set_keepalives(&socket, target)?;
    }
    Ok(socket)
}

/// A value of 0 leaves the system's own.
fn set_keepalives(socket: &TcpStream, target: &Target) -> io::Result<()> {
    let set = |keyword, usual, option: &dyn Fn(u32) -> rustix::io::Result<()>| {
        let value = target.integer(keyword).unwrap_or(usual);
        if value <= 0 {
            return Ok(());
        }
        option(value.unsigned_abs())
            .map_err(|cause| io::Error::other(format!("cannot set {keyword}: {cause}; lower it")))
    };
    let seconds = |count: u32| Duration::from_secs(count.into());
    sockopt::set_socket_keepalive(socket, true)?;
    set("keepalives_idle", USUAL_KEEPALIVE_SECONDS, &|count| {
        sockopt::set_tcp_keepidle(socket, seconds(count))
    })?;
    set("keepalives_interval", USUAL_KEEPALIVE_SECONDS, &|count| {
        sockopt::set_tcp_keepintvl(socket, seconds(count))
    })?;
    set("keepalives_count", 0, &|count| {
        sockopt::set_tcp_keepcnt(socket, count)
    })?;
    set("tcp_user_timeout", 0, &|milliseconds| {
        sockopt::set_tcp_user_timeout(socket, milliseconds)
    })
}
