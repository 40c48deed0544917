//! NVML on this machine, through `gpupower-hook probe`: only the hook may call it.

use std::path::PathBuf;
use std::process::Command;

use gres_check::rules::{Finding, Severity};
use host::node_files::{AGENT_SOCKET, NodeFiles};
use libpower::text::count;
use serde::Deserialize;
use slurm::commands::output_within;

use super::hooks::{PROGRAM, installed_program};
use super::site::{Site, TIME_LIMIT};
use super::{Check, error, finding};

const NAME: &str = "nvml";
const CAP_SYS_ADMIN: u64 = 1 << 21;
const CHECK_DRIVER: &str = "Check that nvidia-smi works and lists the GPUs; if the library lies \
                            elsewhere, set nvml.library in gpupower.toml.";

#[derive(Deserialize)]
struct Probe {
    driver: String,
    gpus: Vec<Gpu>,
    unreadable: Vec<u32>,
    slurm_order_error: Option<String>,
}

#[derive(Deserialize)]
struct Gpu {
    index: u32,
    max_w: Option<u32>,
    persistence: Option<bool>,
    error: Option<String>,
}

pub fn check(site: &Site) -> Check {
    let slurmd_user = site
        .setting("SlurmdUser")
        .filter(|user| !["root", "0"].contains(&user.value))
        .map(|user| {
            let message = format!(
                "slurmd runs its hooks as {}, and NVML lets only root change a GPU.",
                user.value
            );
            error(NAME, message, "Write SlurmdUser=root.").at(user)
        });
    let Some(node) = &site.local_node else {
        return slurmd_user.map_or_else(
            || Check::skipped(NAME, "this machine is not a GPU node; run this on one too"),
            Check::failed,
        );
    };
    let (detail, mut findings) = match probe(site, node) {
        Ok(probe) => (
            format!(
                "driver {} shows {} on {node}",
                probe.driver,
                count(probe.gpus.len(), "GPU")
            ),
            judge(&probe)
                .into_iter()
                .chain(cold_driver(site, node, &probe))
                .collect(),
        ),
        Err(why) => (
            String::new(),
            vec![error(
                NAME,
                format!("NVML does not work here: {why}"),
                CHECK_DRIVER,
            )],
        ),
    };
    if site.config.dps.is_none() && lacks_the_right_to_write() {
        let message = "Root has no CAP_SYS_ADMIN here. If slurmd and the agent run like this, \
                       NVML refuses their changes.";
        findings.push(finding(
            Severity::Warning,
            NAME,
            message,
            "Give slurmd and the agent CAP_SYS_ADMIN; in a container, add that capability.",
        ));
    }
    let findings = findings.into_iter().map(|finding| Finding {
        nodes: node.clone(),
        ..finding
    });
    Check::new(NAME, detail, findings.chain(slurmd_user))
}

fn probe(site: &Site, node: &str) -> Result<Probe, String> {
    let beside = std::env::current_exe()
        .ok()
        .map(|own| own.with_file_name(PROGRAM))
        .filter(|path| path.exists());
    let program = installed_program(site)
        .or(beside)
        .unwrap_or_else(|| PathBuf::from(PROGRAM));
    let mut command = Command::new(&program);
    command
        .args(["probe", "--json"])
        .env("SLURMD_NODENAME", node);
    if site.config.path.exists() {
        command.arg("--config").arg(&site.config.path);
    }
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

fn judge(probe: &Probe) -> Vec<Finding> {
    const LOST: &str =
        "Look for Xid errors in dmesg; a GPU that fell off the bus needs a reset or a reboot.";
    if probe.gpus.is_empty() && probe.unreadable.is_empty() {
        return vec![error(
            NAME,
            "No GPUs found: NVML loads, but shows none on this node.",
            CHECK_DRIVER,
        )];
    }
    let mut findings: Vec<Finding> = probe
        .unreadable
        .iter()
        .map(|index| error(NAME, format!("NVML cannot open GPU {index}."), LOST))
        .collect();
    for gpu in &probe.gpus {
        if let Some(why) = &gpu.error {
            findings.push(error(
                NAME,
                format!("NVML cannot read GPU {}: {why}", gpu.index),
                LOST,
            ));
        } else if gpu.max_w.is_none() {
            let message = format!(
                "GPU {} has no power limit that can be set, so caps and budgets do not hold it.",
                gpu.index
            );
            findings.push(finding(
                Severity::Warning,
                NAME,
                message,
                "Count its full draw in the node's base_load.",
            ));
        }
    }
    if let Some(why) = &probe.slurm_order_error {
        let message = format!(
            "Slurm's GPU indices cannot be tied to GPUs here, so jobs that Slurm does not name by \
             UUID get no settings: {why}"
        );
        findings.push(finding(
            Severity::Warning,
            NAME,
            message,
            "Fix the cause that the message names, and the gres findings.",
        ));
    }
    findings
}

/// A running agent keeps the driver warm, as persistence mode does.
fn cold_driver(site: &Site, node: &str, probe: &Probe) -> Option<Finding> {
    let files = NodeFiles::new(&site.config.state_dir, node).ok()?;
    let has_agent = files.folder().join(AGENT_SOCKET).exists();
    if has_agent || probe.gpus.iter().all(|gpu| gpu.persistence != Some(false)) {
        return None;
    }
    Some(finding(
        Severity::Warning,
        NAME,
        "Persistence mode is off and no agent has run here, so each job waits for the driver to \
         start, which takes seconds for each GPU.",
        "Run nvidia-persistenced, or `gpupower-hook agent`.",
    ))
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
