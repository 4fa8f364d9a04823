//! One conversation with a mail server.
//!
//! A password leaves this machine only under TLS, and only to a server whose certificate is good.

use std::error::Error;
use std::fs;
use std::net::ToSocketAddrs;
use std::time::Duration;

use lettre::Message;
use lettre::transport::smtp::authentication::{Credentials, Mechanism};
use lettre::transport::smtp::client::{
    Certificate, CertificateStore, SmtpConnection, TlsParameters,
};
use lettre::transport::smtp::commands::{Data, Mail, Rcpt};
use lettre::transport::smtp::extension::ClientId;
use twinlog_config::{Login, Smtp, Tls};

use crate::outcome::Outcome;

type Fallible<T> = Result<T, Box<dyn Error>>;

pub(super) fn send(server: &Smtp, mail: &Message, timeout: Duration) -> Outcome {
    let through = format!("through {} port {}", server.host, server.port);
    match connect(server, timeout).and_then(|connection| submit(connection, mail)) {
        Ok(refusals) if refusals.is_empty() => Outcome::Sent,
        Ok(refusals) => Outcome::Partly(format!(
            "not all mail goes {through}: {}",
            refusals.join("; ")
        )),
        Err(cause) if is_timeout(&*cause) => Outcome::Failed(format!(
            "cannot mail {through}: it has not answered for {timeout:?}"
        )),
        Err(cause) => Outcome::Failed(format!("cannot mail {through}: {cause}")),
    }
}

fn is_timeout(error: &(dyn Error + 'static)) -> bool {
    std::iter::successors(Some(error), |&error| error.source())
        .filter_map(|error| error.downcast_ref::<std::io::Error>())
        .any(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

fn connect(server: &Smtp, timeout: Duration) -> Fallible<SmtpConnection> {
    let credentials = server.login.as_ref().map(credentials).transpose()?;
    let addresses: Vec<_> = (&*server.host, server.port).to_socket_addrs()?.collect();
    let is_local = addresses.iter().all(|address| address.ip().is_loopback());
    let own_name = ClientId::default();
    let tls = || tls_parameters(server, is_local);
    let wrapper = match server.tls {
        Tls::FromTheStart => Some(tls()?),
        _ => None,
    };
    let mut connection = SmtpConnection::connect(
        &addresses[..],
        Some(timeout),
        &own_name,
        wrapper.as_ref(),
        None,
    )?;
    if server.tls == Tls::Required || (server.tls == Tls::WhereOffered && connection.can_starttls())
    {
        connection.starttls(&tls()?, &own_name)?;
    }
    if let Some(credentials) = credentials {
        if !connection.is_encrypted() && !is_local {
            return Err("the connection has no TLS, so the password is not sent; \
                        use smtps://, or a port that offers STARTTLS"
                .into());
        }
        connection.auth(&[Mechanism::Plain, Mechanism::Login], &credentials)?;
    }
    Ok(connection)
}

/// The file is read each time, so a new password needs no restart.
fn credentials(login: &Login) -> Fallible<Credentials> {
    let file = &login.password_file;
    let text = fs::read_to_string(file)
        .map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
    let password = text.trim_start_matches('\u{feff}').lines().next();
    let password = password.unwrap_or_default().to_owned();
    Ok(Credentials::new(login.user.clone(), password))
}

fn tls_parameters(server: &Smtp, is_local: bool) -> Fallible<TlsParameters> {
    let builder = TlsParameters::builder(server.host.clone());
    let builder = match &server.ca_file {
        Some(file) => {
            let pem = fs::read(file)
                .map_err(|cause| format!("cannot read {}: {cause}", file.display()))?;
            builder
                .certificate_store(CertificateStore::None)
                .add_root_certificate(Certificate::from_pem(&pem)?)
        }
        // A stock local server offers a certificate of its own making, and plain text would do here.
        None => builder.dangerous_accept_invalid_certs(
            is_local && server.tls == Tls::WhereOffered && server.login.is_none(),
        ),
    };
    Ok(builder.build()?)
}

/// One address that no longer exists must not silence the others. Returns the refusals of those.
fn submit(mut connection: SmtpConnection, mail: &Message) -> Fallible<Vec<String>> {
    let envelope = mail.envelope();
    let mut refusals = Vec::new();
    connection.command(Mail::new(envelope.from().cloned(), Vec::new()))?;
    for to in envelope.to() {
        match connection.command(Rcpt::new(to.clone(), Vec::new())) {
            Err(refusal) if refusal.is_permanent() => {
                refusals.push(format!("{to} is refused: {refusal}"))
            }
            answer => _ = answer?,
        }
    }
    if refusals.len() == envelope.to().len() {
        return Err(refusals.join("; ").into());
    }
    connection.command(Data)?;
    connection.message(&mail.formatted())?;
    // The server has the mail, however it says goodbye.
    let _ = connection.set_timeout(Some(Duration::from_millis(200)));
    let _ = connection.quit();
    Ok(refusals)
}
