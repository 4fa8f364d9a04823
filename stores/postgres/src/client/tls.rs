//! TLS to the server, checked as far as `sslmode` asks.
//!
//! It uses OpenSSL, as libpq does, so that both accept the same certificates. rustls refuses those
//! of X.509 version 1 and those with only a common name, and PostgreSQL's manual makes both.

use std::fmt::Display;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::path::Path;

use bytes::BytesMut;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::ssl::{
    self, Ssl, SslContext, SslContextBuilder, SslFiletype, SslMethod, SslOptions, SslVerifyMode,
    SslVersion,
};
use openssl::x509::X509Ref;
use openssl::x509::store::X509Lookup;
use openssl::x509::verify::X509VerifyFlags;
use postgres_protocol::message::frontend;

use super::Target;
use super::keywords::SslMode;
use super::socket::{Link, Wait};
use super::target::in_home;
use super::tls_stream::{TlsStream, reason, refusal};

pub(super) const TLS_VERSIONS: [(&str, SslVersion); 4] = [
    ("TLSv1", SslVersion::TLS1),
    ("TLSv1.1", SslVersion::TLS1_1),
    ("TLSv1.2", SslVersion::TLS1_2),
    ("TLSv1.3", SslVersion::TLS1_3),
];
/// An index into [`TLS_VERSIONS`].
pub(super) const USUAL_OLDEST_TLS: usize = 2;
/// The protocol's name after its length, as ALPN has it.
const ALPN: &[u8] = b"\x0apostgresql";

pub(super) fn tls_version_index(name: &str) -> Option<usize> {
    TLS_VERSIONS
        .iter()
        .position(|(known, _)| known.eq_ignore_ascii_case(name))
}

/// The files that a target names, or else those that exist in `~/.postgresql`.
pub(super) struct TlsFiles {
    /// With none, the link is encrypted but the server is not checked, as in libpq.
    pub(super) roots: Option<String>,
    pub(super) crl: Option<String>,
    pub(super) crl_directory: Option<String>,
    pub(super) certificate: Option<String>,
    pub(super) key: Option<String>,
}

impl TlsFiles {
    pub(super) fn of(target: &Target) -> Self {
        let is_system = target.get("sslrootcert") == Some("system");
        let roots = if is_system {
            let bundle = openssl_probe::probe().cert_file;
            bundle.and_then(|file| file.into_os_string().into_string().ok())
        } else {
            target.file("sslrootcert", ".postgresql/root.crt")
        };
        let crl_directory = target.get("sslcrldir").map(str::to_owned);
        let takes_usual_crl = roots.is_some() && !is_system && crl_directory.is_none();
        let crl = match target.get("sslcrl") {
            None if takes_usual_crl => in_home(".postgresql/root.crl"),
            named => named.map(str::to_owned),
        };
        let certificate = target.file("sslcert", ".postgresql/postgresql.crt");
        Self {
            roots,
            crl,
            crl_directory,
            certificate: certificate.filter(|_| target.get("sslcertmode") != Some("disable")),
            key: target.file("sslkey", ".postgresql/postgresql.key"),
        }
    }
}

/// Our side of one connection, with its files loaded.
pub(super) struct Tls<'a> {
    target: &'a Target,
    session: Ssl,
}

impl<'a> Tls<'a> {
    /// Asks for TLS, and returns whether the server agrees.
    pub(super) fn request(
        target: &Target,
        socket: &mut TcpStream,
        wait: &Wait<'_>,
    ) -> io::Result<bool> {
        if is_direct(target) {
            return Ok(true);
        }
        let mut request = BytesMut::new();
        frontend::ssl_request(&mut request);
        socket.write_all(&request)?;
        let mut answer = [0];
        wait.until_done(|| socket.read_exact(&mut answer))?;
        match &answer {
            b"S" => Ok(true),
            b"N" => Ok(false),
            _ => Err(io::Error::other("it gave no answer to a request for TLS")),
        }
    }

    pub(super) fn new(target: &'a Target) -> io::Result<Self> {
        let mut context = SslContext::builder(SslMethod::tls_client())?;
        let version = |keyword| target.get(keyword).and_then(tls_version_index);
        let oldest = version("ssl_min_protocol_version").unwrap_or(USUAL_OLDEST_TLS);
        let newest = version("ssl_max_protocol_version");
        context.set_min_proto_version(Some(TLS_VERSIONS[oldest].1))?;
        context.set_max_proto_version(newest.map(|index| TLS_VERSIONS[index].1))?;
        context.set_alpn_protos(ALPN)?;
        // Each message has its length, so one that is cut short is noticed without TLS's help.
        context.set_options(SslOptions::NO_COMPRESSION | SslOptions::IGNORE_UNEXPECTED_EOF);
        context.set_mode(
            ssl::SslMode::ENABLE_PARTIAL_WRITE | ssl::SslMode::ACCEPT_MOVING_WRITE_BUFFER,
        );
        let files = TlsFiles::of(target);
        load_roots(&mut context, target, &files)?;
        load_identity(&mut context, target, &files)?;

        let mut session = Ssl::new(&context.build())?;
        if target.get("sslsni") != Some("0") && target.host().parse::<IpAddr>().is_err() {
            session.set_hostname(target.host())?;
        }
        Ok(Self { target, session })
    }

    /// If either side turns the other down, the error is of the kind `InvalidData`.
    pub(super) fn handshake(self, socket: TcpStream, wait: &Wait<'_>) -> io::Result<Link> {
        let mut stream = TlsStream::new(self.session, socket)?;
        wait.until_done(|| stream.connect())?;
        let session = stream.session();
        if is_direct(self.target) && session.selected_alpn_protocol().is_none() {
            return Err(refusal(
                "it did not agree to PostgreSQL's protocol; remove sslnegotiation=direct",
            ));
        }
        let certificate = session.peer_certificate();
        let certificate = certificate.ok_or_else(|| refusal("it has no certificate"))?;
        let host = self.target.host();
        if self.target.ssl_mode() == SslMode::VerifyFull && !is_issued_to(&certificate, host) {
            return Err(refusal(format!(
                "invalid peer certificate: it is not for the host {host}"
            )));
        }
        Ok(Link {
            certificate_hash: binding_hash(&certificate),
            socket: Box::new(stream),
        })
    }
}

fn is_direct(target: &Target) -> bool {
    target.get("sslnegotiation") == Some("direct")
}

/// Never of the kind `NotFound`, which would be taken for a server that is down.
fn unusable(keyword: &str, file: &str, cause: impl Display) -> io::Error {
    io::Error::other(format!("cannot use {file} as {keyword}: {cause}"))
}

/// Has OpenSSL load `file`, once the system has had the chance to say why it cannot be read.
fn load<T>(
    keyword: &str,
    file: &str,
    loader: impl FnOnce(&str) -> Result<T, ErrorStack>,
) -> io::Result<T> {
    fs::File::open(file).map_err(|cause| unusable(keyword, file, cause))?;
    loader(file).map_err(|errors| unusable(keyword, file, reason(&errors)))
}

fn load_roots(
    context: &mut SslContextBuilder,
    target: &Target,
    files: &TlsFiles,
) -> io::Result<()> {
    let checks_revocation = files.crl.is_some() || files.crl_directory.is_some();
    let mode = target.ssl_mode();
    let Some(roots) = &files.roots else {
        let needy = match mode {
            SslMode::VerifyCa | SslMode::VerifyFull => format!("sslmode {}", mode.name()),
            _ if checks_revocation => "a revocation list".into(),
            _ => return Ok(()),
        };
        return Err(io::Error::other(format!(
            "{needy} needs sslrootcert, the file of the authorities to trust"
        )));
    };
    load("sslrootcert", roots, |file| context.set_ca_file(file))?;
    context.set_verify(SslVerifyMode::PEER);

    // libpq passes over a list that it cannot read, and then accepts revoked certificates.
    let store = context.cert_store_mut();
    if let Some(crl) = &files.crl {
        let lookup = store.add_lookup(X509Lookup::file())?;
        load("sslcrl", crl, |file| {
            lookup.load_crl_file(file, SslFiletype::PEM)
        })?;
    }
    if let Some(directory) = &files.crl_directory {
        let lookup = store.add_lookup(X509Lookup::hash_dir())?;
        load("sslcrldir", directory, |name| {
            lookup.add_dir(name, SslFiletype::PEM)
        })?;
    }
    if checks_revocation {
        store.set_flags(X509VerifyFlags::CRL_CHECK | X509VerifyFlags::CRL_CHECK_ALL)?;
    }
    Ok(())
}

fn load_identity(
    context: &mut SslContextBuilder,
    target: &Target,
    files: &TlsFiles,
) -> io::Result<()> {
    let Some(certificate) = &files.certificate else {
        return Ok(());
    };
    if !Path::new(certificate).exists() {
        // Naming a file that is not there is the usual way to have libpq send no certificate.
        tracing::warn!("{certificate} does not exist, so no client certificate is sent");
        return Ok(());
    }
    load("sslcert", certificate, |file| {
        context.set_certificate_chain_file(file)
    })?;
    let Some(file) = &files.key else {
        return Err(unusable(
            "sslcert",
            certificate,
            "it needs its key; give sslkey",
        ));
    };
    let bytes = fs::read(file).map_err(|cause| unusable("sslkey", file, cause))?;
    // Given no passphrase at all, OpenSSL would ask for one on the terminal.
    let passphrase = target.get("sslpassword").unwrap_or_default();
    let key = PKey::private_key_from_pem_passphrase(&bytes, passphrase.as_bytes())
        .or_else(|_| PKey::private_key_from_der(&bytes))
        .map_err(|_| {
            unusable(
                "sslkey",
                file,
                "it is no key, or sslpassword does not open it",
            )
        })?;
    context
        .set_private_key(&key)
        .and_then(|()| context.check_private_key())
        .map_err(|errors| unusable("sslkey", file, reason(&errors)))
}

/// libpq's rule, which is wider than OpenSSL's: an address may also be written as a name, and the
/// common name counts unless there is an alternative name of the host's own kind.
fn is_issued_to(certificate: &X509Ref, host: &str) -> bool {
    let alternatives = certificate.subject_alt_names();
    let alternatives = || alternatives.iter().flatten();
    let names: Vec<&str> = alternatives().filter_map(|name| name.dnsname()).collect();
    let addresses: Vec<&[u8]> = alternatives().filter_map(|name| name.ipaddress()).collect();
    let address = host.parse().ok().map(|address| match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    });
    let has_own_kind = match &address {
        Some(_) => !addresses.is_empty(),
        None => !names.is_empty(),
    };
    let common_name = certificate
        .subject_name()
        .entries_by_nid(Nid::COMMONNAME)
        .next();
    let common_name = common_name
        .filter(|_| !has_own_kind)
        .and_then(|entry| str::from_utf8(entry.data().as_slice()).ok());
    address.is_some_and(|address| addresses.contains(&address.as_slice()))
        || names
            .into_iter()
            .chain(common_name)
            .any(|name| name_matches(name, host))
}

/// A leading `*.` stands for one label.
fn name_matches(pattern: &str, host: &str) -> bool {
    match (pattern.strip_prefix("*."), host.split_once('.')) {
        (Some(domain), Some((label, rest))) => {
            !label.is_empty() && !domain.is_empty() && domain.eq_ignore_ascii_case(rest)
        }
        _ => pattern.eq_ignore_ascii_case(host),
    }
}

/// The `tls-server-end-point` of RFC 5929. `None` if the signature's algorithm names no hash.
fn binding_hash(certificate: &X509Ref) -> Option<Vec<u8>> {
    let signature = certificate.signature_algorithm().object().nid();
    let digest = match signature.signature_algorithms()?.digest {
        Nid::MD5 | Nid::SHA1 => MessageDigest::sha256(),
        other => MessageDigest::from_nid(other)?,
    };
    Some(certificate.digest(digest).ok()?.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_exactly_one_label() {
        assert!(name_matches("*.example.org", "DB.Example.org"));
        for host in ["example.org", ".example.org", "a.db.example.org"] {
            assert!(!name_matches("*.example.org", host), "{host}");
        }
    }
}
