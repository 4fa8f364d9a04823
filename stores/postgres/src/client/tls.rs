//! TLS to the server, checked as far as `sslmode` asks.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::BytesMut;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use super::Target;

/// Where Debian and Red Hat keep the system's roots.
const SYSTEM_ROOTS: [&str; 2] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
];

/// `None` if the connection stays plain.
pub(super) fn negotiate(
    target: &Target,
    mut socket: &TcpStream,
) -> io::Result<Option<ClientConnection>> {
    let is_system = target
        .get("sslrootcert")
        .is_some_and(|roots| roots == "system");
    let usual = if is_system { "verify-full" } else { "prefer" };
    let mode = target.get("sslmode").unwrap_or_else(|| usual.into());
    if mode == "disable" {
        return Ok(None);
    }
    let (mut request, mut answer) = (BytesMut::new(), [0]);
    postgres_protocol::message::frontend::ssl_request(&mut request);
    socket.write_all(&request)?;
    socket.read_exact(&mut answer)?;
    match (&answer, &*mode) {
        (b"S", _) => {}
        (_, "allow" | "prefer") => return Ok(None),
        _ => {
            return Err(io::Error::other(format!(
                "it offers no TLS, and sslmode is {mode}"
            )));
        }
    }

    let roots = match is_system {
        true => SYSTEM_ROOTS
            .map(PathBuf::from)
            .into_iter()
            .find(|file| file.exists()),
        false => target.file("sslrootcert", ".postgresql/root.crt"),
    };
    if roots.is_none() && mode.starts_with("verify") {
        return Err(io::Error::other(format!(
            "sslmode {mode} needs sslrootcert"
        )));
    }
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = Verifier {
        roots: roots.as_deref().map(certificates).transpose()?,
        checks_name: mode == "verify-full",
        algorithms: provider.signature_verification_algorithms,
    };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.map_err(io::Error::other)?.dangerous();
    let builder = builder.with_custom_certificate_verifier(Arc::new(verifier));
    let own = target.file("sslcert", ".postgresql/postgresql.crt");
    let config = match own.zip(target.file("sslkey", ".postgresql/postgresql.key")) {
        Some((chain, key)) => {
            let key =
                PrivateKeyDer::from_pem_file(&key).map_err(|cause| unreadable(&key, cause))?;
            builder
                .with_client_auth_cert(certificates(&chain)?, key)
                .map_err(io::Error::other)?
        }
        None => builder.with_no_client_auth(),
    };
    let name = ServerName::try_from(target.host()).map_err(io::Error::other)?;
    let mut session = ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?;
    while session.is_handshaking() {
        session.complete_io(&mut socket)?;
    }
    Ok(Some(session))
}

fn unreadable(file: &Path, cause: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("cannot read {}: {cause}", file.display()))
}

fn certificates(file: &Path) -> io::Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(file).and_then(Iterator::collect);
    all.map_err(|cause| unreadable(file, cause))
}

#[derive(Debug)]
struct Verifier {
    /// With none, the link is encrypted but the server is not checked, as in libpq.
    roots: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

/// PostgreSQL's manual makes a self-signed certificate with only a common name.
fn has_common_name(certificate: &[u8], name: &str) -> bool {
    const COMMON_NAME: [u8; 5] = [0x06, 0x03, 0x55, 0x04, 0x03];
    certificate
        .windows(COMMON_NAME.len() + 2 + name.len())
        .any(|field| {
            field.starts_with(&COMMON_NAME)
                && usize::from(field[COMMON_NAME.len() + 1]) == name.len()
                && field.ends_with(name.as_bytes())
        })
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        shown: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        let (parsed, is_pinned) = (ParsedCertificate::try_from(shown)?, roots.contains(shown));
        if !is_pinned {
            let mut store = RootCertStore::empty();
            store.add_parsable_certificates(roots.iter().cloned());
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &store,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        if self.checks_name && !(is_pinned && has_common_name(shown, &name.to_str())) {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, shown, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, shown, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
