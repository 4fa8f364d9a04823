//! From a target to a session that is ready for work.

use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::unistd::{Uid, User};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use super::{Connection, Interrupt, Target, socket};
use crate::Error;
use crate::error::{code, protocol};

const USUAL_PATIENCE: Duration = Duration::from_secs(10);
const OLDEST_VERSION: u32 = 150_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Queries,
    Replication,
}

impl Connection {
    pub(crate) fn open(
        target: &Target,
        purpose: Purpose,
        interrupt: &Interrupt,
    ) -> Result<Self, Error> {
        let may_pose = target.socket().is_some() && Uid::effective().is_root();
        let namesake = may_pose
            .then(|| User::from_name(&target.user()).ok().flatten())
            .flatten();
        let attempt = |user| Self::log_in(target, purpose, interrupt, user);
        let mut connection = match attempt(namesake.clone()) {
            // The server may map root itself to that role, or keep its socket from the namesake.
            Err(error) if namesake.is_some() && is_about_identity(&error) => attempt(None),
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

    /// For queries. `None` if the server has no such database.
    pub(crate) fn open_if_exists(
        target: &Target,
        interrupt: &Interrupt,
    ) -> Result<Option<Self>, Error> {
        match Self::open(target, Purpose::Queries, interrupt) {
            Err(error) if error.has_code(code::NO_SUCH_DATABASE) => Ok(None),
            other => other.map(Some),
        }
    }

    /// For a database that does not exist: connects to another one on its server.
    pub(crate) fn open_beside(
        target: &Target,
        interrupt: &Interrupt,
    ) -> Result<(Target, Self), Error> {
        let open = |name| {
            let neighbour = target.with_database(name);
            Self::open(&neighbour, Purpose::Queries, interrupt).map(|opened| (neighbour, opened))
        };
        open("postgres").or_else(|_| open("template1"))
    }

    fn log_in(
        target: &Target,
        purpose: Purpose,
        interrupt: &Interrupt,
        os_user: Option<User>,
    ) -> Result<Self, Error> {
        let seconds = target
            .get("connect_timeout")
            .and_then(|seconds| seconds.parse::<u16>().ok());
        let patience = seconds
            .filter(|&s| s > 0)
            .map_or(USUAL_PATIENCE, |s| Duration::from_secs(s.into()));
        let socket = match target.socket() {
            Some(path) => socket::open_unix(&path, os_user.as_ref()),
            None => socket::open_tcp(target, patience),
        };
        let server = target.server();
        let mut connection = Self {
            socket: socket.map_err(|cause| Error::Unreachable {
                server: server.clone(),
                cause,
            })?,
            input: BytesMut::new(),
            output: BytesMut::new(),
            scratch: vec![0; super::READ_BYTES].into(),
            interrupt: interrupt.clone(),
            deadline: Some(Instant::now() + patience),
            pid: 0,
            version: 0,
            os_user,
            server,
        };
        let (user, database) = (target.user(), target.database());
        let application = target
            .0
            .get("application_name")
            .map_or("twinlog", String::as_str);
        let mut parameters = vec![
            ("user", &*user),
            ("database", &database),
            ("application_name", application),
        ];
        parameters.extend((purpose == Purpose::Replication).then_some(("replication", "database")));
        frontend::startup_message(parameters, &mut connection.output).map_err(protocol)?;
        connection.authenticate(target)?;
        connection.deadline = None;
        Ok(connection)
    }

    fn authenticate(&mut self, target: &Target) -> Result<(), Error> {
        let password = || {
            target.password().map(String::into_bytes).ok_or_else(|| {
                Error::Unsuitable(format!(
                    "PostgreSQL at {} asks for a password; give it in the connection string, \
                     in PGPASSWORD, or in ~/.pgpass or the file that `passfile` names",
                    target.server()
                ))
            })
        };
        let mut scram: Option<ScramSha256> = None;
        loop {
            self.flush()?;
            let (message, output) = (self.receive()?, &mut self.output);
            match (message, &mut scram) {
                (Message::AuthenticationCleartextPassword, None) => {
                    frontend::password_message(&password()?, output)
                }
                (Message::AuthenticationMd5Password(body), None) => {
                    let hash = md5_hash(target.user().as_bytes(), &password()?, body.salt());
                    frontend::password_message(hash.as_bytes(), output)
                }
                (Message::AuthenticationSasl(_), None) => {
                    let begun = scram.insert(ScramSha256::new(
                        &password()?,
                        ChannelBinding::unsupported(),
                    ));
                    frontend::sasl_initial_response(SCRAM_SHA_256, begun.message(), output)
                }
                (Message::AuthenticationSaslContinue(body), Some(scram)) => scram
                    .update(body.data())
                    .and_then(|()| frontend::sasl_response(scram.message(), output)),
                (Message::AuthenticationSaslFinal(body), Some(begun)) => {
                    begun.finish(body.data()).map(|()| scram = None)
                }
                (Message::AuthenticationOk, None) => Ok(()),
                (Message::BackendKeyData(body), None) => {
                    self.pid = body.process_id();
                    Ok(())
                }
                (Message::ReadyForQuery(_), None) => return Ok(()),
                (Message::ErrorResponse(body), _) => return Err(super::server_error(&body)),
                _ => {
                    return Err(Error::Unsuitable(format!(
                        "PostgreSQL at {} asks for a kind of authentication that twinlog lacks; \
                     use peer, scram-sha-256 or cert in pg_hba.conf",
                        target.server()
                    )));
                }
            }
            .map_err(protocol)?;
        }
    }
}

fn is_about_identity(error: &Error) -> bool {
    match error {
        Error::Unreachable { cause, .. } => cause.kind() == std::io::ErrorKind::PermissionDenied,
        other => other.has_code(code::INVALID_AUTHORIZATION),
    }
}
