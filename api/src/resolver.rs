//! Finds the server's address. ureq starts a thread for every look-up, which is dear in a hook.

use std::net::SocketAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

/// An agent follows a change of the server's address within this time.
const SHELF_LIFE: Duration = Duration::from_secs(10);

/// For a client of one server.
#[derive(Debug, Default)]
pub struct ThriftyResolver {
    last: Mutex<Option<(Instant, ResolvedSocketAddrs)>>,
}

impl Resolver for ThriftyResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, addresses)) = last.as_ref().filter(|(at, _)| at.elapsed() < SHELF_LIFE) {
            return Ok(addresses.clone());
        }
        let addresses = match plain_address(uri) {
            Some(address) => {
                let mut addresses = self.empty();
                addresses.push(address);
                addresses
            }
            None => DefaultResolver::default().resolve(uri, config, timeout)?,
        };
        *last = Some((Instant::now(), addresses.clone()));
        Ok(addresses)
    }
}

/// The address, if it is written out in the URL or in /etc/hosts.
fn plain_address(uri: &Uri) -> Option<SocketAddr> {
    let authority = uri.authority()?;
    authority.as_str().parse().ok().or_else(|| {
        let port = authority.port_u16()?;
        Some((host::hosts::address_of(authority.host())?, port).into())
    })
}
