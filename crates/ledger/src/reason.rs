//! Why a GPU has its planned limit or its grant.

use libpower::pool::PoolId;
use libpower::topology::DomainId;
use libpower::units::Watts;

use crate::site::Site;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Reason {
    #[default]
    Satisfied,
    Throttled(Limiter),
    Starved(Limiter),
    /// The GPU is beneath its target, but has more than it draws.
    Steered,
    /// Its raise waits for other GPUs to be lowered, or for the next fit.
    Waiting,
    /// Its raise is held back by a load that is unknown or over its limit.
    Blocked,
    /// The node is in observe mode. This is what the GPU would get.
    Observed(Watts),
}

/// A limit that is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limiter {
    Domain(DomainId),
    Pool(PoolId),
}

impl Limiter {
    pub fn name(self, site: &Site) -> String {
        match self {
            Limiter::Domain(domain) => site.domain_name(domain).to_owned(),
            Limiter::Pool(id) => {
                let pool = site.pools().iter().find(|(_, pool)| pool.id == id);
                format!("pool {}", pool.map_or("", |(name, _)| name))
            }
        }
    }
}
