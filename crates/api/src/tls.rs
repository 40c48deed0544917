//! TLS for the blocking clients.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

/// Where Debian, Red Hat and SUSE keep the certificates that the machine trusts.
const SYSTEM_BUNDLES: [&str; 3] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
];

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

/// Trusts the certificates in `ca` alone, else the system's. It reads them, so call it only for an https address.
pub fn config(ca: Option<&Path>) -> Result<TlsConfig, TlsError> {
    let of_system = || {
        let mut bundles = SYSTEM_BUNDLES.into_iter().map(Path::new);
        bundles.find(|path| path.exists())
    };
    let path = ca.or_else(of_system).ok_or(TlsError::NoSystemBundle)?;
    let pem = std::fs::read(path).map_err(|source| TlsError::Unreadable {
        path: path.to_owned(),
        source,
    })?;
    let text = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
    let roots: Vec<_> = parse_pem(text)
        .map_while(Result::ok)
        .filter_map(|item| match item {
            PemItem::Certificate(certificate) => Some(certificate),
            _ => None,
        })
        .collect();
    if roots.is_empty() {
        return Err(TlsError::NoCertificate(path.to_owned()));
    }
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
