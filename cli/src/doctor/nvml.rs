//! NVML on this machine, through `gpupower-hook probe`: only the hook may call it.

use gres_check::rules::Finding;
use host::node_files::{AGENT_SOCKET, NodeFiles};
use libpower::text::count;
use serde::Deserialize;
use slurm::commands::output_within;

use super::CheckResult;
use super::hooks::installed_program;
use super::site::{Installation, TIME_LIMIT};
use crate::hook::{self, PROGRAM};

const NAME: &str = "nvml";
const CAP_SYS_ADMIN: u64 = 1 << 21;
const CHECK_DRIVER: &str = "Check that nvidia-smi works and lists the GPUs; if the library lies \
                            elsewhere, set nvml.library in gpupower.toml.";

#[derive(Deserialize)]
struct ProbeOutput {
    driver: String,
    gpus: Vec<ProbedGpu>,
    unreadable: Vec<u32>,
    slurm_order_error: Option<String>,
}

#[derive(Deserialize)]
struct ProbedGpu {
    index: u32,
    max_w: Option<u32>,
    persistence: Option<bool>,
    error: Option<String>,
}

pub fn check(site: &Installation) -> CheckResult {
    let slurmd_user = unprivileged_slurmd(site);
    let Some(node) = &site.local_node else {
        return slurmd_user.map_or_else(
            || CheckResult::skipped(NAME, "this machine is not a GPU node; run this on one too"),
            CheckResult::failed,
        );
    };
    let mut detail = String::new();
    let mut findings = Vec::new();
    match probe(site, node) {
        Ok(probe) => {
            let gpus = count(probe.gpus.len(), "GPU");
            detail = format!("driver {} shows {gpus} on {node}", probe.driver);
            findings.extend(judge(&probe));
            findings.extend(cold_driver(site, node, &probe));
        }
        Err(why) => {
            let message = format!("NVML does not work here: {why}");
            findings.push(Finding::error(NAME, message, CHECK_DRIVER));
        }
    }
    if site.config.dps.is_none() && lacks_the_right_to_write() {
        let message = "Root has no CAP_SYS_ADMIN here. If slurmd and the agent run like this, \
                       NVML refuses their changes.";
        let fix = "Give slurmd and the agent CAP_SYS_ADMIN; in a container, add that capability.";
        findings.push(Finding::warning(NAME, message, fix));
    }
    let findings = findings.into_iter().map(|finding| Finding {
        nodes: node.clone(),
        ..finding
    });
    CheckResult::new(NAME, detail, findings.chain(slurmd_user))
}

fn unprivileged_slurmd(site: &Installation) -> Option<Finding> {
    let setting = site.setting("SlurmdUser")?;
    let user = setting.value;
    if ["root", "0"].contains(&user) {
        return None;
    }
    let message = format!("slurmd runs its hooks as {user}, and NVML lets only root change a GPU.");
    Some(Finding::error(NAME, message, "Write SlurmdUser=root.").at(setting))
}

fn probe(site: &Installation, node: &str) -> Result<ProbeOutput, String> {
    let program = installed_program(site).unwrap_or_else(hook::program);
    let command = hook::command(&program, &["probe", "--json"], &site.config, node);
    let output = output_within(command, TIME_LIMIT)
        .map_err(|why| format!("cannot run {}: {why}", program.display()))?;
    let output =
        output.ok_or_else(|| format!("it did not answer within {} s", TIME_LIMIT.as_secs()))?;
    serde_json::from_slice(&output.stdout).map_err(|_| {
        match String::from_utf8_lossy(&output.stderr).trim() {
            "" => format!("{PROGRAM} probe ended with {}", output.status),
            said => said.to_owned(),
        }
    })
}

fn judge(probe: &ProbeOutput) -> Vec<Finding> {
    const LOST: &str =
        "Look for Xid errors in dmesg; a GPU that fell off the bus needs a reset or a reboot.";
    if probe.gpus.is_empty() && probe.unreadable.is_empty() {
        let message = "No GPUs found: NVML loads, but shows none on this node.";
        return vec![Finding::error(NAME, message, CHECK_DRIVER)];
    }
    let mut findings = Vec::new();
    for index in &probe.unreadable {
        let message = format!("NVML cannot open GPU {index}.");
        findings.push(Finding::error(NAME, message, LOST));
    }
    for gpu in &probe.gpus {
        if let Some(why) = &gpu.error {
            let message = format!("NVML cannot read GPU {}: {why}", gpu.index);
            findings.push(Finding::error(NAME, message, LOST));
        } else if gpu.max_w.is_none() {
            let message = format!(
                "GPU {} has no power limit that can be set, so caps and budgets do not hold it.",
                gpu.index
            );
            let fix = "Count its full draw in the node's base_load.";
            findings.push(Finding::warning(NAME, message, fix));
        }
    }
    if let Some(why) = &probe.slurm_order_error {
        let message = format!(
            "Slurm's GPU indices cannot be tied to GPUs here, so jobs that Slurm does not name by \
             UUID get no settings: {why}"
        );
        let fix = "Fix the cause that the message names, and the gres findings.";
        findings.push(Finding::warning(NAME, message, fix));
    }
    findings
}

/// A running agent keeps the driver warm, as persistence mode does.
fn cold_driver(site: &Installation, node: &str, probe: &ProbeOutput) -> Option<Finding> {
    let files = NodeFiles::new(&site.config.state_dir, node).ok()?;
    let has_agent = files.folder().join(AGENT_SOCKET).exists();
    if has_agent || probe.gpus.iter().all(|gpu| gpu.persistence != Some(false)) {
        return None;
    }
    let message = "Persistence mode is off and no agent has run here, so each job waits for the \
                   driver to start, which takes seconds for each GPU.";
    let fix = "Run nvidia-persistenced, or `gpupower-hook agent`.";
    Some(Finding::warning(NAME, message, fix))
}

/// Only root's own rights say something about those of the hooks.
fn lacks_the_right_to_write() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    host::system::effective_uid() == 0
        && effective.is_some_and(|rights| rights & CAP_SYS_ADMIN == 0)
}
