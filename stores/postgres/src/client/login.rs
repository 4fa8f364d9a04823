//! From a target to a session that is ready for work.

use std::io;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::unistd::{Uid, User};
use postgres_protocol::message::frontend;

use super::keywords::SslMode;
use super::socket::{self, Link, Wait};
use super::tls::Tls;
use super::{Connection, Interrupt, Target};
use crate::error::{code, protocol};
use crate::{Error, Result};

const USUAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const OLDEST_VERSION: u32 = 150_000;
/// The SQLSTATEs of a wrong password, and of a role that `pg_hba.conf` does not let in.
const AUTHORIZATION_CLASS: &str = "28";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Queries,
    Replication,
}

impl Connection {
    pub(crate) fn open(target: &Target, purpose: Purpose, interrupt: &Interrupt) -> Result<Self> {
        target.require_usable()?;
        let may_pose = target.socket().is_some() && Uid::effective().is_root();
        let same_name = if may_pose {
            User::from_name(&target.user()).ok().flatten()
        } else {
            None
        };
        let attempt = |os_user| {
            let login = Login {
                target,
                purpose,
                interrupt,
                os_user,
            };
            login.run()
        };
        let mut connection = match attempt(same_name.clone()) {
            // The server may map root itself to that role, or keep its socket from the user of that name.
            Err(error) if same_name.is_some() && is_about_identity(&error) => attempt(None),
            other => other,
        }?;
        let settings = connection.json(include_str!("../sql/session.sql"))?;
        let is_superuser: bool;
        (connection.version, is_superuser) = settings;
        if connection.version < OLDEST_VERSION {
            let server = target.server();
            return Err(Error::Unsuitable(format!(
                "the server at {server} is older than PostgreSQL 15; upgrade it"
            )));
        }
        if !is_superuser {
            return Err(Error::Unsuitable(format!(
                "the role {} is not a superuser, which event triggers and a whole copy need; \
                 connect as one, or run: ALTER ROLE {} SUPERUSER",
                target.user(),
                super::identifier(&target.user())
            )));
        }
        Ok(connection)
    }

    /// For queries, with no wait that a pause or a stop could end.
    pub(crate) fn open_plain(target: &Target) -> Result<Self> {
        Self::open(target, Purpose::Queries, &super::never())
    }

    /// For queries. `None` if the server has no such database.
    pub(crate) fn open_if_exists(target: &Target, interrupt: &Interrupt) -> Result<Option<Self>> {
        match Self::open(target, Purpose::Queries, interrupt) {
            Err(error) if error.has_code(code::NO_SUCH_DATABASE) => Ok(None),
            other => other.map(Some),
        }
    }

    /// For a database that does not exist: connects to another one on its server.
    pub(crate) fn open_beside(target: &Target, interrupt: &Interrupt) -> Result<(Target, Self)> {
        let open = |name| {
            let other = target.with_database(name);
            Self::open(&other, Purpose::Queries, interrupt).map(|opened| (other, opened))
        };
        open("postgres").or_else(|_| open("template1"))
    }
}

/// What the attempts at one connection have in common.
struct Login<'a> {
    target: &'a Target,
    purpose: Purpose,
    interrupt: &'a Interrupt,
    os_user: Option<User>,
}

impl Login<'_> {
    /// `pg_hba.conf` may let a role in only with TLS, or only without. So `prefer` and `allow` each
    /// try the other way if their first is turned down.
    fn run(&self) -> Result<Connection> {
        let mode = self.target.ssl_mode();
        if mode == SslMode::Disable || self.target.socket().is_some() {
            return self.without_tls();
        }
        if mode == SslMode::Allow {
            return self.without_tls().or_else(|first| {
                if !is_turned_down(&first) && !matches!(first, Error::Unsuitable(_)) {
                    return Err(first);
                }
                let second = self.with_tls().map_err(|failure| failure.error);
                second.map_err(|second| join_errors(first, "with TLS", second))
            });
        }
        self.with_tls().or_else(|first| {
            if mode != SslMode::Prefer || !first.used_tls || !is_turned_down(&first.error) {
                return Err(first.error);
            }
            let second = self.without_tls();
            second.map_err(|second| join_errors(first.error, "without TLS", second))
        })
    }

    fn without_tls(&self) -> Result<Connection> {
        let wait = self.wait();
        let link = match self.target.socket() {
            Some(path) => {
                let peer = self.target.get("requirepeer");
                socket::open_unix(&path, self.os_user.as_ref(), peer)
            }
            None => socket::open_tcp(self.target, wait.limit).map(Link::plain),
        };
        self.start_session(link.map_err(|cause| self.unreachable(cause))?, &wait)
    }

    /// Under `prefer`, it goes on in the clear if the server has no TLS.
    fn with_tls(&self) -> Result<Connection, TlsFailure> {
        let before_tls = |error| TlsFailure {
            error,
            used_tls: false,
        };
        let unreachable = |cause| before_tls(self.unreachable(cause));
        let wait = self.wait();
        let mut socket = socket::open_tcp(self.target, wait.limit).map_err(unreachable)?;
        if !Tls::request(self.target, &mut socket, &wait).map_err(unreachable)? {
            if self.target.ssl_mode() != SslMode::Prefer {
                return Err(unreachable(io::Error::other(
                    "it offers no TLS; set `ssl = on` there, or lower sslmode",
                )));
            }
            let session = self.start_session(Link::plain(socket), &wait);
            return session.map_err(before_tls);
        }
        let tls = Tls::new(self.target).map_err(unreachable)?;
        tls.handshake(socket, &wait)
            .map_err(|cause| self.unreachable(cause))
            .and_then(|link| self.start_session(link, &wait))
            .map_err(|error| TlsFailure {
                error,
                used_tls: true,
            })
    }

    fn start_session(&self, link: Link, wait: &Wait<'_>) -> Result<Connection> {
        let target = self.target;
        let mut connection = Connection {
            socket: link.socket,
            input: BytesMut::new(),
            output: BytesMut::new(),
            scratch: vec![0; super::READ_BYTES].into(),
            interrupt: self.interrupt.clone(),
            deadline: wait.deadline(),
            pid: 0,
            version: 0,
            os_user: self.os_user.clone(),
            server: target.server(),
        };
        let user = target.user();
        let application = target
            .get("application_name")
            .or(target.get("fallback_application_name"));
        let replication = (self.purpose == Purpose::Replication).then_some("database");
        let geqo = std::env::var("PGGEQO").ok();
        let geqo = geqo.filter(|value| !value.is_empty() && !value.eq_ignore_ascii_case("default"));
        let parameters = [
            ("user", Some(user.as_str())),
            ("database", target.get("dbname")),
            ("application_name", application.or(Some("twinlog"))),
            ("options", target.get("options")),
            ("replication", replication),
            ("geqo", geqo.as_deref()),
        ];
        let given = parameters
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)));
        frontend::startup_message(given, &mut connection.output).map_err(protocol)?;
        connection.authenticate(target, link.certificate_hash)?;
        connection.deadline = None;
        Ok(connection)
    }

    fn wait(&self) -> Wait<'_> {
        let limit = match self.target.integer("connect_timeout") {
            None => Some(USUAL_CONNECT_TIMEOUT),
            Some(..=0) => None,
            Some(seconds) => Some(Duration::from_secs(seconds.unsigned_abs().into())),
        };
        Wait {
            began: Instant::now(),
            limit,
            interrupt: self.interrupt,
        }
    }

    fn unreachable(&self, cause: io::Error) -> Error {
        if cause.kind() == io::ErrorKind::Interrupted {
            return Error::Interrupted;
        }
        let server = self.target.server();
        Error::Unreachable { server, cause }
    }
}

struct TlsFailure {
    error: Error,
    /// If not, an attempt without TLS would fare no better, or would hide a fault in our own files.
    used_tls: bool,
}

/// Whether the server is there, and either it or TLS would not have this connection.
fn is_turned_down(error: &Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData};
    match error {
        Error::Server { code, .. } => code.starts_with(AUTHORIZATION_CLASS),
        Error::Unreachable { cause, .. } => {
            matches!(cause.kind(), BrokenPipe | ConnectionReset | InvalidData)
        }
        _ => false,
    }
}

/// Either attempt may hold the cause, so both are reported. But if the second got past
/// authentication, as to a database that does not exist, the first no longer matters.
fn join_errors(first: Error, how: &str, second: Error) -> Error {
    let addition = match &second {
        Error::Server { message, .. } if is_turned_down(&second) => message.clone(),
        Error::Unreachable { cause, .. } => cause.to_string(),
        Error::Unsuitable(message) => message.clone(),
        _ => return second,
    };
    let joined = |text: String| {
        if text == addition {
            text
        } else {
            format!("{text}; and {how}: {addition}")
        }
    };
    match first {
        Error::Server { code, message } => Error::Server {
            code,
            message: joined(message),
        },
        Error::Unreachable { server, cause } => Error::Unreachable {
            server,
            cause: io::Error::other(joined(cause.to_string())),
        },
        Error::Unsuitable(message) => Error::Unsuitable(joined(message)),
        other => other,
    }
}

fn is_about_identity(error: &Error) -> bool {
    match error {
        Error::Unreachable { cause, .. } => cause.kind() == io::ErrorKind::PermissionDenied,
        other => other.has_code(code::INVALID_AUTHORIZATION),
    }
}
