//! Answers the server's requests for proof of who we are.
//!
//! `require_auth` and `channel_binding` are checked before anything made from the password is sent.

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{AuthenticationSaslBody, Message};
use postgres_protocol::message::frontend;

use super::{Connection, Target, server_error};
use crate::error::protocol;
use crate::{Error, Result};

/// As `require_auth` names them.
const METHODS: [&str; 7] = [
    "none",
    "password",
    "md5",
    "scram-sha-256",
    "gss",
    "sspi",
    "oauth",
];

/// A value of `require_auth`.
pub(super) struct Methods<'a> {
    listed: Vec<&'a str>,
    /// The list is of those that are forbidden.
    is_negated: bool,
}

impl<'a> Methods<'a> {
    pub(super) fn parse(text: &'a str) -> Result<Self, String> {
        let is_negated = text.starts_with('!');
        let prefix = if is_negated { "!" } else { "" };
        let known = |item: &'a str| {
            item.strip_prefix(prefix)
                .filter(|name| METHODS.contains(name))
        };
        match text.split(',').map(known).collect() {
            Some(listed) => Ok(Self { listed, is_negated }),
            None => Err(format!(
                "has a value for require_auth that is not a list of methods, with commas between \
                 and a ! before all or none; the methods are: {}",
                METHODS.join(", ")
            )),
        }
    }

    fn allows(&self, method: &str) -> bool {
        self.listed.contains(&method) != self.is_negated
    }
}

impl Connection {
    /// Sends what is buffered, and returns once the session is ready for a query.
    /// `certificate_hash` is what SCRAM can be bound to.
    pub(super) fn authenticate(
        &mut self,
        target: &Target,
        certificate_hash: Option<Vec<u8>>,
    ) -> Result<()> {
        let mut answer = self.exchange()?;
        if let Message::AuthenticationOk = answer {
            permit(target, "none", Binding::Unbound)?;
        } else {
            self.prove(target, answer, certificate_hash)?;
            answer = self.exchange()?;
        }
        if !matches!(answer, Message::AuthenticationOk) {
            return Err(protocol("a second request for authentication"));
        }
        loop {
            match self.exchange()? {
                Message::BackendKeyData(body) => self.pid = body.process_id(),
                Message::ReadyForQuery(_) => return Ok(()),
                _ => return Err(protocol("a message out of turn as the session began")),
            }
        }
    }

    /// Leaves the last of the proof in the buffer.
    fn prove(
        &mut self,
        target: &Target,
        request: Message,
        certificate_hash: Option<Vec<u8>>,
    ) -> Result<()> {
        let proof = match request {
            Message::AuthenticationCleartextPassword => {
                permit(target, "password", Binding::Unbound)?;
                password(target)?
            }
            Message::AuthenticationMd5Password(body) => {
                permit(target, "md5", Binding::Unbound)?;
                md5_hash(target.user().as_bytes(), &password(target)?, body.salt()).into_bytes()
            }
            Message::AuthenticationSasl(body) => {
                return self.prove_by_scram(target, &body, certificate_hash);
            }
            _ => return Err(unsupported(target)),
        };
        frontend::password_message(&proof, &mut self.output).map_err(protocol)
    }

    fn prove_by_scram(
        &mut self,
        target: &Target,
        request: &AuthenticationSaslBody,
        certificate_hash: Option<Vec<u8>>,
    ) -> Result<()> {
        let offered: Vec<&str> = request.mechanisms().collect().map_err(protocol)?;
        let hash = certificate_hash.filter(|_| target.get("channel_binding") != Some("disable"));
        let (mechanism, channel) = match hash {
            Some(hash) if offered.contains(&SCRAM_SHA_256_PLUS) => (
                SCRAM_SHA_256_PLUS,
                ChannelBinding::tls_server_end_point(hash),
            ),
            // Saying that we could have bound lets the server notice that its offer was removed.
            Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
            None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
        };
        if !offered.contains(&mechanism) {
            return Err(unsupported(target));
        }
        let binding = match mechanism {
            SCRAM_SHA_256_PLUS => Binding::Bound,
            _ => Binding::Unbound,
        };
        permit(target, "scram-sha-256", binding)?;

        let cut_short = || protocol("an end to SCRAM before it proved that it knows the password");
        let mut scram = ScramSha256::new(&password(target)?, channel);
        frontend::sasl_initial_response(mechanism, scram.message(), &mut self.output)
            .map_err(protocol)?;
        let Message::AuthenticationSaslContinue(body) = self.exchange()? else {
            return Err(cut_short());
        };
        scram.update(body.data()).map_err(protocol)?;
        frontend::sasl_response(scram.message(), &mut self.output).map_err(protocol)?;
        let Message::AuthenticationSaslFinal(body) = self.exchange()? else {
            return Err(cut_short());
        };
        scram.finish(body.data()).map_err(protocol)
    }

    fn exchange(&mut self) -> Result<Message> {
        self.flush()?;
        match self.receive()? {
            Message::ErrorResponse(body) => Err(server_error(&body)),
            other => Ok(other),
        }
    }
}

/// Whether a proof holds for this TLS connection alone, so that nobody in between can relay it.
#[derive(PartialEq, Eq)]
enum Binding {
    Bound,
    Unbound,
}

/// Whether the target lets the server choose `method`.
fn permit(target: &Target, method: &str, binding: Binding) -> Result<()> {
    let server = target.server();
    if let Some(list) = target.get("require_auth")
        && !Methods::parse(list).is_ok_and(|methods| methods.allows(method))
    {
        return Err(Error::Unsuitable(format!(
            "PostgreSQL at {server} chose the authentication method {method}, which \
             require_auth={list} forbids; change that, or pg_hba.conf"
        )));
    }
    if target.get("channel_binding") == Some("require") && binding == Binding::Unbound {
        return Err(Error::Unsuitable(format!(
            "PostgreSQL at {server} would authenticate without channel binding, which \
             channel_binding=require forbids; use TLS, and scram-sha-256 in pg_hba.conf"
        )));
    }
    Ok(())
}

fn password(target: &Target) -> Result<Vec<u8>> {
    target.password().map(String::into_bytes).ok_or_else(|| {
        Error::Unsuitable(format!(
            "PostgreSQL at {} asks for a password; give it in the connection string, \
             in PGPASSWORD, or in ~/.pgpass or the file that `passfile` names",
            target.server()
        ))
    })
}

fn unsupported(target: &Target) -> Error {
    Error::Unsuitable(format!(
        "PostgreSQL at {} asks for a kind of authentication that twinlog lacks; \
         use peer, scram-sha-256 or cert in pg_hba.conf",
        target.server()
    ))
}
