//! TLS for the blocking clients.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read the CA file {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("the CA file {} holds no readable certificate; it must be PEM, with a BEGIN CERTIFICATE line", .0.display())]
    NoCertificate(PathBuf),
    #[error(
        "this machine has no bundle of trusted certificates; name the CA's file in gpupower.toml"
    )]
    NoSystemBundle,
}

/// Trusts only the certificates in `ca`, or without it those of the system.
///
/// It reads them, so call it only for an https address.
pub fn config(ca: Option<&Path>) -> Result<TlsConfig, TlsError> {
    let roots = match ca {
        Some(path) => file_roots(path)?,
        None => system_roots()?,
    };
    #[expect(
        deprecated,
        reason = "ring lacks only post-quantum key exchange, and builds with no CMake"
    )]
    let provider = rustls::crypto::ring::default_provider();
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots)))
        .unversioned_rustls_crypto_provider(Arc::new(provider))
        .build())
}

fn file_roots(path: &Path) -> Result<Vec<Certificate<'static>>, TlsError> {
    let pem = std::fs::read(path).map_err(|source| TlsError::Unreadable {
        path: path.to_owned(),
        source,
    })?;
    let mut roots = Vec::new();
    for item in parse_pem(host::input::decode(&pem).as_bytes()).map_while(Result::ok) {
        if let PemItem::Certificate(certificate) = item {
            roots.push(certificate);
        }
    }
    if roots.is_empty() {
        return Err(TlsError::NoCertificate(path.to_owned()));
    }
    Ok(roots)
}

/// As for OpenSSL, `SSL_CERT_FILE` and `SSL_CERT_DIR` can name other places.
fn system_roots() -> Result<Vec<Certificate<'static>>, TlsError> {
    let found = rustls_native_certs::load_native_certs().certs;
    if found.is_empty() {
        return Err(TlsError::NoSystemBundle);
    }
    Ok(found
        .iter()
        .map(|der| Certificate::from_der(der).to_owned())
        .collect())
}
