//! A connection's bytes: a unix socket or TCP, with or without TLS.
//!
//! Every read and write gives up after a [`TICK`], so that its caller can notice a stop.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use nix::unistd::User;
use rustix::net::sockopt;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

use super::{Target, tls};

const TICK: Duration = Duration::from_millis(200);
const KEEPALIVE: Duration = Duration::from_secs(5);

pub(super) trait Socket: Read + Write + Send {}

impl<T: Read + Write + Send> Socket for T {}

pub(super) fn is_tick(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, WouldBlock};
    matches!(error.kind(), WouldBlock | Interrupted)
}

/// With peer authentication the server asks the kernel who connected, so root connects as `user`.
pub(super) fn open_unix(path: &Path, user: Option<&User>) -> io::Result<Box<dyn Socket>> {
    let connect = || {
        if let Some(user) = user {
            let (uid, gid) = (
                Uid::from_raw(user.uid.as_raw()),
                Gid::from_raw(user.gid.as_raw()),
            );
            set_thread_res_gid(Gid::ROOT, gid, Gid::ROOT)?;
            set_thread_res_uid(Uid::ROOT, uid, Uid::ROOT)?;
        }
        UnixStream::connect(path)
    };
    // The identity is that of one thread, and ends with it.
    let joined = std::thread::scope(|scope| scope.spawn(connect).join());
    let socket = joined.map_err(|_| io::ErrorKind::Other)??;
    socket.set_read_timeout(Some(TICK))?;
    socket.set_write_timeout(Some(TICK))?;
    Ok(Box::new(socket))
}

pub(super) fn open_tcp(target: &Target, patience: Duration) -> io::Result<Box<dyn Socket>> {
    let mut connected = Err(io::ErrorKind::NotFound.into());
    for address in (target.host(), target.port()).to_socket_addrs()? {
        connected = connected.or_else(|_| TcpStream::connect_timeout(&address, patience));
    }
    let socket = connected?;
    socket.set_nodelay(true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(&socket, KEEPALIVE)?;
    let set_timeouts = |socket: &TcpStream, limit| {
        socket.set_read_timeout(Some(limit))?;
        socket.set_write_timeout(Some(limit))
    };
    set_timeouts(&socket, patience)?;
    let session = tls::negotiate(target, &socket)?;
    set_timeouts(&socket, TICK)?;
    Ok(match session {
        Some(session) => Box::new(rustls::StreamOwned::new(session, socket)),
        None => Box::new(socket),
    })
}
