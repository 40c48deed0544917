//! This machine's gpupower.toml, and whether every machine's says what is in force.

use api::calls::ShowConfig;
use gres_check::rules::Finding;
use host::config::Config;
use libpower::policy::PolicyDigest;
use libpower::protocol::config::{ConfigView, unlike_the_server};

use super::CheckResult;
use crate::source::Source;

const FIX: &str = "Keep [bundles], [policy] and [priority] the same on every machine, and run \
                   `gpupower config reload` after each edit.";

pub fn check(config: &Config) -> CheckResult {
    let found = if config.path.exists() {
        "is valid"
    } else {
        "does not exist, so the defaults apply"
    };
    // The check of the server says why it does not answer.
    let in_force = Source::of(config.clone()).and_then(|source| source.call(&ShowConfig {}));
    let findings = in_force.map_or(Vec::new(), |in_force| differences(config, in_force));
    CheckResult::new(
        "config",
        format!("{} {found}", config.path.display()),
        findings,
    )
}

fn differences(config: &Config, in_force: ConfigView) -> Vec<Finding> {
    let mut findings = Vec::new();
    let keys = PolicyDigest::of(&config.policy).keys_unlike(in_force.digest);
    if !keys.is_empty() && in_force.version == env!("CARGO_PKG_VERSION") {
        let here = host::system::node_name();
        let message = format!("On this machine, {here}: {}.", unlike_the_server(&keys));
        findings.push(Finding::error("config", message, FIX));
    }
    for fault in in_force.faults {
        let message = format!("On {}: {}.", fault.nodes, fault.message);
        findings.push(Finding {
            nodes: fault.nodes,
            ..Finding::error("config", message, FIX)
        });
    }
    findings
}
