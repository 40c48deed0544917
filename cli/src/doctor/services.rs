//! MUNGE, the server, and what the nodes have reported to it.

use std::collections::{BTreeMap, HashMap, HashSet};

use api::calls::ShowStatus;
use api::munge::{Munge, MungeError};
use gres_check::rules::{Finding, Severity};
use host::config::Config;
use libpower::hostlist::fold;
use libpower::job::NodePower;
use libpower::protocol::gpu_filter::GpuFilter;
use libpower::protocol::gpus::{GpuView, NodeView};
use libpower::text::count;

use super::CheckResult;
use super::site::{Installation, TIME_LIMIT};
use crate::outcome::Failure;
use crate::source::Source;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn check(site: &Installation, source: Result<&Source, &Failure>) -> Vec<CheckResult> {
    if site.config.server.url.is_empty() {
        let why = "server.url is not set, so each node works alone";
        let gpus = match ask_for_reports(site, source) {
            Ok((gpus, _)) => gpus,
            Err(why) => CheckResult::new("gpus", why.to_string(), no_gpus_configured(site)),
        };
        let skipped = ["munge", "server", "agents"].map(|name| CheckResult::skipped(name, why));
        return skipped.into_iter().chain([gpus]).collect();
    }
    if let Err(why) = munge_round_trip(&site.config) {
        let fix = "Start munged with the cluster's key, and set munge.socket in gpupower.toml if \
                   its socket is not the default.";
        let munge = CheckResult::failed(Finding::error("munge", why, fix));
        let server = CheckResult::skipped("server", "needs MUNGE");
        return without_reports(site, munge, server, "needs MUNGE");
    }
    let munge = CheckResult::passed("munge", "munged makes and reads a credential");
    match ask_for_reports(site, source) {
        Ok((gpus, nodes)) => {
            let url = source.ok().and_then(Source::server_url).unwrap_or_default();
            let detail = format!("gpupowerd answers at {url}");
            let server = CheckResult::new(
                "server",
                detail,
                server_faults(source)
                    .into_iter()
                    .chain(sqlite_on_network(&site.config)),
            );
            vec![munge, server, agents(site, &nodes), gpus]
        }
        Err(why) => {
            let fix = "Start gpupowerd, and check that server.listen there matches server.url here \
                       and that both machines share a MUNGE key.";
            let server = CheckResult::failed(Finding::error("server", why, fix));
            without_reports(site, munge, server, "needs the server")
        }
    }
}

/// What only the server can tell of itself, such as that its squeue is blind or that an admin is unknown.
fn server_faults(source: Result<&Source, &Failure>) -> Vec<Finding> {
    let fix =
        "Mend that on the server's machine. `gpupower status` shows when gpupowerd has noticed.";
    let status = source
        .map_err(Failure::clone)
        .and_then(|source| source.call(&ShowStatus {}));
    let messages = match status {
        Ok(status) => {
            let own = status
                .faults
                .into_iter()
                .filter(|fault| fault.nodes == "gpupowerd");
            own.map(|fault| fault.message).collect()
        }
        Err(why) => vec![why.to_string()],
    };
    let findings = messages
        .into_iter()
        .map(|message| Finding::error("server", message, fix));
    findings.collect()
}

/// Only the server's machine has the file.
fn sqlite_on_network(config: &Config) -> Option<Finding> {
    if config.server.database.is_some() || !config.state_dir.join("gpupowerd.db").exists() {
        return None;
    }
    let kind = host::system::network_file_system(&config.state_dir)?;
    let message = format!(
        "The SQLite database in {} is on a network file system ({kind}). Its locks do not hold \
         between machines there, so a second server would damage it.",
        config.state_dir.display()
    );
    let fix =
        "Put state_dir on a local disk. For a standby, set server.database to a MariaDB database.";
    Some(Finding::warning("server", message, fix))
}

fn ask_for_reports(
    site: &Installation,
    source: Result<&Source, &Failure>,
) -> Result<(CheckResult, Vec<NodeView>), Failure> {
    let source = source.map_err(Failure::clone)?;
    let nodes = source.nodes()?;
    let gpus = source.find_gpus(GpuFilter::default(), None)?.gpus;
    Ok((reports(site, &nodes, &gpus), nodes))
}

fn without_reports(
    site: &Installation,
    munge: CheckResult,
    server: CheckResult,
    why: &str,
) -> Vec<CheckResult> {
    let gpus =
        no_gpus_configured(site).map_or(CheckResult::skipped("gpus", why), CheckResult::failed);
    vec![munge, server, CheckResult::skipped("agents", why), gpus]
}

fn munge_round_trip(config: &Config) -> Result<(), MungeError> {
    let munge = Munge::load(config.munge.socket.as_deref())?;
    munge.within(TIME_LIMIT, |munge| {
        munge.decode(&munge.encode(&[0; 32])?).map(drop)
    })
}

/// As in semantic versioning: before 1.0, the minor number must agree too.
fn is_compatible(theirs: &str, ours: &str) -> bool {
    let parts = if ours.starts_with("0.") { 2 } else { 1 };
    let [theirs, ours] = [theirs, ours].map(|version| version.split('.').take(parts));
    theirs.eq(ours)
}

/// Merges equal findings about single nodes.
fn folded(findings: Vec<(&String, Finding)>) -> Vec<Finding> {
    let mut alike: BTreeMap<(Severity, String), (Finding, Vec<&String>)> = BTreeMap::new();
    for (node, finding) in findings {
        let key = (finding.severity, finding.message.clone());
        let (_, nodes) = alike.entry(key).or_insert((finding, Vec::new()));
        nodes.push(node);
    }
    let merged = alike.into_values().map(|(finding, nodes)| Finding {
        nodes: fold(nodes),
        ..finding
    });
    merged.collect()
}

fn agents(site: &Installation, views: &[NodeView]) -> CheckResult {
    const START: &str =
        "Run `gpupower-hook agent` as a service on each of them, with the same server.url.";
    let mut power = HashMap::new();
    if site.running.is_ok() {
        power = site.slurm.node_power().unwrap_or_default();
    }
    let by_name: HashMap<_, _> = views.iter().map(|view| (&view.node, view)).collect();
    let mut findings = Vec::new();
    for node in &site.gpu_nodes {
        let view = by_name.get(node);
        if power.get(node) == Some(&NodePower::Down)
            || view.is_some_and(|it| it.agent_alive || it.absent)
        {
            continue;
        }
        if view.is_some_and(|view| view.budgeted) {
            let message = "No agent is reporting from these nodes, which are under a budget, so \
                           their limits cannot follow it while jobs run.";
            findings.push((node, Finding::error("agents", message, START)));
        } else {
            let message = "No agent is reporting from these nodes, so later changes do not reach \
                           running jobs and drift is not repaired.";
            findings.push((node, Finding::warning("agents", message, START)));
        }
    }
    for view in views {
        if !view.absent && !view.version.is_empty() && !is_compatible(&view.version, VERSION) {
            let message = format!(
                "These nodes run gpupower {}, which is not compatible with this machine's \
                 {VERSION}.",
                view.version
            );
            let fix = "Install the same release everywhere, and restart the agents.";
            findings.push((&view.node, Finding::error("agents", message, fix)));
        }
    }
    let alive = views.iter().filter(|view| view.agent_alive).count();
    let detail = format!("{} alive, of a compatible release", count(alive, "agent"));
    CheckResult::new("agents", detail, folded(findings))
}

fn no_gpus_configured(site: &Installation) -> Option<Finding> {
    // Dynamic nodes bring their own Gres=.
    if !site.gpu_nodes.is_empty() || site.setting("MaxNodeCount").is_some() {
        return None;
    }
    let message = "No GPUs found: no node in slurm.conf has Gres=gpu.";
    let fix = "Set GresTypes=gpu, give each GPU node a Gres=, and describe the GPUs in gres.conf.";
    Some(Finding::error("gpus", message, fix))
}

/// The errors that nodes met when they last used NVML.
fn reports(site: &Installation, views: &[NodeView], gpus: &[GpuView]) -> CheckResult {
    const FIX: &str = "Run `gpupower doctor` as root on the node. NVML needs a loaded driver, and \
                       root with CAP_SYS_ADMIN to write.";
    let expected: HashSet<&String> = site.gpu_nodes.iter().collect();
    let mut findings = Vec::new();
    for view in views {
        if view.absent || !expected.contains(&view.node) {
            continue;
        }
        let problem = match (&view.problem, &view.inventory) {
            (Some(problem), _) => problem,
            (None, Some(inventory)) if inventory.gpus.is_empty() => {
                "no GPUs found, although slurm.conf gives them some"
            }
            _ => continue,
        };
        let message = format!("These nodes report: {problem}");
        findings.push((&view.node, Finding::error("gpus", message, FIX)));
    }
    for gpu in gpus {
        if let Some(fault) = &gpu.fault {
            let message = format!("A GPU could not be managed: {fault}");
            findings.push((&gpu.node, Finding::error("gpus", message, FIX)));
        }
    }
    let detail = format!("nodes have reported {}", count(gpus.len(), "GPU"));
    let findings = no_gpus_configured(site).into_iter().chain(folded(findings));
    CheckResult::new("gpus", detail, findings)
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
