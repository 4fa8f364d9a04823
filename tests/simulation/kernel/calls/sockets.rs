//! TCP, as Unix sockets in the folder `net`. A listener is `PORT` there, and a caller dials `MACHINE-PORT`.

use libc::{c_int, c_void, sockaddr, sockaddr_in, sockaddr_un, socklen_t};

use super::{opened, own};
use crate::kernel::{Opened, Process};

fn is_tcp(socket: c_int) -> bool {
    opened(socket) == Some(Opened::TcpSocket)
}

fn unix_address(path: &str) -> sockaddr_un {
    let byte = |place| {
        path.as_bytes()
            .get(place)
            .map_or(0, |&byte| byte as libc::c_char)
    };
    sockaddr_un {
        sun_family: libc::AF_UNIX as libc::sa_family_t,
        sun_path: std::array::from_fn(byte),
    }
}

intercept! {
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int |real| {
        match family {
            libc::AF_INET => own(real(libc::AF_UNIX, kind, 0), Opened::TcpSocket),
            _ => own(real(family, kind, protocol), Opened::UnixSocket),
        }
    }

    fn bind(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int |real| {
        if !is_tcp(socket) {
            return real(socket, address, length);
        }
        let path = format!("net/{}", u16::from_be((*address.cast::<sockaddr_in>()).sin_port));
        let _ = std::fs::remove_file(&path);
        real(socket, std::ptr::from_ref(&unix_address(&path)).cast(), size_of::<sockaddr_un>() as socklen_t)
    }

    fn connect(socket: c_int, address: *const sockaddr, length: socklen_t) -> c_int |real| {
        if !is_tcp(socket) {
            return real(socket, address, length);
        }
        let machine = Process::current().machine.expect("only a machine has a network");
        let path = format!("net/{machine}-{}", u16::from_be((*address.cast::<sockaddr_in>()).sin_port));
        real(socket, std::ptr::from_ref(&unix_address(&path)).cast(), size_of::<sockaddr_un>() as socklen_t)
    }

    fn accept4(socket: c_int, address: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int |real| {
        if !is_tcp(socket) {
            return own(real(socket, address, length, flags), Opened::UnixSocket);
        }
        *address.cast() = sockaddr_in { sin_family: libc::AF_INET as libc::sa_family_t, ..std::mem::zeroed() };
        *length = size_of::<sockaddr_in>() as socklen_t;
        own(real(socket, std::ptr::null_mut(), std::ptr::null_mut(), flags), Opened::TcpSocket)
    }

    fn setsockopt(socket: c_int, level: c_int, option: c_int, value: *const c_void, length: socklen_t) -> c_int |real| {
        if is_tcp(socket) { 0 } else { real(socket, level, option, value, length) }
    }
}
