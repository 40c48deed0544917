//! MUNGE, the server, and what the nodes have reported to it.

use std::collections::{BTreeMap, HashMap, HashSet};

use api::munge::{Munge, MungeError};
use gres_check::rules::{Finding, Severity};
use host::config::Config;
use libpower::hostlist::fold;
use libpower::protocol::gpus::NodeView;
use libpower::text::count;

use super::site::Site;
use super::{Check, error, finding};
use crate::outcome::Failure;
use crate::source::Source;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn check(site: &Site, source: Result<&Source, &Failure>) -> Vec<Check> {
    let source = || source.map_err(|why| Failure::Refused(why.to_string()));
    let skipped = |names: &[&'static str], why: &str| {
        names
            .iter()
            .map(|name| Check::skipped(name, why))
            .collect::<Vec<_>>()
    };
    let Some(url) = &site.config.server.url else {
        let mut checks = skipped(
            &["munge", "server", "agents"],
            "server.url is not set, so each node works alone",
        );
        checks.push(
            match source().and_then(|source| reports(site, source, &source.nodes(None)?)) {
                Ok(check) => check,
                Err(why) => Check::new("gpus", why.to_string(), no_gpus_configured(site)),
            },
        );
        return checks;
    };
    let unanswered = |mut checks: Vec<Check>, names, why| {
        checks.extend(skipped(names, why));
        checks.push(
            no_gpus_configured(site).map_or_else(|| Check::skipped("gpus", why), Check::failed),
        );
        checks
    };
    if let Err(why) = munge_round_trip(&site.config) {
        let fault = error(
            "munge",
            why,
            "Start munged with the cluster's key, and set munge.socket in gpupower.toml if its \
             socket is not the default.",
        );
        return unanswered(
            vec![Check::failed(fault)],
            &["server", "agents"][..],
            "needs MUNGE",
        );
    }
    let mut checks = vec![Check::new(
        "munge",
        "munged makes and reads a credential",
        [],
    )];
    let answered = source().and_then(|source| {
        let nodes = source.nodes(None)?;
        Ok([agents(site, &nodes), reports(site, source, &nodes)?])
    });
    match answered {
        Ok(more) => {
            checks.push(Check::new(
                "server",
                format!("gpupowerd answers at {url}"),
                [],
            ));
            checks.extend(more);
            checks
        }
        Err(why) => {
            checks.push(Check::failed(error(
                "server",
                why,
                "Start gpupowerd, and check that server.listen there matches server.url here and \
                 that both machines share a MUNGE key.",
            )));
            unanswered(checks, &["agents"], "needs the server")
        }
    }
}

fn munge_round_trip(config: &Config) -> Result<(), MungeError> {
    let munge = Munge::load(config.munge.socket.as_deref())?;
    munge.decode(&munge.encode(&[0; 32])?).map(drop)
}

/// As in semantic versioning: before 1.0, the minor number must agree too.
fn is_compatible(theirs: &str, ours: &str) -> bool {
    let parts = if ours.starts_with("0.") { 2 } else { 1 };
    theirs
        .split('.')
        .take(parts)
        .eq(ours.split('.').take(parts))
}

/// One finding for each distinct trouble, with its nodes folded.
fn folded<'n>(troubles: impl IntoIterator<Item = (&'n str, Finding)>) -> Vec<Finding> {
    let mut alike: BTreeMap<(Severity, String), (Finding, Vec<&str>)> = BTreeMap::new();
    for (node, finding) in troubles {
        alike
            .entry((finding.severity, finding.message.clone()))
            .or_insert((finding, Vec::new()))
            .1
            .push(node);
    }
    alike
        .into_values()
        .map(|(finding, nodes)| Finding {
            nodes: fold(nodes),
            ..finding
        })
        .collect()
}

fn agents(site: &Site, views: &[NodeView]) -> Check {
    const START: &str =
        "Run `gpupower-hook agent` as a service on each of them, with the same server.url.";
    let asleep = site
        .running
        .as_ref()
        .ok()
        .and_then(|_| site.slurm.powered_down_nodes().ok());
    let asleep: HashSet<String> = asleep.into_iter().flatten().collect();
    let by_name: HashMap<&str, &NodeView> = views
        .iter()
        .map(|view| (view.node.as_str(), view))
        .collect();
    let missing = site
        .gpu_nodes
        .iter()
        .filter(|node| !asleep.contains(*node))
        .filter_map(|node| {
            let fault = match by_name.get(node.as_str()) {
                Some(view) if view.agent_alive || view.absent => return None,
                Some(view) if view.budgeted => error(
                    "agents",
                    "No agent is reporting from these nodes, which are under a budget, so their \
                     limits cannot follow it while jobs run.",
                    START,
                ),
                _ => finding(
                    Severity::Warning,
                    "agents",
                    "No agent is reporting from these nodes, so later changes do not reach \
                     running jobs and drift is not repaired.",
                    START,
                ),
            };
            Some((node.as_str(), fault))
        });
    let outdated = views
        .iter()
        .filter(|view| {
            !view.absent && !view.version.is_empty() && !is_compatible(&view.version, VERSION)
        })
        .map(|view| {
            let message = format!(
                "These nodes run gpupower {}, which is not compatible with this machine's \
                 {VERSION}.",
                view.version
            );
            (
                view.node.as_str(),
                error(
                    "agents",
                    message,
                    "Install the same release everywhere, and restart the agents.",
                ),
            )
        });
    let alive = views.iter().filter(|view| view.agent_alive).count();
    Check::new(
        "agents",
        format!("{} alive, of a compatible release", count(alive, "agent")),
        folded(missing.chain(outdated)),
    )
}

fn no_gpus_configured(site: &Site) -> Option<Finding> {
    // Dynamic nodes bring their own Gres=.
    (site.gpu_nodes.is_empty() && site.setting("MaxNodeCount").is_none()).then(|| {
        error(
            "gpus",
            "No GPUs found: no node in slurm.conf has Gres=gpu.",
            "Set GresTypes=gpu, give each GPU node a Gres=, and describe the GPUs in gres.conf.",
        )
    })
}

/// The troubles that nodes met when they last used NVML.
fn reports(site: &Site, source: &Source, views: &[NodeView]) -> Result<Check, Failure> {
    const LOOK: &str = "Run `gpupower doctor` as root on the node. NVML needs a loaded driver, \
                        and root with CAP_SYS_ADMIN to write.";
    let gpus = source.gpus(None)?;
    let expected: HashSet<&String> = site.gpu_nodes.iter().collect();
    let of_nodes = views
        .iter()
        .filter(|view| !view.absent && expected.contains(&view.node))
        .filter_map(|view| {
            let is_empty = view
                .inventory
                .as_ref()
                .is_some_and(|inventory| inventory.gpus.is_empty());
            let trouble =
                view.problem.clone().or(is_empty
                    .then(|| "no GPUs found, although slurm.conf gives them some".to_owned()))?;
            Some((
                view.node.as_str(),
                error("gpus", format!("These nodes report: {trouble}"), LOOK),
            ))
        });
    let of_gpus = gpus.iter().filter_map(|gpu| {
        Some((
            gpu.node.as_str(),
            error(
                "gpus",
                format!("A GPU could not be managed: {}", gpu.fault.as_ref()?),
                LOOK,
            ),
        ))
    });
    let findings = no_gpus_configured(site)
        .into_iter()
        .chain(folded(of_nodes.chain(of_gpus)));
    Ok(Check::new(
        "gpus",
        format!("nodes have reported {}", count(gpus.len(), "GPU")),
        findings,
    ))
}

#[cfg(test)]
mod tests {
    use super::is_compatible;

    #[test]
    fn releases_are_compatible_as_semantic_versioning_has_it() {
        assert!(is_compatible("0.3.9", "0.3.0") && is_compatible("1.7.0", "1.2.4"));
        assert!(!is_compatible("0.4.0", "0.3.0") && !is_compatible("2.0.0", "1.2.4"));
    }
}
