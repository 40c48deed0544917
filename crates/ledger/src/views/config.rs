//! The policy in force, and the machines whose config files say otherwise.

use libpower::policy::PolicyDigest;
use libpower::protocol::config::{ConfigView, unlike_the_server};
use libpower::text::quote;

use super::troubles::by_message;
use crate::{Ledger, SERVER_NAME};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn config(ledger: &Ledger) -> ConfigView {
    let policy = &ledger.cluster.policy;
    ConfigView {
        version: VERSION.to_owned(),
        policy: policy.as_sent(),
        digest: PolicyDigest::of(policy),
        faults: by_message(config_faults(ledger)),
    }
}

/// Each with its machine's name.
pub fn config_faults(ledger: &Ledger) -> Vec<(&str, String)> {
    let of_server = ledger.config_error.iter();
    let mut faults = Vec::from_iter(of_server.map(|fault| (SERVER_NAME, fault.clone())));
    for (table, defaults) in ledger.cluster.policy.defaults().entries() {
        if let Some(pool) = &defaults.pool
            && ledger.cluster.site.pools().get(pool).is_none()
        {
            let pool = quote(pool);
            faults.push((
                SERVER_NAME,
                format!(
                    "{table} in gpupower.toml names the pool {pool}, which does not exist, so \
                     those jobs run in their accounts' pools; make it with `gpupower pool create`"
                ),
            ));
        }
    }
    let in_force = PolicyDigest::of(&ledger.cluster.policy);
    for node in ledger.cluster.nodes.present() {
        let name = node.name.as_str();
        if let Some(error) = &node.config_error {
            faults.push((name, broken_config(error)));
        }
        let Some(config) = &node.config else { continue };
        let keys = config.digest.keys_unlike(in_force);
        if !keys.is_empty() && node.version == VERSION {
            let when = if node.has_agent {
                ""
            } else {
                "at the node's last job, "
            };
            faults.push((name, format!("{when}{}", unlike_the_server(&keys))));
        }
        if !config.need_restart.is_empty() {
            let keys = config.need_restart.join(", ");
            let fault =
                format!("gpupower.toml has changed in {keys}; restart the agent to apply that");
            faults.push((name, fault));
        }
    }
    faults
}

pub fn broken_config(error: &str) -> String {
    format!("the last good config stays in force until the file is mended: {error}")
}
