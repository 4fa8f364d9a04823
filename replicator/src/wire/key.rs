//! The pair's key: one certificate and its private key, which every node both shows and trusts.

use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// The name in the certificate. Nodes are known by the key, not by their host names.
pub(super) const NAME: &str = "twinlog";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KeyError(String);

fn key_error(cause: impl std::fmt::Display) -> KeyError {
    KeyError(cause.to_string())
}

#[derive(Clone)]
pub struct Key {
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
}

impl Key {
    /// The content of a new key file.
    pub fn generate() -> Result<String, KeyError> {
        // Every command to another node begins with a handshake, which takes several times as long with P-384.
        let key =
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(key_error)?;
        let certificate = rcgen::CertificateParams::new([NAME.to_owned()])
            .and_then(|subject| subject.self_signed(&key));
        Ok(certificate.map_err(key_error)?.pem() + &key.serialize_pem())
    }

    pub fn parse(pem: &[u8]) -> Result<Self, KeyError> {
        let certificate = CertificateDer::from_pem_slice(pem)
            .map_err(|cause| key_error(format!("no certificate: {cause}")))?;
        let secret = PrivateKeyDer::from_pem_slice(pem)
            .map_err(|cause| key_error(format!("no private key: {cause}")))?;
        let mut roots = RootCertStore::empty();
        roots.add(certificate.clone()).map_err(key_error)?;
        let roots = Arc::new(roots);
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());

        let client = ClientConfig::builder_with_provider(Arc::clone(&provider))
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(key_error)?
            .with_root_certificates(Arc::clone(&roots))
            .with_client_auth_cert(vec![certificate.clone()], secret.clone_key())
            .map_err(key_error)?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots, Arc::clone(&provider)).build();
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(key_error)?
            .with_client_cert_verifier(verifier.map_err(key_error)?)
            .with_single_cert(vec![certificate], secret)
            .map_err(key_error)?;
        server.send_tls13_tickets = 0;
        Ok(Self {
            client: Arc::new(client),
            server: Arc::new(server),
        })
    }
}
