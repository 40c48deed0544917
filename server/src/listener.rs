//! The listening socket, with TLS where the config names a certificate.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::ConnectInfo;
use host::config::ServerConfig;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_rustls::rustls::crypto::ring;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::{TlsAcceptor, rustls};

/// Every agent connects at once after a restart.
const BACKLOG: u32 = 8192;
/// This limits a handshake, a request's head, and the pause between two requests.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);
const LARGEST_BUFFER: usize = 64 << 10;
/// Accepting fails while there are no file descriptors left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// Connections leave this many file descriptors to the database, munged and Slurm's commands.
const SPARE_DESCRIPTORS: u64 = 256;

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("cannot listen on {address}: {source}; check server.listen in gpupower.toml")]
    Socket { address: String, source: io::Error },
    #[error("cannot use {}: {why}; server.{key} must name a PEM file", path.display())]
    Pem {
        path: PathBuf,
        key: &'static str,
        why: String,
    },
    #[error("server.tls_key is not the key of server.tls_certificate: {0}")]
    Mismatch(#[from] rustls::Error),
    #[error("TLS needs both server.tls_certificate and server.tls_key; set the other one too")]
    HalfOfTls,
}

/// A connection's place among those that may be open. An upgraded one takes it along.
#[derive(Clone)]
pub struct ConnectionSlot {
    _permit: Option<Arc<OwnedSemaphorePermit>>,
}

pub struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Listener {
    pub async fn open(config: &ServerConfig) -> Result<Listener, ListenError> {
        let tls = match (&config.tls_certificate, &config.tls_key) {
            (Some(certificate), Some(key)) => Some(acceptor(certificate, key)?),
            (None, None) => None,
            _ => return Err(ListenError::HalfOfTls),
        };
        let address = config.listen.clone();
        let socket = bind(&address).await;
        let socket = socket.map_err(|source| ListenError::Socket { address, source })?;
        Ok(Listener { socket, tls })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub async fn serve(&self, router: Router) -> Infallible {
        let connections = Arc::new(Semaphore::new(most_connections()));
        loop {
            // Further clients wait in the backlog.
            let permit = connections.clone().acquire_owned().await;
            let slot = ConnectionSlot {
                _permit: permit.ok().map(Arc::new),
            };
            let Ok((stream, peer)) = self.socket.accept().await else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (router, tls) = (router.clone(), self.tls.clone());
            tokio::spawn(async move {
                let Some(tls) = tls else {
                    return serve_connection(stream, peer, slot, router).await;
                };
                if let Ok(Ok(stream)) =
                    tokio::time::timeout(SILENCE_LIMIT, tls.accept(stream)).await
                {
                    serve_connection(stream, peer, slot, router).await;
                }
            });
        }
    }
}

fn most_connections() -> usize {
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
    let most = descriptors - SPARE_DESCRIPTORS.min(descriptors / 2);
    most.min(Semaphore::MAX_PERMITS as u64) as usize
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: SocketAddr,
    slot: ConnectionSlot,
    router: Router,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<Incoming>| {
        request.extensions_mut().insert(ConnectInfo(peer));
        request.extensions_mut().insert(slot.clone());
        router.call(request)
    });
    // An error here means only that the client broke off, or sent something that is not HTTP.
    http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(SILENCE_LIMIT)
        .max_buf_size(LARGEST_BUFFER)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades()
        .await
        .ok();
}

async fn bind(address: &str) -> io::Result<TcpListener> {
    let mut found = tokio::net::lookup_host(address).await?;
    let address = found.next().ok_or(io::ErrorKind::AddrNotAvailable)?;
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    socket.set_reuseaddr(true)?;
    socket.set_nodelay(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn bad_pem(path: &Path, key: &'static str, why: impl ToString) -> ListenError {
    let (path, why) = (path.to_owned(), why.to_string());
    ListenError::Pem { path, key, why }
}

fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, ListenError> {
    let chain: Vec<_> = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(|error| bad_pem(certificate, "tls_certificate", error))?;
    if chain.is_empty() {
        let why = "it holds no certificate";
        return Err(bad_pem(certificate, "tls_certificate", why));
    }
    let secret =
        PrivateKeyDer::from_pem_file(key).map_err(|error| bad_pem(key, "tls_key", error))?;
    #[expect(
        deprecated,
        reason = "ring lacks only post-quantum key exchange, and builds with no CMake"
    )]
    let config = rustls::ServerConfig::builder_with_provider(Arc::new(ring::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, secret)?;
    Ok(TlsAcceptor::from(Arc::new(config)))
}
