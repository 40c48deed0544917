//! The HTTP and TLS settings that the blocking clients share.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::CryptoProvider;
use rustls::{ClientConfig, RootCertStore};
use ureq::http::Response;
use ureq::tls::{Certificate, PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::typestate::WithBody;
use ureq::{Agent, RequestBuilder};

#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("cannot read the CA file {}: {source}", path.display())]
    Unreadable { path: PathBuf, source: io::Error },
    #[error("the CA file {} holds no readable certificate; it must be PEM, with a BEGIN \
             CERTIFICATE line", .0.display())]
    NoCertificate(PathBuf),
    #[error(
        "this machine has no bundle of trusted certificates; name the CA's file in gpupower.toml"
    )]
    NoSystemBundle,
    #[error(transparent)]
    Setup(#[from] rustls::Error),
}

/// An agent for one address. For https it trusts only the certificates in `ca`, or without it
/// those of the system.
pub fn agent(url: &str, ca: Option<&Path>) -> Result<Agent, TlsError> {
    // A redirect or a proxy would take a password or a token elsewhere.
    let mut options = Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0);
    if url.starts_with("https:") {
        options = options.tls_config(config(ca)?);
    }
    Ok(options.build().into())
}

/// Starts a POST of JSON, which may take up to `timeout` with its reply.
pub fn post_json(agent: &Agent, url: &str, timeout: Duration) -> RequestBuilder<WithBody> {
    let options = agent.post(url).config().timeout_global(Some(timeout));
    options.build().content_type("application/json")
}

/// Gives the reply with its whole body, which may have up to `largest` bytes.
pub fn send(
    request: RequestBuilder<WithBody>,
    body: &[u8],
    largest: u64,
) -> Result<Response<Vec<u8>>, ureq::Error> {
    let mut reply = request.send(body)?;
    let reader = reply.body_mut().with_config().limit(largest);
    let body = reader.read_to_vec()?;
    Ok(reply.map(|_| body))
}

/// The same trust, for a connection that ureq does not make.
pub fn rustls_config(ca: Option<&Path>) -> Result<ClientConfig, TlsError> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots(ca)?.iter().map(|root| root.der().into()));
    let builder = ClientConfig::builder_with_provider(provider());
    let builder = builder.with_safe_default_protocol_versions()?;
    Ok(builder.with_root_certificates(store).with_no_client_auth())
}

fn config(ca: Option<&Path>) -> Result<TlsConfig, TlsError> {
    Ok(TlsConfig::builder()
        .root_certs(RootCerts::Specific(Arc::new(roots(ca)?)))
        .unversioned_rustls_crypto_provider(provider())
        .build())
}

fn roots(ca: Option<&Path>) -> Result<Vec<Certificate<'static>>, TlsError> {
    ca.map_or_else(system_roots, file_roots)
}

fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "ring lacks only post-quantum key exchange, and builds with no CMake"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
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
    let roots = found.iter().map(|der| Certificate::from_der(der));
    Ok(roots.map(|root| root.to_owned()).collect())
}
